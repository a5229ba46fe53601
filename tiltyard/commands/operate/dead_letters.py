"""`tiltyard dead-letters` lists, shows and redrives the records that services refused."""

from pathlib import Path
from typing import Annotated

import typer

from tiltyard.commands.bus_access import Subject, in_context, on_bus
from tiltyard.output import JsonFlag, print_list, print_result
from tiltyard_chassis.files.text import read_utf8
from tiltyard_chassis.state import dead_letters as letters
from tiltyard_schemas.envelope import MAX_EVENT_BYTES

dead_letters = typer.Typer(help="List, show and redrive the records that were refused.")
LetterId = Annotated[str, typer.Argument(metavar="ID", help="As the list shows it.")]


@dead_letters.callback(invoke_without_command=True)
def _by_default(
    typed: typer.Context, submission: Subject = None, as_json: JsonFlag = False
) -> None:
    if typed.invoked_subcommand is None:
        list_(submission, as_json)


@dead_letters.command("list")
def list_(submission: Subject = None, as_json: JsonFlag = False) -> None:
    """List the dead letters, oldest first."""
    found = [e for e in on_bus(letters.all_dead_letters) if submission in (None, e.subject)]
    rows = (
        (
            e.id,
            e.subject,
            f"{e.time:%Y-%m-%d %H:%M}",
            f"{e.records:,}",
            "refused again" if e.refused_again else "yes" * e.redriven,
            e.reason,
        )
        for e in found
    )
    headers = ("Id", "Subject", "Time", "Records", "Redriven", "Reason")
    print_list(found, headers, rows, "No record was refused.", as_json)


@dead_letters.command()
def show(letter_id: LetterId, as_json: JsonFlag = False) -> None:
    """Show why a record was refused, and the record."""
    letter, value = in_context(lambda context: letters.refused_record(context, letter_id))
    text = value.decode(errors="replace")
    print_result(
        letter.model_dump(mode="json") | {"value": text}, f"{letter.reason}\n\n{text}", as_json
    )


@dead_letters.command()
def redrive(
    letter_id: LetterId,
    file: Annotated[Path | None, typer.Option(help="A corrected record to send instead.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Send a refused record to its topic again."""
    corrected = read_utf8(file, MAX_EVENT_BYTES) if file else None
    in_context(lambda context: letters.redrive(context, letter_id, corrected))
    print_result({"redriven": letter_id}, f"Sent {letter_id} again.", as_json)
