"""`tiltyard leaderboard`, `preferences` and `experiment` show the results of battles."""

import sys
from collections.abc import Callable, Generator, Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

import typer

from tiltyard.client import Client
from tiltyard.commands import options
from tiltyard.output import (
    JsonFlag,
    counted,
    figure,
    plain,
    print_json,
    print_list,
    print_result,
    print_table,
)
from tiltyard.record_text import print_leaderboard
from tiltyard.traffic_text import print_metric, print_traffic, print_warnings, read_weights
from tiltyard_chassis.errors import BadInputError
from tiltyard_schemas.api.arena import ExperimentRecord

ExperimentName = Annotated[str, typer.Argument(metavar="NAME")]


def leaderboard(
    group: Annotated[str | None, typer.Option(help="Only this ranking group.")] = None,
    status: options.Statuses = None,
    sort: Annotated[str, typer.Option(help="A figure, such as win_ratio.")] = "celo_rating",
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first this many.")] = None,
    as_json: JsonFlag = False,
    evidence: Annotated[
        str | None, typer.Option(help="people leaves out simulated votes and judges' verdicts.")
    ] = None,
) -> None:
    """Show ratings with their intervals, beside safety, throughput and cost."""
    with Client() as client:
        statuses = options.statuses_of(status)
        standings = client.leaderboard(
            limit, ranking_group=group, status=statuses, sort=sort, evidence=evidence
        )
        judged = not as_json and any(each.combined_evidence for each in standings)
        judges = client.judges(group) if judged else []
    if as_json:
        print_json(standings)
    elif standings:
        print_leaderboard(standings, judges)
    else:
        print("No such model is serving or rated. Submit one with: tiltyard submit REPO")


def preferences(
    name: Annotated[str | None, typer.Argument(metavar="ID", help="An id or an alias.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: stdout.")] = None,
    simulated: Annotated[bool, typer.Option("--simulated", help="Simulated votes too.")] = False,
    form: Annotated[
        str, typer.Option("--format", help="text, or messages for TRL's conversational form.")
    ] = "text",
    every_model: Annotated[
        bool, typer.Option("--all", help="The battles of all your submissions, each once.")
    ] = False,
    since: Annotated[str | None, typer.Option(help="A time, or an age such as 7d.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Export battles as JSON Lines of prompt, chosen and rejected."""
    if every_model == (name is not None):
        raise BadInputError("It is unclear whose battles to export.", "Give either an ID or --all.")
    with Client() as client:
        pairs = client.preferences(name, simulated=simulated, format=form, since=since)
        # A refusal comes with the first pair, and must leave an existing file as it is.
        every = chain(list(islice(pairs, 1)), pairs)
        lines = (f"{pair.model_dump_json()}\n".encode() for pair in every)
        if output:
            lines = _saved(lines, output)
        count, stdout = 0, sys.stdout.buffer
        for count, line in enumerate(lines, 1):
            if as_json:
                stdout.write((b"[" if count == 1 else b",") + line)
            elif not output:
                stdout.write(line)
    if as_json:
        stdout.write(b"]\n" if count else b"[]\n")
    else:
        print(f"Exported {counted(count, 'pair')}.", file=sys.stderr)


def _saved(lines: Iterable[bytes], path: Path) -> Generator[bytes]:
    """Yields each line once it is written to the file."""
    try:
        with path.open("wb") as file:
            for line in lines:
                file.write(line)
                yield line
    except OSError as error:
        raise BadInputError(
            f"Cannot write {path}: {error.strerror}.", "Choose another path."
        ) from None


experiment = typer.Typer(help="Compare submissions on the same users.", no_args_is_help=True)


@experiment.command()
def create(
    name: ExperimentName,
    arms: Annotated[list[str], typer.Argument(help="Two or more ids. The first is the baseline.")],
    as_json: JsonFlag = False,
    weights: Annotated[
        str | None, typer.Option(help="The arms' shares of the users, such as 90,5,5.")
    ] = None,
) -> None:
    """Define an experiment. It places no holds until it starts."""
    with Client() as client:
        given = None if weights is None else read_weights(weights)
        _print(client.create_experiment(name, arms, given), as_json)


def _step(step: str) -> Callable[..., None]:
    def command(name: ExperimentName, as_json: JsonFlag = False) -> None:
        with Client() as client:
            _print(client.advance_experiment(name, step), as_json)

    return command


experiment.command("start", help="Hold every arm, and assign users.")(_step("start"))
experiment.command("freeze", help="Stop assigning users, and release the arms.")(_step("freeze"))
experiment.command("end", help="Release the arms for good.")(_step("end"))


@experiment.command()
def show(
    name: ExperimentName,
    as_json: JsonFlag = False,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="One of the app's metrics, and not votes.")
    ] = None,
    better: options.Better = None,
    zero_if_missing: options.ZeroIfMissing = False,
) -> None:
    """Show each arm's difference from the baseline."""
    if metric is None and (better or zero_if_missing):
        raise BadInputError("That option describes a metric.", "Add --metric NAME.")
    with Client() as client:
        if metric is None:
            _print(client.experiment(name), as_json)
            return
        report = client.experiment_metric(
            name, metric, better=better, zero_if_missing=zero_if_missing
        )
    (print_json if as_json else print_metric)(report)


@experiment.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """List the experiments."""
    with Client() as client:
        found = client.experiments()
    rows = ((e.name, e.status, ", ".join(a.submission_id for a in e.arms)) for e in found)
    hint = "There are none. Make one with: tiltyard experiment create NAME ID ID"
    print_list(found, ("Name", "Status", "Arms"), rows, hint, as_json)


@experiment.command()
def arm(name: ExperimentName, user: str, as_json: JsonFlag = False) -> None:
    """Show which submission a user is assigned to."""
    with Client() as client:
        assigned = client.arm(name, user)
    print_result({"submission_id": assigned}, assigned, as_json)


def _print(record: ExperimentRecord, as_json: bool) -> None:
    if as_json:
        print_json(record)
        return
    print(plain(f"The experiment {record.name} is {record.status}. {record.reason or ''}".strip()))
    rows = (
        (
            each.submission_id,
            figure(each.difference, "+.1f"),
            "-" if each.ci_low is None else f"{each.ci_low:+.1f} to {each.ci_high:+.1f}",
            each.verdict,
            f"{each.wins}-{each.losses}-{each.ties}" if each.verdict != "baseline" else "",
        )
        for each in record.arms
    )
    print_table(("Arm", "Difference", "95%", "Verdict", "Won-lost-tied"), rows)
    print(record.basis)
    if (traffic := record.traffic) and (any(traffic.users) or len(set(traffic.shares)) > 1):
        print_traffic([each.submission_id for each in record.arms], traffic)
        print_warnings(traffic.warnings)
