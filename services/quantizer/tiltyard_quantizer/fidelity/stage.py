"""The reference stage stores the original's predictions beside the artifact."""

import threading
from contextlib import suppress
from functools import partial

from xxhash import xxh3_64_hexdigest

from tiltyard_chassis.errors import StoppedError
from tiltyard_chassis.fidelity import UnmeasurableError
from tiltyard_chassis.fidelity.predictions import stored_predictions
from tiltyard_chassis.fidelity.scheduling import give_way, until_quiet, would_disturb
from tiltyard_chassis.prompting.model_files import read_model_files
from tiltyard_chassis.runtime.job import Job
from tiltyard_chassis.store import Store
from tiltyard_chassis.store.integrity import verifying_reader
from tiltyard_quantizer.backends.devices import choose_device
from tiltyard_quantizer.fidelity.original import check_can_run, open_original, run_original
from tiltyard_quantizer.fidelity.text import fidelity_text, token_sequences
from tiltyard_schemas.events.fidelity import ReferenceComputed
from tiltyard_schemas.events.quantize import Artifact
from tiltyard_schemas.fold.fidelity import why_unmeasurable
from tiltyard_schemas.fold.submission import Submission

# Increase this when a change alters the predictions, so that old references are not reused.
REFERENCE_VERSION = 1


async def compute_reference(job: Job) -> ReferenceComputed:
    artifact = job.submission.artifact
    if artifact is None:
        return ReferenceComputed(reason=why_unmeasurable(job.submission))
    try:
        check_can_run()
        give_way(job, lambda other: bool(_originals(other) & _originals(job.submission)))
        text, sequences = await job.in_thread(partial(_tokenized, job, artifact))
        files = [await _obtain(job, artifact, part, sequences) for part in artifact.parts]
    except UnmeasurableError as error:
        job.log(f"Its fidelity cannot be measured. {error}", "warning")
        return ReferenceComputed(reason=str(error))
    base_file = files[0] if artifact.base else None
    return ReferenceComputed(file=files[-1], base_file=base_file, text=text)


def _originals(submission: Submission) -> set[str]:
    return set(map(_original, submission.artifact.parts if submission.artifact else ()))


def _original(artifact: Artifact) -> str:
    """An artifact of release 0.1.0 does not say what it was made from."""
    return artifact.original or artifact.folder


def _tokenized(job: Job, artifact: Artifact) -> tuple[str, list[list[int]]]:
    settings, warn = job.context.settings, partial(_warn, job)
    text = fidelity_text(
        settings.fidelity_file, settings.fidelity_tokens, settings.calibration_file, warn
    )
    files = read_model_files(verifying_reader(job.context.store, job.submission.id, artifact))
    return text.name, token_sequences(text, files)


async def _obtain(job: Job, whole: Artifact, part: Artifact, sequences: list[list[int]]) -> str:
    """Returns the name of an intact reference in the part's folder."""
    context, original = job.context, _original(part)
    digest = xxh3_64_hexdigest(repr((REFERENCE_VERSION, original, sequences)).encode())
    file = f"tiltyard-reference-{digest}.npz"
    live = (each.artifact for each in context.view.state.live())
    alike = {p.folder for each in live if each for p in each.parts if _original(p) == original}
    folders = [part.folder, *sorted(alike - {part.folder})]
    if await job.in_thread(partial(_reuse, context.store, file, folders)):
        job.log(f"It shares a stored reference for {part.name}.")
        return file

    await until_quiet(job)
    quiet = threading.Event()

    def watch(_: object = None) -> None:
        (quiet.clear if would_disturb(context) else quiet.set)()

    watch()
    with context.view.watching(watch):
        await job.in_thread(partial(_write, job, whole, part, sequences, file, quiet))
    return file


def _reuse(store: Store, file: str, folders: list[str]) -> bool:
    """Finds the file in the first folder, or copies it there from another."""
    for folder in folders:
        if stored_predictions(store, f"{folder}/{file}"):
            # The other artifact may be deleted meanwhile.
            with suppress(FileNotFoundError):
                if folder != folders[0]:
                    store.copy(f"{folder}/{file}", f"{folders[0]}/{file}")
                return True
    return False


def _write(
    job: Job,
    whole: Artifact,
    part: Artifact,
    sequences: list[list[int]],
    file: str,
    quiet: threading.Event,
) -> None:
    settings, warn = job.context.settings, partial(_warn, job)

    def progress(done: int, total: int) -> None:
        job.progress("Running the original", done, total)
        while not (quiet.wait(0.2) or job.stop.is_set()):
            pass
        if job.stop.is_set():
            raise StoppedError

    checkpoint = open_original(settings, job.submission.spec, whole, part, job.stop)
    device = choose_device(settings.quantize_device)
    predictions = run_original(checkpoint, sequences, device, progress, warn)
    job.context.store.write(f"{part.folder}/{file}", predictions.to_bytes())
    job.log(f"Ran {checkpoint.source.name} over {len(predictions.tokens):,} tokens, on {device}.")


def _warn(job: Job, warning: str) -> None:
    job.log(warning, "warning")
