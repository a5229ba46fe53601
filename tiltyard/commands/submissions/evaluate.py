"""`tiltyard evaluate` has a judge rank candidates, and `tiltyard evaluation` reads the results."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from tiltyard.client import Client
from tiltyard.commands.options import Reason
from tiltyard.output import (
    JsonFlag,
    counted,
    figure,
    plain,
    print_json,
    print_list,
    print_result,
    print_table,
    progress_bar,
)
from tiltyard_chassis.errors import BadInputError
from tiltyard_schemas.api.evaluations import EvaluationRecord
from tiltyard_schemas.api.reports import LogLine
from tiltyard_schemas.events.evaluation import Evaluated

EvaluationName = Annotated[str, typer.Argument(metavar="EVALUATION", help="An evaluation's id.")]
Timeout = Annotated[float | None, typer.Option(min=0, help="The most seconds to wait.")]


def evaluate(
    file: Annotated[
        Path, typer.Argument(help="Conversations, as JSON, JSON Lines, CSV or Parquet.")
    ],
    candidates: Annotated[list[str], typer.Argument(metavar="ID...", help="Ids or aliases.")],
    judge: Annotated[str, typer.Option(help="A reward or chat submission, or an endpoint.")],
    baseline: Annotated[
        str | None, typer.Option(help="An id or alias, which is rated 1000.")
    ] = None,
    rubric: Annotated[
        Path | None, typer.Option(help="A text file that tells a chat judge what is better.")
    ] = None,
    top: Annotated[
        int, typer.Option(min=1, help="Stop once so many first places are settled.")
    ] = 1,
    stop_early: Annotated[
        bool, typer.Option(help="Without it, every candidate is judged on every conversation.")
    ] = True,
    evaluation_id: Annotated[
        str | None, typer.Option("--id", help="With an id, asking again joins the evaluation.")
    ] = None,
    wait: Annotated[bool, typer.Option(help="Wait for the result.")] = True,
    timeout: Timeout = None,
    as_json: JsonFlag = False,
) -> None:
    """Have a judge rank candidates on your own conversations."""
    from tiltyard_scorer.evaluation.files import read_conversation_file, read_rubric

    if timeout is not None and not wait:
        raise BadInputError("--timeout has no effect with --no-wait.", "Leave one of them out.")
    conversations, text = read_conversation_file(file), read_rubric(rubric) if rubric else None
    if repeated := len(conversations) - len({each.model_dump_json() for each in conversations}):
        print(f"Left out {counted(repeated, 'repeated conversation')}.", file=sys.stderr)
    with Client() as client:
        record = client.evaluate(
            conversations,
            candidates,
            judge,
            baseline=baseline,
            rubric=text,
            top=top,
            stop_early=stop_early,
            evaluation_id=evaluation_id,
        )
        name = record.evaluation_id
        if wait:
            print(
                f"This is the evaluation {name}. It goes on if you stop waiting.", file=sys.stderr
            )
            _wait(client, name, timeout, as_json)
        else:
            hint = f"Follow it with: tiltyard evaluation wait {name}"
            print_result(record, f"The evaluation {name} is {record.status}.\n{hint}", as_json)


def _wait(client: Client, name: str, timeout: float | None, as_json: bool) -> None:
    with progress_bar() as update:

        def show_line(line: LogLine) -> None:
            if line.done is not None:
                update(line.message, line.done, line.total)
            elif line.level != "error":
                print(plain(line.message), file=sys.stderr)

        result = client.wait_for_evaluation(name, timeout=timeout, on_line=show_line).result
    assert result
    if as_json:
        print_json(result.ratings)
        print(plain("\n".join(_notes(result))), file=sys.stderr)
    else:
        _print_result(result)


def _print_result(result: Evaluated) -> None:
    headers = ("Submission", "Judged rating", "95%", "Win rate", "Raw rating", "Raw win rate")
    rows = (
        (
            each.submission_id,
            f"{each.judged_rating:.0f}",
            "baseline"
            if each.submission_id == result.baseline
            else f"{each.ci_low:.0f} to {each.ci_high:.0f}",
            f"{each.win_rate:.1%}",
            figure(each.raw_rating, ".0f"),
            figure(each.raw_win_rate, ".1%"),
            figure(each.mean_length, ",.0f"),
            figure(each.num_conversations, ","),
        )
        for each in result.ratings
    )
    print_table((*headers, "Length", "Conversations"), rows, f"As judged by {result.judge}")
    print(plain("\n".join(_notes(result))))


def _notes(result: Evaluated) -> Iterator[str]:
    """Yields a sentence for each fact that the result has. Another producer's may have few."""
    if result.settled is not None:
        yield f"The order at the top is {'' if result.settled else 'not '}settled."
    if result.conversations_used is not None and result.conversations is not None:
        given = counted(result.conversations, "conversation")
        yield f"It used {result.conversations_used:,} of {given}."
    if result.judge_calls is not None:
        yield f"It made {counted(result.judge_calls, 'call')} to the judge."
    if result.verdicts_left_out or result.replies_left_out:
        verdicts = counted(result.verdicts_left_out, "verdict")
        replies = counted(result.replies_left_out, "reply", "replies")
        yield f"Left out: {verdicts} and {replies}. `tiltyard evaluation transcript` says why."
    if result.position_bias is not None:
        share = f"{result.position_bias:.0%} of the time"
        yield f"Of two equal replies, the judge picks the first {share}."
    if result.length_bias is not None:
        yield (
            f"The judge picks a reply that is twice as long {result.length_bias:.0%} of the time, "
            "other things equal. Only the raw figures include that length bias."
        )
    if result.padded_pairs:
        pairs = counted(result.padded_pairs, "pair")
        yield f"In {pairs}, one reply only adds text to the other, which counts as a tie."


