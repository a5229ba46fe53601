"""`tiltyard pause`, `resume` and `void-votes` guard against bad retirements and bad votes."""

import sys
from typing import Annotated

import typer

from tiltyard.client import Client
from tiltyard.commands.options import Reason
from tiltyard.output import JsonFlag, counted, plain, print_result
from tiltyard_chassis.errors import BadInputError
from tiltyard_schemas.api.reports import Overview


def pause(reason: Reason = None, as_json: JsonFlag = False) -> None:
    """Stop automatic retirement and teardown."""
    with Client() as client:
        _show_pause_state(client.pause(reason), as_json)


def resume(
    disregard: Annotated[
        list[str] | None,
        typer.Option(help="Instead, ignore the too-new control event with this id. May repeat."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Resume automatic retirement and teardown."""
    with Client() as client:
        # The reaper may be older than the gateway, so such an id is not refused.
        for event in set(disregard or ()) - set(client.overview().unknown_control_events):
            print(plain(f"The gateway knows of no too-new event {event!r}."), file=sys.stderr)
        _show_pause_state(client.resume(disregard or ()), as_json)


def _show_pause_state(overview: Overview, as_json: bool) -> None:
    text = f"Automatic retirement and teardown are {'paused' if overview.paused else 'on'}."
    for event, kind in overview.unknown_control_events.items():
        text += f"\nNothing is deleted while the control event {event} ({kind}) is unknown."
    print_result(overview, text, as_json)


def void_votes(
    source: Annotated[
        str | None, typer.Option(help="The votes' source; for a token, tiltyard/gateway/NAME.")
    ] = None,
    since: Annotated[str | None, typer.Option(help="A time, or an age such as 2h.")] = None,
    until: Annotated[str, typer.Option(help="A time, or an age.")] = "now",
    reason: Reason = None,
    as_json: JsonFlag = False,
    simulated: Annotated[
        bool, typer.Option("--simulated", help="Only simulated votes: by default, all of them.")
    ] = False,
) -> None:
    """Take one source's votes, or simulated ones, out of the ratings. This is final."""
    if not simulated and None in (source, since):
        raise BadInputError(
            "It is unclear which votes to void.", "Give both --source and --since, or --simulated."
        )
    with Client() as client:
        voided = client.void_votes(source, since, until, reason, simulated=simulated)
    which = "simulated votes" if simulated else "votes"
    which += "" if source is None else f" whose source is exactly {source!r}"
    which += "" if since is None else f" from {voided.since:%Y-%m-%d %H:%M:%S}"
    which += f" until {voided.until:%Y-%m-%d %H:%M:%S %Z}"
    if voided.matched is None:
        text = f"Any {which} are void. The scorer has not yet said how many there are."
    else:
        text = f"Voided the {which}. That matched {counted(voided.matched, 'vote')}."
    if not voided.matched:
        text += "\n`tiltyard events --topic battles --since 1h` shows the sources of recent votes."
    print_result(voided, text, as_json)
