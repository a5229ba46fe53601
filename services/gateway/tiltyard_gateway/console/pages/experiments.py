"""These pages list canaries and experiments, and show one's arms and its metrics over time."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel

from tiltyard_gateway.arena import experiments
from tiltyard_gateway.console.forms import PostingOperator, form_of
from tiltyard_gateway.console.paging import Offset, Paging
from tiltyard_gateway.console.plots.estimates import Estimate, TimeChart, axis_for
from tiltyard_gateway.console.rendering import redirect
from tiltyard_gateway.console.visits import SubmitterVisit
from tiltyard_gateway.routes.control import Rollback, rollback
from tiltyard_gateway.routes.dependencies import CurrentDep
from tiltyard_gateway.state import GatewayState
from tiltyard_gateway.traffic.reports import MetricQuery, find_canary, metric_report, traffic_of
from tiltyard_schemas.api.arena import ArmResult
from tiltyard_schemas.api.traffic import ArmMetric, MetricReport
from tiltyard_schemas.events.control import Direction, MetricName
from tiltyard_schemas.fold.splits import Canary, Split

router = APIRouter(prefix="/console")

SPLITS = 50


class Reading(BaseModel):
    """This says which metric to show, and how to read it. A form sends an unset field empty."""

    metric: MetricName | Literal[""] = ""
    better: Direction | Literal[""] = ""
    zero_if_missing: bool | None = None


@router.get("/experiments")
async def splits(visit: SubmitterVisit, offset: Offset = 0) -> Response:
    await visit.gateway.details.catch_up()
    every = visit.context.view.state.control.splits()[::-1]
    every.sort(key=lambda each: each.over)
    paging = Paging.of(every, offset, SPLITS)
    rows = [
        (each, isinstance(each, Canary), traffic_of(visit.gateway.details, each))
        for each in paging.rows(every)
    ]
    return visit.page("experiments", rows=rows, paging=paging)


@router.get("/experiments/{name}")
async def experiment(
    name: str, reading: Annotated[Reading, Query()], visit: SubmitterVisit
) -> Response:
    await visit.gateway.details.catch_up()
    found = experiments.find_experiment(visit.context, name)
    votes = experiments.report(visit.gateway.details, found)
    differences = {e.submission_id: it for e in votes.arms[1:] if (it := _difference(e))}
    axis = axis_for("Difference in rating", differences.values(), 0) if differences else None
    values = {"votes": votes, "vote_differences": differences, "vote_axis": axis}
    return visit.page("experiment", **values, **_figures(visit.gateway, found, reading))


@router.get("/canaries/{alias}")
async def canary(
    alias: str, reading: Annotated[Reading, Query()], visit: SubmitterVisit
) -> Response:
    await visit.gateway.details.catch_up()
    found = find_canary(visit.context, alias)
    times = {
        "since": datetime.fromtimestamp(found.since, UTC),
        "until": datetime.fromtimestamp(found.until, UTC) if found.over else None,
    }
    return visit.page("canary", **times, **_figures(visit.gateway, found, reading))


@router.post("/canaries/{alias}/rollback")
async def roll_back(
    alias: str, request: Request, caller: PostingOperator, context: CurrentDep
) -> Response:
    to = (await form_of(request)).get("to") or find_canary(context, alias).incumbent
    await rollback(alias, caller, context, Rollback(to=to))
    return redirect(f"/console/canaries/{alias}")


def _figures(gateway: GatewayState, split: Split, reading: Reading) -> dict[str, Any]:
    """Returns what the pages of both kinds show. The first metric is a canary's guard."""
    traffic = traffic_of(gateway.details, split)
    guard = split.guard.metric if isinstance(split, Canary) and split.guard else None
    metrics = list(dict.fromkeys(filter(None, (guard, *traffic.metrics, reading.metric))))
    values = {"split": split, "traffic": traffic, "metrics": metrics, "guard": guard}
    if not metrics:
        return values | {"report": None}
    query = MetricQuery(
        better=reading.better or None, zero_if_missing=reading.zero_if_missing, history=True
    )
    report = metric_report(gateway.details, split, reading.metric or metrics[0], query)
    differences = {e.submission_id: it for e in report.arms[1:] if (it := _difference(e))}
    title = f"Difference in {report.metric}"
    return values | {
        "report": report,
        "differences": differences,
        "axis": axis_for(title, differences.values(), 0) if differences else None,
        "histories": _histories(title, report),
    }


def _difference(arm: ArmMetric | ArmResult) -> Estimate | None:
    if arm.difference is None:
        return None
    return Estimate(arm.difference, arm.ci_low, arm.ci_high, arm.verdict)


def _histories(title: str, report: MetricReport) -> dict[str, TimeChart]:
    charts = {}
    for at, arm in enumerate(report.arms[1:], 1):
        points = [(e.time, it) for e in report.history or () if (it := _difference(e.arms[at]))]
        if len(points) > 1:
            charts[arm.submission_id] = TimeChart(title, points)
    return charts
