"""These pages list evaluations, and show one's result, and its replies with the judge's reasons."""

from collections import Counter
from typing import Any, Literal, get_args

from fastapi import APIRouter, Response

from tiltyard_gateway.console.batch_results import judged_estimates
from tiltyard_gateway.console.judged_pairs import PairOutcome, pairs_of
from tiltyard_gateway.console.paging import Offset, Paging
from tiltyard_gateway.console.plots.estimates import axis_for
from tiltyard_gateway.console.rendering import redirect
from tiltyard_gateway.console.visits import SubmitterVisit
from tiltyard_gateway.evaluations import owns
from tiltyard_gateway.http.auth import Caller, Submitter
from tiltyard_gateway.http.errors import RefusedError, status_of
from tiltyard_gateway.routes.dependencies import GatewayDep
from tiltyard_schemas.api.evaluations import EvaluationRecord
from tiltyard_schemas.events.evaluation import Evaluated
from tiltyard_schemas.fold.evaluations import Evaluation, EvaluationStatus

router = APIRouter(prefix="/console/evaluations")

EVALUATIONS, PAIRS, LOG_LINES = 50, 20, 100
BASELINE_RATING = 1000


@router.get("")
async def evaluations(
    visit: SubmitterVisit,
    candidate: str = "",
    status: EvaluationStatus | Literal[""] = "",
    offset: Offset = 0,
) -> Response:
    among = visit.context.view.state.resolve(candidate.strip()) or None
    chosen = await visit.gateway.evaluations.select(among, status or None)
    paging = Paging.of(chosen, offset, EVALUATIONS)
    return visit.page(
        "evaluations",
        evaluations=paging.rows(chosen),
        paging=paging,
        candidate=candidate,
        status=status,
        statuses=get_args(EvaluationStatus),
    )


def _heading(caller: Caller, evaluation: Evaluation) -> dict[str, Any]:
    record = EvaluationRecord.of(evaluation)
    return {"evaluation": evaluation, "record": record, "owns": owns(caller, evaluation)}


@router.get("/{name}")
async def show(name: str, visit: SubmitterVisit) -> Response:
    evaluation = await visit.gateway.evaluations.find(name)
    lines = await visit.gateway.history.logs(evaluation.log_subject)
    ending = evaluation.ending
    estimates = judged_estimates(ending) if isinstance(ending, Evaluated) else {}
    axis = axis_for("Judged rating", estimates.values(), BASELINE_RATING) if estimates else None
    return visit.page(
        "evaluation",
        **_heading(visit.caller, evaluation),
        estimates=estimates,
        axis=axis,
        reference=BASELINE_RATING,
        lines=[each for each in lines if each.done is None][-LOG_LINES:],
        progress=next((each for each in reversed(lines) if each.done is not None), None),
    )


def _candidates(evaluation: Evaluation) -> list[str]:
    """Returns the best first, once there is a result."""
    if isinstance(evaluation.ending, Evaluated):
        return [each.submission_id for each in evaluation.ending.ratings]
    return list(evaluation.plan.candidates)


@router.get("/{name}/replies")
async def replies(
    name: str,
    visit: SubmitterVisit,
    one: str = "",
    other: str = "",
    outcome: PairOutcome | Literal[""] = "",
    offset: Offset = 0,
) -> Response:
    """By default it sets the leader beside the baseline, or else beside the runner-up."""
    evaluation = await visit.gateway.evaluations.find(name)
    candidates, expired, transcript = _candidates(evaluation), None, []
    try:
        transcript = await visit.gateway.evaluations.kept_transcript(visit.caller, evaluation)
    except RefusedError as error:
        if status_of(error)[0] != 410:
            raise
        expired = error
    if unknown := next((each for each in (one, other) if each and each not in candidates), None):
        cause = f"{unknown[:200]!r} is not a candidate of the evaluation {evaluation.id}."
        raise RefusedError(404, cause, "Choose two on its page of replies.")
    one = one or next(each for each in candidates if each != other)
    other = other or next(e for e in (evaluation.plan.baseline, *candidates) if e and e != one)
    pairs = pairs_of(transcript, one, other) if one != other else []
    chosen = [each for each in pairs if outcome in ("", each.outcome)]
    paging = Paging.of(chosen, offset, PAIRS)
    return visit.page(
        "replies",
        410 if expired else 200,
        **_heading(visit.caller, evaluation),
        expired=expired,
        candidates=candidates,
        one=one,
        other=other,
        outcome=outcome,
        counts=Counter(each.outcome for each in pairs),
        pairs=paging.rows(chosen),
        paging=paging,
    )


@router.post("/{name}/cancel")
async def cancel(name: str, caller: Submitter, gateway: GatewayDep) -> Response:
    evaluation = await gateway.evaluations.find(name)
    await gateway.evaluations.cancel(caller, evaluation, None)
    return redirect(f"{router.prefix}/{evaluation.id}")
