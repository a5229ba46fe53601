"""A search starts from the profile of a model of the same shape, on the same hardware."""

from collections.abc import Hashable
from itertools import islice

from tiltyard_chassis.prompting.window import limits_of
from tiltyard_schemas.events.stress import Profiled
from tiltyard_schemas.fold.state import State
from tiltyard_schemas.fold.submission import Submission

MOST_RECALLED = 100
"""Only this many submissions are searched, since one that is torn down must be folded again."""


def like_profile(
    state: State, submission: Submission, hardware: str
) -> tuple[str, Profiled] | None:
    """Returns the latest such submission's id and its profile."""
    if (shape := _shape(submission)) is None:
        return None
    wanted = (submission.summary.num_parameters, hardware)
    alike = [e for e in state if (e.summary.num_parameters, e.summary.hardware) == wanted]
    alike.sort(key=lambda each: each.submitted, reverse=True)
    for each in islice(alike, MOST_RECALLED):
        if (profile := each.result("profile", Profiled)) and _shape(each) == shape:
            return profile.reused_from or each.id, profile
    return None


def _shape(submission: Submission) -> Hashable | None:
    """Returns what sets the work of a request. The weights' values do not."""
    artifact, quantized, spec = submission.artifact, submission.quantized, submission.spec
    if not (artifact and quantized):
        return None
    return (
        (artifact.architecture, artifact.profile, artifact.base is None),
        (spec.submission_type, limits_of(spec, artifact), spec.generation_params.candidates),
        quantized.reward_model,
    )
