"""`tiltyard events` prints events straight from the bus."""

import json
from collections.abc import Iterable
from contextlib import aclosing, nullcontext, suppress
from typing import Annotated

import typer

from tiltyard.commands.bus_access import Since, Subject, on_bus, parse_time
from tiltyard.output import JsonFlag, plain, print_json
from tiltyard_chassis.bus import Bus, Message
from tiltyard_chassis.runtime.tasks import in_background
from tiltyard_chassis.state.erasures import Erasures
from tiltyard_chassis.state.follower import event_at_home, scan, subject_of
from tiltyard_schemas import BattleOpened, Topic
from tiltyard_schemas.topics import FOLDED


def events(
    submission: Subject = None,
    topic: Annotated[
        list[Topic] | None,
        typer.Option(help="May repeat. Default: those that the state is built from."),
    ] = None,
    kind: Annotated[str, typer.Option("--type", help="Part of the type, such as Failed.")] = "",
    source: Annotated[str | None, typer.Option(help="Only from this source.")] = None,
    since: Since = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Follow until Ctrl-C.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show events in time order."""
    start, shown = parse_time(since), []

    def wanted(message: Message) -> bool:
        return submission in (None, subject_of(message))

    def show(bus: Bus, erasures: Erasures, messages: Iterable[Message]) -> None:
        found = filter(None, (event_at_home(bus, each) for each in messages))
        for event in sorted(found, key=lambda each: each.time):
            name = event.data.event_type
            if kind.lower() not in name.lower() or source not in (None, event.source):
                continue
            if start and event.time < start:
                continue
            battle = event.data
            # Kafka keeps forgotten text until its next compaction.
            if isinstance(battle, BattleOpened) and erasures.forgets(
                battle.pseudonym, battle.erasures_seen
            ):
                continue
            if as_json:
                shown.append(event.as_json())
                continue
            data = json.dumps(event.data.model_dump(mode="json", exclude_defaults=True))
            brief = data if len(data) <= 120 else f"{data[:117]}..."
            line = f"{event.time:%Y-%m-%d %H:%M:%S} {event.subject} {name.split('.')[1]} {brief}"
            print(plain(f"{line} from {event.source}"), flush=True)

    async def read(bus: Bus) -> None:
        ends = await bus.end_offsets(topic or FOLDED)
        erasures, has_text = Erasures(bus), Topic.CONVERSATIONS in (topic or ())
        async with in_background(erasures.run()) if has_text else nullcontext():
            if has_text:
                await erasures.catch_up()
            async with aclosing(scan(bus, dict.fromkeys(ends, 0), ends)) as batches:
                show(
                    bus,
                    erasures,
                    [each async for batch in batches for each in filter(wanted, batch)],
                )
            if follow:
                async with bus.reader(ends) as reader:
                    while True:
                        show(bus, erasures, filter(wanted, await reader.poll(1)))

    with suppress(KeyboardInterrupt):
        on_bus(read)
    if as_json:
        print_json(shown)
