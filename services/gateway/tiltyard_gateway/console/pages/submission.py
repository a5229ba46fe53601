"""These pages show one submission, with its chat box and actions."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Query, Request, Response

from tiltyard_chassis.errors import TiltyardError
from tiltyard_gateway.actions import ACTIONS, OPTIONS, act, objection
from tiltyard_gateway.console.deadlines import deadline_of
from tiltyard_gateway.console.forms import PostingSubmitter, conversation_in, form_of, with_message
from tiltyard_gateway.console.live_log import log_tail
from tiltyard_gateway.console.plots.scatter import Plot, Point
from tiltyard_gateway.console.rendering import page, redirect
from tiltyard_gateway.console.spec_values import values_of
from tiltyard_gateway.http.auth import Caller, Submitter
from tiltyard_gateway.http.chat_metrics import measured
from tiltyard_gateway.http.errors import RefusedError
from tiltyard_gateway.routes.dependencies import CurrentDep, GatewayDep, find
from tiltyard_gateway.state import GatewayState
from tiltyard_schemas import ChatRequest, Profiled, SubmissionRecord
from tiltyard_schemas.events.control import OPERATOR_HOLD
from tiltyard_schemas.events.ratings import Rating, RatingPoint
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.pipeline import rerun_names

router = APIRouter(prefix="/console")


class Button(NamedTuple):
    action: str
    label: str
    options: dict[str, Any]


def _buttons(gateway: GatewayState, caller: Caller, submission: Submission) -> Iterator[Button]:
    """Yields the buttons that the submission's status and the caller's role allow."""
    controls, battles = submission.controls, submission.serving and submission.spec.chats
    if submission.status == "failed":
        yield Button("retry", "Retry", {})
    own_holds = sorted(hold for hold in controls.holds if ":" not in hold)
    for wanted, button in (
        (battles and not controls.deactivation, Button("deactivate", "Deactivate", {})),
        (controls.deactivation, Button("reactivate", "Reactivate", {})),
        (submission.serving and OPERATOR_HOLD not in own_holds, Button("protect", "Protect", {})),
        *((True, Button("release", f"Release {hold}", {"hold": hold})) for hold in own_holds),
        *((True, Button("rerun", f"Rerun {name}", {"stage": name})) for name in rerun_names()),
    ):
        action = ACTIONS[button.action]
        if wanted and caller.is_at_least(action.role):
            request = action.request(**button.options)
            if not objection(gateway.context, caller, submission, button.action, request):
                yield button


def _latency_curve(profile: Profiled | None) -> Plot | None:
    if not (profile and profile.latencies):
        return None
    points = [
        Point(
            e.batch_size,
            e.latency_mean,
            f"{e.batch_size} in flight: {e.latency_mean:.3g} s",
            caption=f"{e.latency_mean:.3g}",
        )
        for e in profile.latencies
    ]
    titles = ("Requests in flight", "Mean latency, s")
    return Plot(points, *titles, joined=True, limit=profile.budget_seconds)


def _rated(it: Rating | RatingPoint, when: str) -> Point:
    caption = f"{it.celo_rating:.0f}"
    label = f"{caption} after {it.num_battles:,} battles, {when}"
    return Point(it.num_battles, it.celo_rating, label, it.ci_low, it.ci_high, caption=caption)


def _rating_history(gateway: GatewayState, record: SubmissionRecord) -> Plot | None:
    """The line ends at the current rating, which others' battles move too."""
    if record.rating is None:
        return None
    earlier = [
        _rated(each, f"at {each.time:%Y-%m-%d %H:%M} UTC")
        for each in gateway.details.of(record.submission_id).history
        if each.num_battles != record.rating.num_battles
    ]
    return Plot([*earlier, _rated(record.rating, "now")], "Battles so far", "Rating", joined=True)


async def _show(
    request: Request,
    caller: Caller,
    gateway: GatewayState,
    submission: Submission,
    after: int = -1,
    **chat: Any,
) -> Response:
    record, owns = gateway.record(submission), caller.owns(submission)
    lines = await gateway.history.logs(submission.id, after) if owns else []
    settings = gateway.context.settings
    return page(
        request,
        caller,
        "submission",
        200,
        record=record,
        owns=owns,
        serving=submission.serving,
        now=gateway.context.clock.now(),
        offers=list(_buttons(gateway, caller, submission)) if owns else [],
        log=log_tail(lines, after, record.stages),
        deadline=deadline_of(gateway.context, submission),
        grace=(settings.grace_seconds, settings.short_grace_seconds),
        rolled_back=any(
            submission.id == it for _, it in gateway.context.view.state.control.rejected
        ),
        spec=values_of(record.spec),
        curve=_latency_curve(record.performance),
        history=_rating_history(gateway, record),
        **{"conversation": ChatRequest(), "problem": None, "unsent": ""} | chat,
    )


@router.get("/submissions/{name}")
async def show(
    name: str,
    request: Request,
    caller: Submitter,
    context: CurrentDep,
    gateway: GatewayDep,
    after: Annotated[int, Query(ge=-1)] = -1,
) -> Response:
    return await _show(request, caller, gateway, find(context, name), after)


@router.post("/submissions/{name}/chat")
async def chat(
    name: str, request: Request, caller: Submitter, context: CurrentDep, gateway: GatewayDep
) -> Response:
    submission, form = find(context, name), await form_of(request)
    before, message = conversation_in(form), form.get("message", "")
    asked = with_message(before, before.user_name, message)
    try:
        with measured(context, gateway.chat.serving(submission.id)):
            reply = await gateway.chat.turn(submission.id, asked)
    except TiltyardError as error:
        kept: dict[str, Any] = {"conversation": before, "problem": error, "unsent": message}
        return await _show(request, caller, gateway, submission, **kept)
    answered = with_message(asked, before.bot_name, reply.model_output)
    return await _show(request, caller, gateway, submission, conversation=answered)


@router.get("/submissions/{name}/teardown")
async def confirm_teardown(
    name: str, request: Request, caller: Submitter, context: CurrentDep, gateway: GatewayDep
) -> Response:
    caller.must_own(submission := find(context, name))
    return page(request, caller, "teardown", record=gateway.record(submission))


@router.post("/submissions/{name}/{action}")
async def take_action(
    name: str,
    action: str,
    request: Request,
    caller: PostingSubmitter,
    context: CurrentDep,
    gateway: GatewayDep,
) -> Response:
    submission = find(context, name)
    if action == "retry":
        await gateway.admission.retry(caller, submission)
    elif action in ACTIONS:
        options = OPTIONS[action].model_validate(await form_of(request))
        await act(context, caller, submission, action, options)
    else:
        raise RefusedError(404, "There is no such action.", "Load the page again.")
    return redirect(f"/console/submissions/{submission.id}")
