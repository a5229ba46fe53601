"""`tiltyard report` puts an outside check's figures on a submission's record."""

from math import isfinite
from typing import Annotated

import typer

from tiltyard.client import Client
from tiltyard.commands.options import Name
from tiltyard.output import JsonFlag, print_result
from tiltyard_chassis.errors import BadInputError


def report(
    name: Name,
    check: Annotated[str, typer.Argument(help="The check's name, such as mmlu.")],
    figures: Annotated[list[str] | None, typer.Argument(metavar="[NAME=NUMBER]...")] = None,
    failed: Annotated[str | None, typer.Option(help="Instead, why it could not measure.")] = None,
    running: Annotated[
        bool, typer.Option("--running", help="Instead, have gates wait for the next report.")
    ] = False,
    url: Annotated[str | None, typer.Option(help="A page with the details.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Report the figures of a check of your own, for `wait --require` and the record."""
    if bool(figures) + (failed is not None) + running != 1:
        raise BadInputError(
            "It is unclear what to report.", "Give figures as NAME=NUMBER, --failed or --running."
        )
    numbers = dict(map(_figure, figures or ()))
    if len(numbers) < len(figures or ()):
        raise BadInputError("A figure is given twice.", "Keep one.")
    with Client() as client:
        record = client.report_check(name, check, numbers, failed=failed, running=running, url=url)
    print_result(record, f"The check {check.lower()} of {name}: {record}", as_json)


def _figure(text: str) -> tuple[str, float]:
    name, _, number = text.partition("=")
    try:
        if isfinite(value := float(number)):
            return name.strip(), value
    except ValueError:
        pass
    raise BadInputError(f"The figure {text[:100]!r} cannot be read.", "Write it as accuracy=0.71.")
