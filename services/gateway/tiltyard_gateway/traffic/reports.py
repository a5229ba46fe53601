"""This module turns the scorer's figures for an experiment or a canary into the API's reports."""

from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict

from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.state.rating_details import RatingDetails
from tiltyard_gateway.http.errors import RefusedError
from tiltyard_schemas.api.traffic import (
    ArmMetric,
    CanaryRecord,
    MetricPoint,
    MetricReport,
    MetricVerdict,
    Traffic,
)
from tiltyard_schemas.events.control import Direction
from tiltyard_schemas.events.feedback import ArmFigures, MetricsMeasured
from tiltyard_schemas.fold.splits import Canary, Split


class MetricQuery(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    better: Direction | None = None
    """Which way the metric is better. For a canary's guard, the default is the guard's."""
    zero_if_missing: bool | None = None
    """Count a user who has no value as 0. For a canary's guard, the default is the guard's."""
    history: bool = False
    """Whether to add the figures at earlier times."""


def find_canary(context: Context, alias: str) -> Canary:
    if canary := context.view.state.control.canaries.get(alias):
        return canary
    raise RefusedError(
        404,
        f"There has been no canary on an alias {alias[:200]!r}.",
        "Start one with `tiltyard promote ID --as NAME --share 5%`.",
    )


def canary_record(canary: Canary, details: RatingDetails | None = None) -> CanaryRecord:
    return CanaryRecord(
        alias=canary.alias,
        incumbent=canary.incumbent,
        candidate=canary.candidate,
        share=canary.shares[-1],
        shares=canary.shares,
        guard=canary.guard,
        status=canary.status,
        reason=canary.reason,
        traffic=traffic_of(details, canary) if details else None,
    )


def traffic_of(details: RatingDetails, split: Split) -> Traffic:
    measured, step = details.metrics(split.id), len(split.steps) - 1
    return Traffic(
        shares=split.steps[step],
        users=measured.users[step] if step < len(measured.users) else (0,) * len(split.arms),
        metrics=tuple(sorted(measured.metrics)),
        warnings=tuple(_traffic_warnings(measured)),
    )


def metric_report(
    details: RatingDetails, split: Split, metric: str, query: MetricQuery
) -> MetricReport:
    better, zero = query.better, query.zero_if_missing
    if isinstance(split, Canary) and (guard := split.guard) and guard.metric == metric:
        better, zero = better or guard.better, guard.zero_if_missing if zero is None else zero
    measured = details.metrics(split.id)
    figures = measured.metrics.get(metric)

    def judged(arms: Sequence[ArmFigures]) -> tuple[ArmMetric, ...]:
        return tuple(
            ArmMetric(
                submission_id=name,
                verdict=_verdict(own, better) if index else "baseline",
                **dict(own),
            )
            for index, (name, own) in enumerate(zip(split.arms, arms, strict=True))
        )

    history = None
    if query.history:
        points = dict(details.trace(split.id, metric).points)
        if figures and measured.measured_at:
            points[measured.measured_at] = figures
        history = tuple(
            MetricPoint(time=time, arms=judged(points[time].arms(bool(zero))))
            for time in sorted(points)
        )
    return MetricReport(
        metric=metric,
        better=better,
        zero_if_missing=bool(zero),
        arms=judged(figures.arms(bool(zero)) if figures else [ArmFigures()] * len(split.arms)),
        warnings=(*_traffic_warnings(measured), *_metric_warnings(measured, metric, bool(zero))),
        measured_at=measured.measured_at,
        final=measured.final,
        history=history,
    )


def _verdict(arm: ArmFigures, better: Direction | None) -> MetricVerdict:
    if arm.direction is None or better is None:
        return arm.direction or "undecided"
    return "better" if arm.direction == better else "worse"


def _traffic_warnings(measured: MetricsMeasured) -> list[str]:
    warnings = {
        f"The baseline answered for another arm that could not, for {measured.fell_back:,} of its "
        "users. That makes the arm look like the baseline, and once it has all the users such "
        "requests fail. Send that model such a request by its id, to see why.": measured.fell_back
        > 0,
        "The arms' sizes do not match their weights, so their differences may be biased. Check "
        "that the app sends each user's id alike, whichever model answers.": measured.mismatched,
        "It has as many users as feedback_max_users allows. Later ones are served, but neither "
        "the figures nor a canary's guard count them.": measured.full,
        "Its users have more metrics than are kept, and the later ones are left out. Keep ids "
        "out of metrics' names.": measured.too_many_metrics,
    }
    return [text for text, applies in warnings.items() if applies]


def _metric_warnings(measured: MetricsMeasured, metric: str, zero_if_missing: bool) -> list[str]:
    figures = measured.metrics.get(metric)
    if figures is None:
        others = f" They have {', '.join(sorted(measured.metrics))}." * bool(measured.metrics)
        return [f"None of its users has a value of {metric}.{others}"]
    if zero_if_missing:
        return []
    remedy = "If the app sends it only when something happens, use --zero-if-missing."
    if {each.mean for each in figures.reporters} <= {1, None}:
        return [f"Every arm's mean of {metric} is 1. {remedy}"]
    if figures.uneven:
        return [
            f"One arm's users are likelier to have a value of {metric} than another's, so the "
            f"difference may be biased. {remedy}"
        ]
    return []
