"""This table of control actions says who may take each, and when it applies."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

from pydantic import ConfigDict, create_model

from tiltyard_chassis.capacity.deployments import held_deployments
from tiltyard_chassis.capacity.pools import Pool, in_use
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.settings.gateway import AccessRole
from tiltyard_gateway.http.auth import Caller
from tiltyard_gateway.http.errors import RefusedError
from tiltyard_gateway.idempotency import is_repeat, why_void
from tiltyard_gateway.reactivation import barred, conditional, must_not_be_barred
from tiltyard_schemas.api.reports import BulkResult
from tiltyard_schemas.api.traffic import PromoteOptions
from tiltyard_schemas.events import control
from tiltyard_schemas.events.control import SubmissionRequest
from tiltyard_schemas.fold.control import Control
from tiltyard_schemas.fold.fidelity import why_unmeasurable
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.pipeline import STAGES
from tiltyard_schemas.strict import Strict

MAX_LOCAL_REPLICAS = 8
"""Without a budget, this limit keeps a typing mistake from starting a thousand processes."""


def _rerun_objection(context: Context, submission: Submission, request: Any) -> str | None:
    stages = [stage.name for stage in STAGES.values() if stage.rerun == request.stage]
    if submission.spec.submission_type not in STAGES[stages[0]].applies_to:
        return f"A {submission.spec.submission_type} submission has no {request.stage} stage."
    if request.stage == "evaluation" and not context.settings.default_evaluation_file:
        return "The operator has set no default evaluation."
    if request.stage == "fidelity" and (reason := why_unmeasurable(submission)):
        return reason
    busy = any(map(submission.due, stages))
    return f"The {request.stage} stage of {submission.id} is under way." if busy else None


def _engine_objection(_: Context, submission: Submission, __: Any) -> str | None:
    kind = "an endpoint" if submission.spec.endpoint else "a blend"
    return None if submission.artifact else f"{submission.id} is {kind}, and runs no engine."


def _scale_objection(context: Context, submission: Submission, request: Any) -> str | None:
    held = submission.serving_allocation
    if held is None:
        return _engine_objection(context, submission, request)
    pool = Pool.of(held)
    more = max(held.gpus, 1) * request.max_replicas - held.places
    free = pool.size(context.settings) - in_use(held_deployments(context.view.state))[pool]
    if (
        context.settings.cluster == "local"
        and free == inf
        and request.min_replicas > MAX_LOCAL_REPLICAS
    ):
        return f"Over {MAX_LOCAL_REPLICAS} replicas on one machine need a serving_gpus budget."
    if more > max(free, 0):
        return f"It needs {more} more of the {pool.hardware_class} pool, which has {free:g} free."
    return None


def _promotion_objection(context: Context, submission: Submission, request: Any) -> str | None:
    state = context.view.state
    if state.get(request.alias):
        return f"{request.alias} is a submission's id, so it cannot be an alias."
    if submission.unhealthy:
        return f"The engine of {submission.id} is unhealthy."
    if submission.outage:
        return f"{submission.id} is unhealthy. {submission.outage}"
    current = state.get(state.resolve(request.alias))
    kinds = {"chat" if e.spec.chats else e.spec.submission_type for e in (submission, current) if e}
    if len(kinds) > 1:
        return f"{request.alias} points at another type of submission."
    if isinstance(request, control.ShareRequested) and not submission.spec.chats:
        return f"{submission.id} does not chat, so it has no users to take a share of."
    return None


class Action(NamedTuple):
    request: type[SubmissionRequest]
    role: AccessRole
    objection: Callable[[Context, Submission, Any], str | None] | None = None
    """An action that has one applies only to a serving submission."""


ACTIONS = {
    "deactivate": Action(control.DeactivationRequested, "submitter"),
    "reactivate": Action(control.ReactivationRequested, "submitter"),
    "teardown": Action(control.TeardownRequested, "submitter"),
    "rerun": Action(control.RerunRequested, "submitter", _rerun_objection),
    "protect": Action(control.ProtectionRequested, "operator"),
    "release": Action(control.ReleaseRequested, "operator"),
    "scale": Action(control.ScaleRequested, "operator", _scale_objection),
    "redeploy": Action(control.RedeployRequested, "operator", _engine_objection),
    "promote": Action(control.PromotionRequested, "operator", _promotion_objection),
}
_SET_BY_SERVICES = ("seen", "holder", "evidence")


class _Options(Strict):
    # These classes have no source to read descriptions from, and looking for one takes 0.5 s.
    model_config = ConfigDict(use_attribute_docstrings=False)


def _options_of(name: str, action: Action) -> type[Strict]:
    fields: dict[str, Any] = {
        field: (info.annotation, info)
        for field, info in action.request.model_fields.items()
        if field not in _SET_BY_SERVICES
    }
    return create_model(f"{name.title()}Options", __base__=_Options, **fields)


OPTIONS = {name: _options_of(name, action) for name, action in ACTIONS.items()}
"""A caller may give these options: each action's event fields, except those that services set."""
OPTIONS["promote"] = PromoteOptions


