"""`tiltyard replay` rewinds consumer groups, or copies every topic to another bus."""

from typing import Annotated

import typer

from tiltyard.commands.bus_access import Since, Subject, in_context, on_bus, parse_time
from tiltyard.commands.options import DryRun
from tiltyard.operations import rewind
from tiltyard.operations.copy import copy
from tiltyard.output import JsonFlag, counted, print_result, print_table
from tiltyard_chassis.bus import Bus
from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.settings import load_settings


def replay(
    target: Annotated[
        str, typer.Argument(metavar="SERVICE|TOPIC", help="A service, a topic, or `all`.")
    ],
    since: Since = None,
    offset: Annotated[int, typer.Option(min=0, help="From this offset of each partition.")] = 0,
    submission: Subject = None,
    to: Annotated[
        str | None,
        typer.Option(help="Copy `all` to this empty bus: kafka://HOST:PORT or sqlite:///PATH."),
    ] = None,
    to_prefix: Annotated[str | None, typer.Option(help="The copy's topic prefix.")] = None,
    to_store: Annotated[str | None, typer.Option(help="Where to copy the artifacts.")] = None,
    adopt: Annotated[
        bool, typer.Option("--adopt", help="The copy takes over the original's resources.")
    ] = False,
    dry_run: DryRun = False,
    as_json: JsonFlag = False,
) -> None:
    """Have stopped services consume records again, or copy every topic to another bus."""
    start = rewind.Start(parse_time(since), offset, submission)
    if to:
        if target != rewind.EVERYTHING or start != rewind.Start():
            raise BadInputError(
                "A copy must have every record of every topic.", "Use: replay all --to BUS"
            )
        other = load_settings(bus=to, topic_prefix=to_prefix, store=to_store)
        copied = in_context(lambda context: copy(context, other, adopt=adopt, dry_run=dry_run))
        total = sum(copied.records.values())
        what = f"{counted(total, 'record')} and {counted(copied.artifacts, 'artifact')}"
        did = "Would copy up to" if dry_run else "Copied"
        text = f"{did} {what}, as the installation {copied.installation}."
        if copied.missing:
            text += f" The store has no artifact of {', '.join(copied.missing)}."
        print_result(copied._asdict(), text + " Run only one of the two." * adopt, as_json)
        return
    if to_prefix or to_store or adopt:
        raise BadInputError("That option is for a copy.", "Add --to BUS.")
    target = target.removeprefix(load_settings().topic_prefix)

    async def move(bus: Bus) -> list[rewind.Move]:
        moves = await rewind.plan(bus, target, start)
        await rewind.rewind(bus, [] if dry_run else moves)
        return moves

    moves = on_bus(move)
    if moves and not as_json:
        print_table(("Group", "Topic", "Partition", "From", "To"), ([*map(str, m)] for m in moves))
    count = sum(move.committed - move.offset for move in moves)
    text = f"{counted(count, 'record')} {'would' if dry_run else 'will'} be consumed again."
    print_result([move._asdict() for move in moves], text, as_json)
