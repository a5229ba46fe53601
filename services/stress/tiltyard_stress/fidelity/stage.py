"""The fidelity stage runs the reference's text through a submission's serving deployment."""

from functools import partial

from tiltyard_chassis.errors import PermanentError
from tiltyard_chassis.fidelity import UnmeasurableError
from tiltyard_chassis.fidelity.predictions import Predictions, stored_predictions
from tiltyard_chassis.fidelity.scheduling import give_way, until_quiet
from tiltyard_chassis.fidelity.summary import compare
from tiltyard_chassis.inference.engine_client import deadline
from tiltyard_chassis.inference.errors import EngineError
from tiltyard_chassis.runtime.job import Job
from tiltyard_schemas.events.fidelity import Fidelity, FidelityMeasured, ReferenceComputed
from tiltyard_schemas.fold.submission import Submission
from tiltyard_stress.fidelity import answers


async def measure_fidelity(job: Job) -> FidelityMeasured:
    reference = job.submission.outcome("reference")
    assert isinstance(reference, ReferenceComputed), "the stage is due only after its reference"
    if not (setup := _setup(job.submission)):
        return FidelityMeasured(reason=reference.reason)
    try:
        fidelity = _reused(job, setup) or await _measured(job, reference)
    except UnmeasurableError as error:
        job.log(f"Its fidelity cannot be measured. {error}", "warning")
        return FidelityMeasured(reason=str(error))
    job.log(str(fidelity), "warning" if fidelity.flag else "info")
    return FidelityMeasured(fidelity=fidelity, setup=setup)


def _setup(submission: Submission) -> str | None:
    reference, held = submission.outcome("reference"), submission.serving_allocation
    if not (isinstance(reference, ReferenceComputed) and reference.file and submission.artifact):
        return None
    deployed = submission.deployed()
    engine = f"{deployed and deployed.deployment}/{held.generation if held else 0}"
    return f"{engine}/{submission.artifact.name}/{reference.file}"


def _reused(job: Job, setup: str) -> Fidelity | None:
    """Returns the latest figures of the same engine and reference. A rerun asks for new ones."""
    if job.run > 1:
        return None
    events = (each.facts("fidelity").outcome for each in job.context.view.state.live())
    for event in sorted(filter(None, events), key=lambda each: each.time, reverse=True):
        found = event.data
        if isinstance(found, FidelityMeasured) and found.setup == setup and found.fidelity:
            origin = found.fidelity.reused_from or event.subject
            return found.fidelity.model_copy(update={"reused_from": origin})
    give_way(job, lambda other: _setup(other) == setup)
    return None


async def _measured(job: Job, reference: ReferenceComputed) -> Fidelity:
    artifact, deployed = job.submission.artifact, job.submission.deployed()
    assert artifact
    assert deployed
    original = await _read(job, f"{artifact.folder}/{reference.file}")
    base = None
    if artifact.base and reference.base_file:
        base = await _read(job, f"{artifact.base.folder}/{reference.base_file}")
    served = await _ask_engine(job, original.sequences)
    fidelity = await job.in_thread(
        partial(
            compare, original, served, profile=artifact.profile, text=str(reference.text), base=base
        )
    )
    return fidelity.model_copy(update={"engine": deployed.engine, "hardware": deployed.hardware})


async def _read(job: Job, key: str) -> Predictions:
    """Returns a reference, cut to what fits the engine's window with one token of output."""
    found = await job.in_thread(partial(stored_predictions, job.context.store, key))
    if found is None:
        raise PermanentError(
            "Its reference in the store is missing or damaged.",
            f"Run `tiltyard rerun {job.submission.id} --stage fidelity`, which makes it again.",
        )
    held = job.submission.serving_allocation
    return found.cut(held.context_length - 1) if held else found


async def _ask_engine(job: Job, sequences: list[list[int]]) -> Predictions:
    """Sends one request at a time, since users' requests share the engine."""
    context, every = job.context, list[answers.Position]()
    model = await context.chat.model(job.submission)
    for done, sequence in enumerate(sequences):
        await until_quiet(job)
        job.progress("Asking the engine", done, len(sequences))
        try:
            async with deadline(context.settings.profile_timeout_seconds, model.id):
                (choice,), _ = await model.complete(answers.request(sequence))
        except EngineError as error:
            if "logprobs" in error.cause and "answered 4" in error.cause:
                raise answers.no_prompt_logprobs(error.cause.removesuffix(".")) from error
            raise
        every += answers.positions(choice, sequence, model.id)
    return answers.predictions(sequences, every)
