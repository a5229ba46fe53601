"""This controller retires and expires submissions, subject to pauses and the hourly cap."""

from collections import defaultdict
from datetime import timedelta
from functools import partial
from math import inf

from prometheus_client import Counter, Gauge

from tiltyard_chassis.capacity.expiry import expiries
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.controller import control
from tiltyard_chassis.runtime.tasks import in_background
from tiltyard_chassis.state.rating_details import RatingDetails
from tiltyard_chassis.telemetry.submission_log import note
from tiltyard_reaper.retirement_evidence import retirements_on_evidence
from tiltyard_reaper.retirement_policy import Retirement
from tiltyard_schemas.events.control import DeactivationRequested
from tiltyard_schemas.events.ratings import Rated, RetirementAdvised
from tiltyard_schemas.events.teardown import RequestObserved
from tiltyard_schemas.fold.records import ineligible_reason

RETIRED = Counter("tiltyard_retirements", "Submissions that were retired automatically.")
HELD_BACK = Gauge("tiltyard_retirements_held_back", "Retirements that wait for the hourly cap.")


async def keep_retiring(context: Context) -> None:
    """Runs the controller. Only a policy that rests on judges reads their ratings."""
    details = (
        RatingDetails(context.bus) if context.settings.retirement_evidence == "combined" else None
    )
    async with in_background(*([details.run()] if details else [])):
        await control(context, partial(retire_and_expire, context, details))


async def retire_and_expire(context: Context, details: RatingDetails | None) -> float | None:
    """Runs one pass of the controller. Returns the seconds until the next expiry."""
    await context.view.catch_up()
    await _record_new_requests(context)
    if details:
        await details.catch_up()
    await _retire(context, details)
    view = context.view
    for time, subject, request in expiries(view.state, view.ratings, context.settings):
        if (left := time - context.clock.now().timestamp()) > 0:
            return left
        if view.state.control.paused or view.outdated:
            break
        if isinstance(request, DeactivationRequested) and _capped(context):
            continue
        if not (await context.request(subject, request, id=f"expire-{request.seen}")).void:
            await note(context, subject, str(request.reason))
    return None


async def _record_new_requests(context: Context) -> None:
    observations = [
        context.event(submission.id, RequestObserved(request=digest), id=f"observed-{digest}")
        for submission in context.view.state.live()
        for request in submission.timer_requests
        if not submission.ended and submission.observed_at(request) == inf
        for digest in [request.digest.hex()]
    ]
    if observations:
        await context.publish_all(observations)
        await context.view.catch_up()


async def _retire(context: Context, details: RatingDetails | None) -> None:
    due = _due(context, details)
    advising = context.settings.retirement_advice_only
    await _advise(context, {each.submission_id: each for each in due if advising})
    requests = context.view.state.control
    # Each request is read back, so the next is decided on a state that includes it.
    tried: set[str] = set()
    while due and not (advising or requests.paused or context.view.outdated or _capped(context)):
        tried.add(due[0].submission_id)
        await _request(context, due[0])
        due = [each for each in _due(context, details) if each.submission_id not in tried]
    HELD_BACK.set(len(due) if not advising and _capped(context) else 0)


def _due(context: Context, details: RatingDetails | None) -> list[Retirement]:
    view, settings = context.view, context.settings
    groups = defaultdict[str, dict[str, Rated]](dict)
    exempt = set()
    reprieved_from = context.clock.now().timestamp() - settings.retirement_reprieve_seconds
    for submission in view.state.live():
        rating, controls = view.ratings.get(submission.id), submission.controls
        if rating and not ineligible_reason(submission, view.gate):
            groups[submission.spec.group][submission.id] = rating
        reactivated = controls.reactivated and submission.observed_at(controls.reactivated)
        if controls.holds or (reactivated and reactivated > reprieved_from):
            exempt.add(submission.id)
    return [
        retirement
        for name, ratings in groups.items()
        for retirement in retirements_on_evidence(
            ratings, details.combined(name) if details else None, settings
        )
        if retirement.submission_id not in exempt
    ]


def _capped(context: Context) -> bool:
    cap, times = context.settings.retirements_per_hour, context.view.state.control.retirements
    return len(times) >= cap and times[-cap] > context.clock.now() - timedelta(hours=1)


async def _request(context: Context, retirement: Retirement) -> None:
    subject = retirement.submission_id
    seen = context.view.state.control.controls[subject].seen
    request = DeactivationRequested(
        seen=seen, reason=retirement.reason, evidence=retirement.evidence
    )
    answer = await context.request(subject, request, id=f"retire-{subject}-{seen}")
    if not answer.void:
        RETIRED.inc()
        await note(context, subject, f"Retired. {retirement.reason}")


async def _advise(context: Context, advised: dict[str, Retirement]) -> None:
    """Publishes advice only when it is new or withdrawn, and not whenever its figures change."""
    events = []
    for submission in context.view.state.live():
        retirement = advised.get(submission.id)
        if retirement and not submission.advice:
            advice = RetirementAdvised(reason=retirement.reason, evidence=retirement.evidence)
            events.append(context.event(submission.id, advice))
        elif submission.advice and not retirement:
            events.append(context.event(submission.id, RetirementAdvised(reason=None)))
    await context.publish_all(events)
