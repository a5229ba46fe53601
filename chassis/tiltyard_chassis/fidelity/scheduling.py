"""Fidelity is measured once for the same weights, and never beside a measurement of speed."""

from collections.abc import Callable

from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.job import Job, Postponed
from tiltyard_chassis.state.named_models import pending_dependency
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.pipeline import STAGES


def would_disturb(context: Context) -> bool:
    """Says whether a stress check or a profile is using this machine's cores and GPUs.

    In a cluster the profile has a deployment of its own, and the quantizer has its own pod.
    """
    if context.settings.cluster != "local":
        return False
    state = context.view.state
    return any(
        each.due("profile")
        or (each.due("deploy-profiler") and each.facts("deploy-profiler").open)
        or (each.due("check") and not pending_dependency(state, each))
        for each in state.live()
    )


async def until_quiet(job: Job) -> None:
    with job.context.view.changes() as changes:
        while would_disturb(job.context):
            job.progress("Waiting until no speed is being measured", 0, None)
            await changes.next()


def give_way(job: Job, shares_work: Callable[[Submission], bool]) -> None:
    """Postpones the job behind one that does the same work, and has been due for longer."""

    def turn(submission: Submission) -> tuple[float, str]:
        before = submission.facts(str(STAGES[job.stage].follows)).outcome
        return before.time.timestamp() if before else 0, submission.id

    for other in job.context.view.state.live():
        if other.due(job.stage) and turn(other) < turn(job.submission) and shares_work(other):
            break
    else:
        return
    run = other.run(job.stage)
    raise Postponed(
        f"Waiting for {other.id}, which has the same weights.",
        lambda: not other.due(job.stage) or other.run(job.stage) != run,
    )
