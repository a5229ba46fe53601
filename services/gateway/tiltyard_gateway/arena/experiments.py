"""This module creates experiments, changes their status, and reports their results."""

from typing import Literal

from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.state.rating_details import RatingDetails
from tiltyard_gateway.actions import ask
from tiltyard_gateway.http.auth import Caller
from tiltyard_gateway.http.errors import RefusedError
from tiltyard_gateway.traffic.reports import traffic_of
from tiltyard_schemas import (
    ExperimentCreated,
    ExperimentEnded,
    ExperimentFrozen,
    ExperimentStarted,
    WeightedExperimentCreated,
)
from tiltyard_schemas.api.arena import ArmResult, ExperimentPlan, ExperimentRecord
from tiltyard_schemas.events.ratings import Z_95, ArmRating
from tiltyard_schemas.fold.splits import Experiment

Step = Literal["start", "freeze", "end"]
_REMEDY = "See `tiltyard experiment list`."


def find_experiment(context: Context, name: str) -> Experiment:
    if experiment := context.view.state.control.experiments.get(name):
        return experiment
    raise RefusedError(404, f"There is no experiment {name[:200]!r}.", _REMEDY)


def running_experiment(context: Context, name: str) -> Experiment:
    experiment = find_experiment(context, name)
    if experiment.status != "running":
        raise RefusedError(409, f"The experiment {name} is {experiment.status}.", _REMEDY)
    return experiment


async def create(context: Context, caller: Caller, plan: ExperimentPlan) -> Experiment:
    state = context.view.state
    arms, groups = tuple(map(state.resolve, plan.arms)), set()
    for name in arms:
        arm = state.get(name)
        if arm is None or not arm.spec.chats:
            raise RefusedError(422, f"There is no chat submission {name}.", "See `tiltyard list`.")
        groups.add(arm.spec.group)
    if len(groups) > 1:
        raise RefusedError(422, "The arms rank in different groups.", "Choose arms of one group.")
    existing = state.control.experiments.get(plan.name)
    if not existing or existing.arms != arms or plan.weights not in (None, existing.weights):
        request = ExperimentCreated(arms=arms)
        if plan.weights is not None:
            request = WeightedExperimentCreated(arms=arms, weights=plan.weights)
            if state.get(state.resolve(plan.name)):
                cause = f"As a `model`, {plan.name} is a submission or an alias."
                raise RefusedError(409, cause, "Give the experiment another name.")
        await ask(context, caller, plan.name, request, _REMEDY)
    return find_experiment(context, plan.name)


async def advance(context: Context, caller: Caller, name: str, step: Step) -> Experiment:
    """Starts, freezes or ends an experiment. It publishes nothing if it has that status already."""
    experiment = find_experiment(context, name)
    status, request = {
        "start": ("running", ExperimentStarted(arms=experiment.arms)),
        "freeze": ("frozen", ExperimentFrozen()),
        "end": ("ended", ExperimentEnded()),
    }[step]
    if experiment.status == status:
        return experiment
    if step == "start":
        for arm in filter(None, map(context.view.state.get, experiment.arms)):
            if not arm.serving:
                raise RefusedError(
                    409, f"Its arm {arm.id} is {arm.status}.", "Every arm must be serving."
                )
    await ask(context, caller, name, request, _REMEDY)
    return experiment


def report(details: RatingDetails, experiment: Experiment) -> ExperimentRecord:
    rated, baseline = details.experiment(experiment.name), experiment.arms[0]

    def result(arm: str) -> ArmResult:
        own, low, high = rated.arms.get(arm, ArmRating()), None, None
        verdict = "baseline" if arm == baseline else "undecided"
        if own.difference is not None and own.standard_error is not None:
            margin = Z_95 * own.standard_error
            low, high = own.difference - margin, own.difference + margin
            verdict = "better" if low > 0 else "worse" if high < 0 else verdict
        return ArmResult.model_validate(
            {"submission_id": arm, "ci_low": low, "ci_high": high, "verdict": verdict, **dict(own)}
        )

    return ExperimentRecord(
        name=experiment.name,
        status=experiment.status,
        reason=experiment.reason,
        arms=tuple(map(result, experiment.arms)),
        num_votes=rated.num_votes,
        num_simulated=rated.num_simulated,
        traffic=traffic_of(details, experiment),
    )
