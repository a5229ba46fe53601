"""These routes take an app's feedback, and report it for canaries and experiments."""

from typing import Annotated

from fastapi import APIRouter, Query

from tiltyard_chassis.pseudonyms import pseudonym
from tiltyard_gateway.arena.experiments import find_experiment
from tiltyard_gateway.http.auth import Submitter, Voter
from tiltyard_gateway.routes.dependencies import ContextDep, CurrentDep, GatewayDep
from tiltyard_gateway.traffic.reports import MetricQuery, canary_record, find_canary, metric_report
from tiltyard_schemas import FeedbackGiven
from tiltyard_schemas.api.traffic import CanaryRecord, Feedback, FeedbackReceipt, MetricReport
from tiltyard_schemas.events.control import MetricName

router = APIRouter(tags=["traffic"])


@router.post("/feedback", status_code=202)
async def give_feedback(body: Feedback, caller: Voter, context: ContextDep) -> FeedbackReceipt:
    """Stores a named number for a completion or a user. It is durable once this returns."""
    subject = body.completion_id or pseudonym(context.installation, str(body.user))
    # The app's key may be personal data too.
    key = body.id and pseudonym(context.installation, body.id)
    given = FeedbackGiven(metric=body.metric, value=body.value)
    await context.publish(subject, given, id=key, source=caller.source)
    return FeedbackReceipt(subject=subject)


@router.get("/aliases/{name}/canary")
async def get_canary(
    name: str, _: Submitter, context: CurrentDep, gateway: GatewayDep
) -> CanaryRecord:
    """Returns the alias's running canary, or else its last."""
    await gateway.details.catch_up()
    return canary_record(find_canary(context, name), gateway.details)


@router.get("/aliases/{name}/canary/metrics/{metric}")
async def get_canary_metric(
    name: str,
    metric: MetricName,
    query: Annotated[MetricQuery, Query()],
    _: Submitter,
    context: CurrentDep,
    gateway: GatewayDep,
) -> MetricReport:
    """Compares the candidate with the incumbent on one of the app's metrics."""
    await gateway.details.catch_up()
    return metric_report(gateway.details, find_canary(context, name), metric, query)


@router.get("/experiments/{name}/metrics/{metric}")
async def get_experiment_metric(
    name: str,
    metric: MetricName,
    query: Annotated[MetricQuery, Query()],
    _: Submitter,
    context: CurrentDep,
    gateway: GatewayDep,
) -> MetricReport:
    """Compares each arm with the baseline on one of the app's metrics."""
    await gateway.details.catch_up()
    return metric_report(gateway.details, find_experiment(context, name), metric, query)
