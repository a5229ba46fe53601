"""This module says which submissions may meet in a battle, and draws two of them."""

from collections import defaultdict
from collections.abc import Sequence

from tiltyard_chassis.inference.errors import UnknownSubmissionError
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.state.rating_details import RatingDetails
from tiltyard_gateway.arena.experiments import running_experiment
from tiltyard_gateway.arena.pairing import next_pair, pick_group
from tiltyard_gateway.http.errors import RefusedError
from tiltyard_gateway.traffic.arms import arm_of
from tiltyard_schemas.fold.records import barred_reason, ineligible_reason
from tiltyard_schemas.fold.submission import Submission


def draw_pair(
    context: Context,
    details: RatingDetails,
    group: str | None = None,
    experiment: str | None = None,
    user: str | None = None,
    models: Sequence[str] = (),
) -> tuple[str, str]:
    """Returns two ids in random order. `models` names one or both of them."""
    view, random = context.view, context.random
    running = running_experiment(context, experiment) if experiment else None
    arms = running.arms if running else ()
    named = [_named(context, name, group, arms) for name in models]
    if len(named) > 1:
        a, b = _checked_pair(named)
        return (a, b) if random.random() < 0.5 else (b, a)

    including = named[0].id if named else None
    if running and user:
        including = arms[arm_of(running, user)]
    if experiment:
        # An experiment's arms battle even if they were deactivated before it began.
        able = [e for e in filter(None, map(view.state.get, arms)) if not _unable(context, e)]
    else:
        able = [
            e for e in view.state.live() if e.id == including or not ineligible_reason(e, view.gate)
        ]
    groups = defaultdict[str, list[str]](list)
    for each in able:
        groups[each.spec.group].append(each.id)
    eligible = {
        name: ids
        for name, ids in groups.items()
        if len(ids) > 1 and group in (None, name) and including in (None, *ids)
    }
    if not eligible:
        among = experiment or group or (named[0].group if named else "one ranking group")
        raise RefusedError(
            409,
            f"No two models of {among} can battle now.",
            "Submit more, or see each one's ineligible_reason on the leaderboard.",
        )
    chosen = pick_group(eligible, random)
    ratings = {each: view.ratings.get(each) for each in eligible[chosen]}
    # An experiment stands on its own votes, so no judge chooses them.
    combined = {} if experiment else details.combined(chosen).ratings
    return next_pair(ratings, combined, random, including)


def _unable(context: Context, submission: Submission) -> str | None:
    """Says why it cannot battle even if it is asked for by name. A deactivated one can."""
    gate = context.view.gate
    if not submission.serving or submission.outage:
        return ineligible_reason(submission, gate)
    return barred_reason(submission, gate)


def _named(context: Context, name: str, group: str | None, arms: Sequence[str]) -> Submission:
    state = context.view.state
    submission = state.get(state.resolve(name))
    if submission is None:
        raise UnknownSubmissionError(name)
    if not submission.chats:
        raise RefusedError(422, f"{submission.id} does not chat.", "Name a chat model or a blend.")
    if group not in (None, submission.group):
        cause = f"{submission.id} ranks in {submission.group}, and not in {group}."
        raise RefusedError(422, cause, "Leave out ranking_group.")
    if arms and submission.id not in arms:
        cause = f"{submission.id} is not an arm of the experiment."
        raise RefusedError(422, cause, "Name its arms, or leave out experiment.")
    if reason := _unable(context, submission):
        cause = f"{submission.id} cannot battle, because {reason}."
        raise RefusedError(409, cause, f"See `tiltyard status {submission.id}`.")
    return submission


def _checked_pair(named: Sequence[Submission]) -> tuple[str, str]:
    a, b = named
    if a is b:
        raise RefusedError(422, f"Both models are {a.id}.", "Name two different submissions.")
    if a.group != b.group:
        cause = f"{a.id} ranks in {a.group}, and {b.id} in {b.group}."
        raise RefusedError(422, cause, "Name submissions of one ranking group.")
    return a.id, b.id