evaluation = typer.Typer(help="List, follow, read and cancel evaluations.", no_args_is_help=True)


@evaluation.command("list")
def list_(
    candidate: Annotated[str | None, typer.Option(help="Only those with this candidate.")] = None,
    status: Annotated[
        str | None, typer.Option(help="waiting, running, done, failed or cancelled.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the newest this many.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the evaluations, newest first."""
    with Client() as client:
        found = client.evaluations(limit, candidate=candidate, status=status and status.lower())
    hint = "There are none. Start one with: tiltyard evaluate FILE ID ID --judge NAME"
    headers = ("Evaluation", "Status", "Accepted", "Judge", "Candidates", "Best")
    print_list(found, headers, map(_row, found), hint, as_json)


def _row(record: EvaluationRecord) -> tuple[str, ...]:
    best = record.result.ratings[0].submission_id if record.result else "-"
    best += " (not settled)" * bool(record.result and record.result.settled is False)
    when, candidates = f"{record.accepted:%Y-%m-%d %H:%M}", ", ".join(record.candidates)
    return record.evaluation_id, record.status, when, record.judge, candidates, best


@evaluation.command()
def show(name: EvaluationName, as_json: JsonFlag = False) -> None:
    """Show an evaluation's result, or how far it has come."""
    with Client() as client:
        record = client.evaluation(name)
        if as_json:
            print_json(record)
            return
        print(f"The evaluation {record.evaluation_id} is {record.status}.")
        if record.result:
            _print_result(record.result)
        elif record.failure:
            print(plain(f"{record.failure.cause}\n{record.failure.remedy}"))
        elif record.cancellation:
            print(plain(record.cancellation.reason or "No reason was given."))
        elif lines := client.evaluation_logs(name):
            last = lines[-1]
            done = f": {last.done:,.0f} of {last.total:,.0f}." if last.total else ""
            print(plain(last.message + done))


@evaluation.command("wait")
def wait_(name: EvaluationName, timeout: Timeout = None, as_json: JsonFlag = False) -> None:
    """Wait for the ratings. Exits 1 if it fails, is cancelled or takes too long."""
    with Client() as client:
        _wait(client, name, timeout, as_json)


@evaluation.command()
def cancel(name: EvaluationName, reason: Reason = None, as_json: JsonFlag = False) -> None:
    """End an evaluation, and release its candidates."""
    with Client() as client:
        record = client.cancel_evaluation(name, reason)
    print_result(record, f"The evaluation {record.evaluation_id} is {record.status}.", as_json)


@evaluation.command()
def transcript(
    name: EvaluationName,
    verdicts: Annotated[
        bool, typer.Option("--verdicts", help="One line for each verdict, without the replies.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print the conversations, the replies and the judge's reasons, as JSON Lines."""
    with Client() as client:
        lines = (
            line
            for each in client.transcript(name)
            for line in (each.verdicts if verdicts else (each,))
        )
        if as_json:
            print_json(list(lines))
            return
        for line in lines:
            sys.stdout.buffer.write(f"{line.model_dump_json()}\n".encode())
