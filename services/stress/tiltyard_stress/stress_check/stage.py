"""The check stage runs the stress check on a submission's serving deployment."""

from contextlib import suppress

from tiltyard_chassis.errors import TiltyardError, TransientError
from tiltyard_chassis.evaluations.plans import default_baseline
from tiltyard_chassis.inference.errors import EngineTimeoutError
from tiltyard_chassis.prompting.window import shortened_limits
from tiltyard_chassis.runtime.job import Job
from tiltyard_chassis.state.named_models import pending_dependency
from tiltyard_schemas.advice import assistant_advice
from tiltyard_schemas.events.stress import (
    StressChecked,
    StressCheckFailed,
    StressRound,
)
from tiltyard_stress.hangs import raise_if_hung
from tiltyard_stress.stress_check.requests import send_check_request
from tiltyard_stress.stress_check.rounds import run_check


class _Requests:
    """Sends the check's requests, and probes the engine at the first timeout. By the end of the
    check, a replica that had hung may have been replaced, and the model would get the blame."""

    def __init__(self, job: Job) -> None:
        self._job, self._looked = job, False
        self.hang: TransientError | None = None

    async def send(self, timeout: float) -> None:
        try:
            await send_check_request(self._job.context, self._job.submission, timeout)
        except EngineTimeoutError:
            if not self._looked:
                self._looked = True
                try:
                    await raise_if_hung(self._job, "serving")
                except TransientError as hang:
                    self.hang = hang
            raise


async def check(job: Job) -> StressChecked | StressCheckFailed:
    context = job.context
    await _wait_for_named_models(job)
    await _load_model_files(job)
    requests = _Requests(job)
    rounds, error = await run_check(requests.send, context.clock, context.settings, job.progress)
    if error and requests.hang:
        raise requests.hang
    if error and _is_outage(error):
        raise error
    if isinstance(error, EngineTimeoutError):
        await raise_if_hung(job, "serving")
    for each in rounds:
        job.log(_describe_round(each), "warning" if each.failure else "info")
    await _advise(job)
    if error:
        cause = f"None of {len(rounds)} rounds of the stress check passed. {error.cause}"
        return StressCheckFailed(rounds=rounds, cause=cause, remedy=error.remedy)
    return StressChecked(
        rounds=rounds,
        default_evaluation=_gets_default_evaluation(job),
        fidelity=_gets_fidelity(job),
    )


def _gets_fidelity(job: Job) -> bool:
    """A quantizer of release 0.1.0 names no original, and would compute no reference."""
    artifact = job.submission.artifact
    return job.context.settings.measure_fidelity and bool(artifact and artifact.original)


def _gets_default_evaluation(job: Job) -> bool:
    """It is decided once, here, so that a new setting or a replay evaluates no older submission."""
    context, submission = job.context, job.submission
    if not (context.settings.default_evaluation_file and submission.chats):
        return False
    try:
        default_baseline(context.view.state, context.settings, submission.id)
    except TiltyardError as error:
        job.log(f"It gets no default evaluation. {error}", "warning")
        return False
    return True


async def _load_model_files(job: Job) -> None:
    """The time that the store takes to give a tokenizer must not count against the model."""
    chat, submission = job.context.chat, job.submission
    for writer in filter(
        None, map(job.context.view.state.get, submission.members or [submission.id])
    ):
        await chat.reward_model_of(writer if writer.spec.endpoint else await chat.model(writer))


async def _advise(job: Job) -> None:
    """Logs where the spec does not suit the model, now that its files are known."""
    spec, artifact = job.submission.spec, job.submission.artifact
    if artifact and (shortened := shortened_limits(spec, artifact.weights)):
        job.log(shortened, "warning")
    if assistant_advice(spec, has_template=True):
        with suppress(TiltyardError):
            files = (await job.context.chat.model(job.submission)).files
            if advice := assistant_advice(spec, has_template=bool(files.template_source)):
                job.log(advice, "warning")


def _is_outage(error: TiltyardError) -> bool:
    """An engine that is restarting, or a store that is down, says nothing of the model."""
    return isinstance(error, TransientError) and not isinstance(error, EngineTimeoutError)


async def _wait_for_named_models(job: Job) -> None:
    view = job.context.view
    with view.changes() as changes:
        while name := pending_dependency(view.state, job.submission):
            job.progress(f"Waiting for {name} to serve", 0, None)
            await changes.next()


def _describe_round(each: StressRound) -> str:
    ranks = ", ".join(f"p{rank} {seconds:.3g}" for rank, seconds in each.percentiles.items())
    counts = f"{each.requests} requests, {each.failed} failed"
    return f"{counts}. Seconds: mean {each.mean:.3g}, {ranks}. {each.failure or ''}".strip()
