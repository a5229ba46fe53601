"""A submission has a fidelity or a reason for having none, and either may bar it from battles."""

from tiltyard_schemas.events.fidelity import Fidelity, FidelityMeasured, ReferenceComputed
from tiltyard_schemas.events.stages import Failure
from tiltyard_schemas.fold.submission import Submission

_STAGES = ("reference", "fidelity")


def fidelity_of(submission: Submission) -> Fidelity | None:
    """Returns the latest figures. A rerun that gives none does not hide those before it."""
    for run in range(submission.run("fidelity"), 0, -1):
        event = submission.facts("fidelity", run=run).outcome
        if event and isinstance(event.data, FidelityMeasured) and event.data.fidelity:
            return event.data.fidelity
    return None


def why_unmeasurable(submission: Submission) -> str | None:
    """Says why a submission of this kind never has a fidelity."""
    spec = submission.spec
    if spec.endpoint:
        return "An endpoint has no original to compare with."
    if spec.submission_type == "blend":
        return "A blend has no weights of its own. Each member has its own fidelity."
    return None if spec.chats else "Only chat models are measured."


def why_no_fidelity(submission: Submission) -> str | None:
    if fidelity_of(submission):
        return None
    if reason := why_unmeasurable(submission):
        return reason
    for outcome in map(submission.outcome, _STAGES):
        if isinstance(outcome, Failure):
            return outcome.cause
        if isinstance(outcome, ReferenceComputed | FidelityMeasured) and outcome.reason:
            return outcome.reason
    if submission.ended or submission.failure:
        return "It ended before it was measured."
    if _is_skipped(submission):
        return f"Its spec skips it. To measure it, {_rerun(submission)}."
    if submission.serving and submission.skips("reference"):
        return (
            "It was deployed by an earlier release, or while measure_fidelity was off. "
            f"To measure it, {_rerun(submission)}."
        )
    return "It is not measured yet."


def is_being_measured(submission: Submission) -> bool:
    return any(map(submission.due, _STAGES))


def damage_reason(submission: Submission, max_kl: float | None) -> str | None:
    """Says why the operator's threshold keeps the submission out of battles, if it does."""
    if max_kl is None:
        return None
    for member in filter(None, map(submission.find, submission.members)):
        if damage_reason(member, max_kl):
            return f"its member {member.id} does not pass fidelity_max_kl"
    if fidelity := fidelity_of(submission):
        if fidelity.kl > max_kl:
            return f"its KL divergence from the original, {fidelity.kl:.3g}, is over {max_kl:g}"
        return "its engine does not serve its adapter" if fidelity.flag == "wrong_adapter" else None
    if why_unmeasurable(submission):
        return None
    if is_being_measured(submission):
        return "its fidelity is being measured"
    failed = any(isinstance(submission.outcome(stage), Failure) for stage in _STAGES)
    if failed or _is_skipped(submission):
        return f"its fidelity stage {'failed' if failed else 'was skipped'}; {_rerun(submission)}"
    return None


def _is_skipped(submission: Submission) -> bool:
    return "fidelity" in submission.spec.skipped and submission.skips("reference")


def _rerun(submission: Submission) -> str:
    return f"run `tiltyard rerun {submission.id} --stage fidelity`"
