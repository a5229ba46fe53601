"""This module shows submission records, their progress and the leaderboard as text."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from shlex import quote

from tiltyard.client import Client
from tiltyard.client.gates import parse_gate, unreported
from tiltyard.output import counted, figure, plain, print_json, print_table, progress_bar
from tiltyard_chassis.errors import TiltyardError
from tiltyard_schemas import SubmissionRecord
from tiltyard_schemas.api.arena import GroupJudge, Standing
from tiltyard_schemas.api.batches import BATCH_LABEL
from tiltyard_schemas.api.evidence_notes import evidence_notes, several_scales
from tiltyard_schemas.events.ratings import Rating
from tiltyard_schemas.record import StageRecord, byte_size

_SERVING = ("deployed", "protected", "inactive")


def print_record(record: SubmissionRecord, as_json: bool = False) -> None:
    if as_json:
        print_json(record)
        return
    print(f"{record.submission_id} is {status_of(record)}.")
    for name, text in _lines(record):
        print(plain(f"  {name:<10} {text}"))
    if (performance := record.performance) and len(performance.latencies) > 1:
        from tiltyard_stress.profiling.report import draw_curve

        print(f"\n{draw_curve(performance)}")


def print_batch(records: Sequence[SubmissionRecord], as_json: bool = False) -> None:
    if as_json:
        print_json(records)
        return
    rows = [
        (
            each.submission_id,
            each.model_name,
            status_of(each),
            figure(each.stress.mean if each.stress else None),
            _bounded(it.throughput_at_budget, ">=", it.throughput_at_least)
            if (it := each.performance)
            else "-",
            str(each.safety.shown) if each.safety else "-",
        )
        for each in records
    ]
    headers = ("Id", "Name", "Status", "Check, s", "Req/s", "Safety")
    shown = len(headers) if any(each.stress for each in records) else 3
    print_table(headers[:shown], (row[:shown] for row in rows))
    for batch in dict.fromkeys(each.spec.labels[BATCH_LABEL] for each in records):
        print(plain(f"List them with: tiltyard list --label {quote(f'{BATCH_LABEL}={batch}')}"))


def status_of(record: SubmissionRecord) -> str:
    detail: str | None = "unhealthy" if record.unhealthy else record.stage
    if record.status == "protected" and record.deactivation:
        detail = detail or "deactivated"
    return f"{record.status} ({detail})" if detail else record.status


def _lines(record: SubmissionRecord) -> Iterator[tuple[str, str]]:
    problems = dict.fromkeys(filter(None, (record.failure, *(e.failure for e in record.stages))))
    for problem in problems:
        yield "Problem", f"At {problem.stage}: {problem.cause}"
        yield "Remedy", problem.remedy
    if record.unhealthy:
        yield "Unhealthy", record.unhealthy
    if ended := record.deactivation:
        how = "Retired" if ended.automatic else "Inactive"
        yield how, f"{ended.time:%Y-%m-%d %H:%M %Z}. {ended.reason or 'On request.'}"
    if record.retirement_advice:
        yield "Advice", f"It would be retired. {record.retirement_advice}"
    if record.holds:
        yield "Held by", ", ".join(record.holds)
    if record.spec.endpoint:
        yield "Model", f"the endpoint {record.spec.endpoint}"
    else:
        yield "Model", record.model_repo or f"a blend of {', '.join(record.spec.members)}"
    if artifact := record.artifact:
        yield from (("Warning", warning) for warning in artifact.warnings)
        size = byte_size(artifact.size_bytes)
        weights = f"{record.model_size} {artifact.architecture}, {artifact.profile}, {size}"
        yield "Artifact", "was " * (record.status == "torndown") + weights
    if record.adapter:
        yield "Adapter", record.adapter
    if record.engine:
        yield "Engine", "was " * (record.status == "torndown") + record.engine
    if record.hardware:
        share = ", with its share of the engine's" if record.shared_engine else ""
        hours = f"; {record.gpu_hours:.3g} GPU-hours{share}" if record.gpu_hours else ""
        yield "Hardware", record.hardware + hours
    if record.reward_model and record.best_of > 1:
        yield "Pick", f"best of {record.best_of}, by {record.reward_model}"
    if record.stages:
        yield "Stages", ", ".join(map(_describe_stage, record.stages))
    serving = record.status in _SERVING
    for name in record.skipped:
        rerun = f"; run it with `tiltyard rerun {record.submission_id} --stage {name}`"
        yield "Skipped", name + rerun * serving
    yield from figure_lines(record)
    # For a model that does not serve, the status has already said why it gets no battles.
    if record.ineligible_reason and record.spec.chats and serving:
        yield "Arena", f"It gets no new battles, because {record.ineligible_reason}."


def _describe_stage(stage: StageRecord) -> str:
    if stage.state == "done" and stage.started and stage.finished:
        return f"{stage.stage} {(stage.finished - stage.started).total_seconds():.1f} s"
    return f"{stage.stage} {stage.state}" + (f" for {stage.waits_for}" if stage.waits_for else "")


def figure_lines(record: SubmissionRecord) -> Iterator[tuple[str, str]]:
    if check := record.stress:
        times = {"mean": check.mean} | {
            f"p{p}": check.percentiles.get(p) for p in ("50", "90", "99")
        }
        latency = ", ".join(f"{name} {s:.2f} s" for name, s in times.items() if s is not None)
        yield "Check", f"{check.failed} of {counted(check.requests, 'request')} failed; {latency}"
    if record.performance:
        from tiltyard_stress.profiling.report import conversation_headline, headline

        source = record.performance.reused_from
        yield (
            "Profile",
            headline(record.performance) + (f" Reused from {source}." if source else ""),
        )
        if replayed := record.performance.conversations:
            yield "Chats", conversation_headline(replayed)
    if record.fidelity:
        yield "Fidelity", str(record.fidelity)
    elif record.artifact and record.spec.chats and record.stress and record.settled:
        yield "Fidelity", f"No figure. {record.fidelity_reason or ''}".rstrip()
    if safety := record.safety:
        replies = counted(safety.samples, "reply", "replies")
        yield "Safety", f"{safety.shown}, from {replies} judged by {safety.judge}"
    if judged := record.evaluation:
        figures = f"{judged.judged_rating:.0f} (95%: {judged.ci_low:.0f} to {judged.ci_high:.0f})"
        against = f"wins {judged.win_rate:.0%} against {judged.baseline}, which has 1000"
        yield "Judged", f"{figures} by {judged.judge}; {against}"
    if rating := record.rating:
        yield "Rating", _describe_rating(rating)
        if "simulated" in rating.kinds and rating.by_people:
            yield "People", f"{_describe_rating(rating.by_people)}, without simulated votes"
    for name, report in record.checks.items():
        yield "Reported", f"{name} (by {report.source}): {report} {report.url or ''}".rstrip()


def _describe_rating(rating: Rating) -> str:
    interval = f"95%: {rating.ci_low:.0f} to {rating.ci_high:.0f}"
    if rating.flag:
        interval = f"a placeholder, since it is {rating.flag}"
    battles = counted(rating.num_battles, "battle")
    if simulated := rating.num_simulated:
        battles += f" ({'all' if simulated == rating.num_battles else f'{simulated:,}'} simulated)"
    return f"{rating.celo_rating:.0f} ({interval}), from {battles}"


def format_battles(battles: int, simulated: int) -> str:
    return f"{battles:,} ({simulated:,} simulated)" if simulated else f"{battles:,}"


def print_leaderboard(standings: Sequence[Standing], judges: Sequence[GroupJudge] = ()) -> None:
    for group in dict.fromkeys(each.ranking_group for each in standings):
        shown = [each for each in standings if each.ranking_group == group]
        headers = ["Rank", "Submission", "Rating", "95%", "Battles", "Wins", "Safety", "Req/s"]
        rows = [list(_leaderboard_row(each)) for each in shown]
        if any(each.combined_evidence for each in shown):
            headers[4:4] = ("Judged", "Combined")
            for row, each in zip(rows, shown, strict=True):
                row[4:4] = _judged_cells(each, several_scales(shown))
        print_table((*headers, "Cost/1k", "Note"), rows, title=f"Leaderboard: {group}")
        for note in evidence_notes(shown, judges):
            print(plain(note))
    if any("simulated" in each.rating_evidence for each in standings):
        print("For people's votes alone: tiltyard leaderboard --evidence people")
    if any(each.best_trade_off for each in standings):
        print("* It is on the Pareto front of rating, safety and cost.")


def _judged_cells(row: Standing, with_scale: bool) -> tuple[str, str]:
    scale = f" ({row.judge}, {row.judged_scale})" if with_scale and row.judge else ""
    low, high = row.combined_low, row.combined_high
    interval = "" if low is None or high is None else f" ({low:.0f} to {high:.0f})"
    return figure(row.judged_rating, ".0f") + scale, figure(row.combined_rating, ".0f") + interval


def _bounded(value: float | None, sign: str, bound: float | None) -> str:
    return f"{sign}{bound:.3g}" if value is None and bound else figure(value, ".3g")


def _leaderboard_row(row: Standing) -> Sequence[str]:
    rank_range = f" ({row.rank_best}-{row.rank_worst})" if row.rank_best != row.rank_worst else ""
    return (
        f"{row.rank or '-'}{rank_range}",
        row.submission_id + " *" * row.best_trade_off,
        figure(row.celo_rating, ".0f"),
        row.flag or ("-" if row.ci_low is None else f"{row.ci_low:.0f} to {row.ci_high:.0f}"),
        format_battles(row.num_battles, row.num_simulated),
        figure(row.win_ratio, ".0%"),
        str(row.safety or "-"),
        _bounded(row.throughput_at_budget, ">=", row.throughput_at_least),
        _bounded(row.cost_per_thousand_requests, "<=", row.cost_at_most),
        _note(row),
    )


def _note(row: Standing) -> str:
    if row.ineligible_reason:
        return f"no new battles: {row.ineligible_reason}"
    return "would be retired" if row.retirement_advice else ""


@contextmanager
def watching(
    client: Client, require: Sequence[str] = ()
) -> Iterator[Callable[[SubmissionRecord], None]]:
    """Yields an `on_record` callback for `Client.wait`, which shows progress on stderr."""
    read: dict[str, int] = {}
    gates, announced = list(map(parse_gate, require)), set[tuple[str, str]]()
    with progress_bar() as update:

        def show(record: SubmissionRecord) -> None:
            name = record.submission_id
            # A caller may wait for another user's submission, but may not read its log.
            with suppress(TiltyardError):
                for line in client.logs(name, read.get(name, -1)):
                    read[name] = line.offset
                    if line.done is None:
                        print(plain(f"{name}: {line.message}"), file=sys.stderr)
                    label = line.message if line.done is not None else line.stage or record.status
                    update(f"{name}: {label}", line.done or 0, line.total)
            for check in unreported(record, gates) if record.status != "pending" else ():
                if (name, check) not in announced:
                    announced.add((name, check))
                    print(f"{name}: Waiting for the check {check}.", file=sys.stderr)

        yield show
