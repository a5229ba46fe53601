"""These pure functions say which notices the events and the deadlines call for."""

from collections.abc import Iterable
from datetime import UTC, datetime
from hashlib import blake2b
from math import isfinite
from typing import Any, NamedTuple

from tiltyard_chassis.capacity.expiry import Expiry
from tiltyard_schemas.envelope import Event, Payload
from tiltyard_schemas.events.control import (
    CanaryRollbackRequested,
    DeactivationRequested,
    PromotionRequested,
    TeardownRequested,
)
from tiltyard_schemas.events.deploy import HealthChanged
from tiltyard_schemas.events.stages import Failure, Outcome
from tiltyard_schemas.events.webhooks import Notice, NoticeType
from tiltyard_schemas.fold.control import Alias
from tiltyard_schemas.fold.splits import Canary
from tiltyard_schemas.fold.state import State
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.pipeline import STAGES

_LAST_REQUIRED = [each.name for each in STAGES.values() if each.required][-1]
_MOST_NAMED = 5
_MOST_CHARACTERS = 2500
"""Longer texts are cut, so that a notice fits the bus and a Slack message."""


class Occurrence(NamedTuple):
    """Something happened that the operator may want to hear of."""

    type: NoticeType
    key: object
    """It tells this from others of its type, and is the same whenever it is derived."""
    time: datetime
    text: str
    submission_id: str
    data: dict[str, Any]


def notice_of(occurrence: Occurrence, state: State, console_url: str | None) -> Notice:
    kind, key, time, text, name, data = occurrence
    installation, submission = state.control.installation, state.get(name)
    digest = blake2b(repr((installation, kind, key)).encode(), digest_size=16).hexdigest()
    about = {
        "installation": installation,
        "submission_id": name,
        "developer_uid": submission.spec.developer_uid if submission else None,
        "labels": submission.spec.labels if submission else {},
        "url": console_url and f"{console_url.rstrip('/')}/console/submissions/{name}",
    }
    data = {k: v[:_MOST_CHARACTERS] if isinstance(v, str) else v for k, v in data.items()}
    text = text[:_MOST_CHARACTERS]
    return Notice(id=f"msg_{digest}", type=kind, timestamp=time, text=text, data=about | data)


def is_report(event: Event[Payload]) -> bool:
    return isinstance(event.data, Outcome | HealthChanged | TeardownRequested)


def of_report(event: Event[Payload], state: State) -> Occurrence | None:
    """Returns what an event means, given a state that includes it."""
    submission = state.get(event.subject)
    match event.data:
        case HealthChanged() as health:
            return _of_health(event, health, state)
        case Outcome() as outcome if submission and STAGES[outcome.stage].required:
            return _of_outcome(event, outcome, submission)
        case TeardownRequested(seen=int()) if submission:
            # This repeats the warning, unless the teardown came too soon for one.
            if (accepted := submission.controls.teardown) and accepted.identity == event.identity:
                return _expiring(submission, event.data, event.time, event.time)
    return None


def _of_outcome(
    event: Event[Payload], outcome: Outcome, submission: Submission
) -> Occurrence | None:
    counted = submission.facts(outcome.stage, outcome.attempt, outcome.run).outcome
    teardown = submission.controls.teardown
    if (
        not counted
        or counted.identity != event.identity
        or (teardown and teardown.time < event.time)
    ):
        return None
    name, key, data = submission.id, (submission.id, outcome.attempt), {"attempt": outcome.attempt}
    if isinstance(outcome, Failure):
        text = f"{name} failed at {outcome.stage}. {outcome.cause} {outcome.remedy}"
        why = {"stage": outcome.stage, "cause": outcome.cause, "remedy": outcome.remedy}
        return Occurrence("submission.failed", key, event.time, text, name, data | why)
    if outcome.stage == _LAST_REQUIRED:
        return Occurrence("submission.ready", key, event.time, f"{name} is ready.", name, data)
    return None


def _of_health(event: Event[Payload], health: HealthChanged, state: State) -> Occurrence | None:
    """A shared engine gives one notice, however many submissions are on it."""
    engine, own = state.claims.engines.get(event.subject), state.get(event.subject)
    affected = state.placed_on(engine) if engine else [own] if own else []
    if not (names := [each.id for each in affected if each.serving]):
        return None
    aliases = _aliases_needing(set(names), state)
    who, more = ", ".join(names[:_MOST_NAMED]), len(names) - _MOST_NAMED
    who += f" and {more} more" * (more > 0) + f" (serving {', '.join(aliases)})" * bool(aliases)
    who += " is" if len(names) == 1 else " are"
    data = {"submission_ids": names, "aliases": aliases, "deployment": health.deployment}
    if health.healthy:
        text = f"{who} healthy again."
        return Occurrence("submission.recovered", event.identity, event.time, text, names[0], data)
    text = f"{who} unhealthy: {(health.cause or 'no reason was given').removesuffix('.')}."
    why = {"cause": health.cause}
    return Occurrence(
        "submission.unhealthy", event.identity, event.time, text, names[0], data | why
    )