def request_for(caller: Caller, action: str, options: Strict) -> SubmissionRequest:
    caller.must_be("operator" if getattr(options, "force", False) else ACTIONS[action].role)
    if isinstance(options, PromoteOptions) and options.share < 1:
        return control.ShareRequested.model_validate({**dict(options), "guard": options.guard})
    return ACTIONS[action].request(**dict(options))


def _as_sent(
    context: Context, caller: Caller, submission: Submission, request: SubmissionRequest
) -> SubmissionRequest:
    if isinstance(request, control.ReactivationRequested):
        return conditional(context.view.state, caller, submission, request)
    return request


def objection(
    context: Context,
    caller: Caller,
    submission: Submission,
    action: str,
    request: SubmissionRequest,
) -> str | None:
    """Says why the request would have no effect in the current state, if it would have none."""
    if action == "reactivate" and (reason := barred(caller, submission)):
        return reason
    if check := ACTIONS[action].objection:
        if not submission.serving:
            return f"{submission.id} is {submission.status}, and not serving."
        if reason := check(context, submission, request):
            return reason
    dry_run_fold, controls = Control(), submission.controls
    dry_run_fold.controls[submission.id] = replace(controls, holds=set(controls.holds))
    now = context.view.state.control
    dry_run_fold.aliases, dry_run_fold.canaries = dict(now.aliases), dict(now.canaries)
    event = context.event(submission.id, request)
    dry_run_fold.apply(event)
    return dry_run_fold.void.get(event.identity)


def _must_be_allowed(
    context: Context, caller: Caller, submission: Submission, action: str, options: Strict
) -> None:
    if action == "reactivate":
        must_not_be_barred(caller, submission)
    if isinstance(options, PromoteOptions):
        rejection = context.view.state.control.rejection(options.alias, submission.id)
        if rejection and not options.force:
            raise RefusedError(409, rejection, "To promote it all the same, add --force.")


async def act(
    context: Context, caller: Caller, submission: Submission, action: str, options: Strict
) -> None:
    request = request_for(caller, action, options)
    caller.must_own(submission)
    if is_repeat(context, caller, submission.id, request):
        # The fold keeps the first one's outcome. The checks would see its effect, and object.
        reason = None
    else:
        _must_be_allowed(context, caller, submission, action, options)
        reason = objection(context, caller, submission, action, request)
    request = _as_sent(context, caller, submission, request)
    if reason := reason or await why_void(context, caller, submission.id, request):
        remedy = f"See `tiltyard status {submission.id}`."
        if isinstance(request, control.ShareRequested):
            remedy = f"See `tiltyard aliases`, and `tiltyard status {submission.id}`."
        if action == "teardown":
            remedy = (
                "End its holds with `release`, `rollback`, `aliases --remove` or `experiment end`, "
                "or by tearing down the submission that holds it. An operator may add --force."
            )
        raise RefusedError(409, reason, remedy, status=submission.status)


async def act_on_many(
    context: Context,
    caller: Caller,
    submissions: Sequence[Submission],
    action: str,
    options: Strict,
    *,
    dry_run: bool,
) -> list[BulkResult]:
    """Checks each request against the state before any of them, so a dry run matches a real one."""
    request = request_for(caller, action, options)
    reasons = {each.id: objection(context, caller, each, action, request) for each in submissions}
    if not dry_run:
        events = [
            context.event(each.id, _as_sent(context, caller, each, request), source=caller.source)
            for each in submissions
            if reasons[each.id] is None
        ]
        await context.publish_all(events)
        await context.view.catch_up()
        reasons |= {event.subject: context.view.state.why_void(event) for event in events}
    return [
        BulkResult(
            submission_id=each.id,
            status=each.status,
            done=reasons[each.id] is None,
            reason=reasons[each.id],
        )
        for each in submissions
    ]


async def ask(context: Context, caller: Caller, subject: str, request: Any, remedy: str) -> None:
    """Publishes a control event that is not about one submission, and raises if it is void."""
    if void := await why_void(context, caller, subject, request):
        raise RefusedError(409, void, remedy)