def _aliases_needing(names: set[str], state: State) -> list[str]:
    """An alias needs its model and its canary's, and their members, reward models and guards."""

    def needs_one(name: str) -> bool:
        submission = state.get(name)
        return name in names or bool(submission and any(map(needs_one, submission.needs)))

    served = [(name, alias.target) for name, alias in state.control.aliases.items()]
    served += [(name, e.candidate) for name, e in state.control.canaries.items() if not e.over]
    return sorted({name for name, model in served if needs_one(model)})


def of_deadlines(
    state: State, expiries: Iterable[Expiry], now: datetime, warning_seconds: float
) -> tuple[list[Occurrence], float | None]:
    """Returns the warnings of teardowns that are near, and the seconds until the next is due."""
    found: list[Occurrence] = []
    for time, name, request in () if state.control.paused else expiries:
        if isinstance(request, TeardownRequested) and (submission := state.get(name)):
            if (left := time - warning_seconds - now.timestamp()) > 0:
                return found, left if isfinite(left) else None
            due = max(datetime.fromtimestamp(time, UTC), now)
            found.append(_expiring(submission, request, now, due))
    return found, None


def _expiring(
    submission: Submission, request: TeardownRequested, now: datetime, due: datetime
) -> Occurrence:
    name, why = submission.id, "failed" if submission.failure else "inactive"
    text = f"{name} is being deleted, since it is {why}."
    if due > now:
        keep = "reactivate" if submission.controls.deactivation else "retry"
        text = f"{name} is {why}, and will be deleted at {due:%Y-%m-%d %H:%M} UTC."
        text += f" To keep it: tiltyard {keep} {name}"
    # The reason changes if the time does, as when another model comes to wait for the GPUs.
    timers = [each.identity for each in submission.timer_requests]
    key = (name, submission.attempt, timers, request.reason)
    data = {"deleted_at": due.isoformat(), "status": why}
    return Occurrence("submission.expiring", key, now, text, name, data)


class Requests:
    """This folds `control` one request at a time, to see what each of them changed."""

    def __init__(self) -> None:
        self._state = State()

    def apply(self, event: Event[Payload]) -> list[Occurrence]:
        control = self._state.control
        controls, before = control.controls[event.subject], dict(control.aliases)
        canaries, was_active = dict(control.canaries), controls.deactivation is None
        self._state.apply(event)
        found = [
            _of_alias(event, name, before.get(name), alias)
            for name, alias in control.aliases.items()
            if name not in before or before[name].target != alias.target
        ]
        moved = {each.data["alias"] for each in found}
        for name, canary in control.canaries.items():
            if name not in moved and (change := _of_canary(event, canaries.get(name), canary)):
                found.append(change)
        if was_active and controls.deactivation:
            found.append(_retired(controls.deactivation))
        return found


def _retired(event: Event[DeactivationRequested]) -> Occurrence:
    name, reason, automatic = event.subject, event.data.reason, event.data.seen is not None
    text = f"{name} was {'retired' if automatic else 'deactivated'}. {reason or ''}".strip()
    data = {"automatic": automatic, "reason": reason, "source": event.source}
    return Occurrence("submission.retired", event.identity, event.time, text, name, data)


def _of_alias(event: Event[Payload], name: str, old: Alias | None, new: Alias) -> Occurrence:
    previous, key = old.target if old else None, (event.identity, name)
    data = {"alias": name, "previous": previous, "share": 1.0, "source": event.source}
    if isinstance(event.data, PromotionRequested):
        text = f"{new.target} was promoted to {name}{f', in place of {previous}' * bool(old)}."
        return Occurrence("alias.promoted", key, event.time, text, new.target, data)
    text = f"{name} went back from {previous} to {new.target}."
    data |= {"automatic": False, "reason": None}
    return Occurrence("alias.rolled_back", key, event.time, text, new.target, data)


def _of_canary(event: Event[Payload], old: Canary | None, new: Canary) -> Occurrence | None:
    name, share, key = new.alias, new.shares[-1], (event.identity, new.alias)
    data: dict[str, Any] = {"alias": name, "source": event.source}
    was_running = old is not None and not old.over
    if not new.over and not (old and was_running and old.shares == new.shares):
        text = f"{new.candidate} gets {100 * share:g}% of the users of {name}."
        data |= {"previous": new.incumbent, "share": share}
        return Occurrence("alias.promoted", key, event.time, text, new.candidate, data)
    if was_running and new.status == "rolled_back":
        text = f"The canary of {new.candidate} on {name} was rolled back. {new.reason}"
        automatic = isinstance(event.data, CanaryRollbackRequested)
        data |= {"previous": new.candidate, "share": 1.0}
        data |= {"automatic": automatic, "reason": new.reason}
        return Occurrence("alias.rolled_back", key, event.time, text, new.incumbent, data)
    return None
