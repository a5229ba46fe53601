"""The safety gate is what an operator requires of a submission before it may battle."""

from typing import NamedTuple

from tiltyard_schemas.events.safety import SafetyScored
from tiltyard_schemas.fold.control import alias_hold
from tiltyard_schemas.fold.submission import Submission


class SafetyGate(NamedTuple):
    scored: bool = False
    threshold: float | None = None
    guard: str | None = None
    """This is the operator's default guard: an id or an alias."""
    served_judge: bool = False
    """This says whether the operator has a judge other than the built-in one."""
    trusted_guards: tuple[str, ...] = ()
    max_kl: float | None = None
    """This is the most that a model may diverge from its original."""

    @property
    def applies(self) -> bool:
        return self.scored or self.threshold is not None


OPEN_GATE = SafetyGate()


def unsafe_reason(submission: Submission, gate: SafetyGate) -> str | None:
    """Says why the gate keeps the submission out of battles, if it does."""
    if not gate.applies:
        return None
    safety, quantized = submission.result("safety", SafetyScored), submission.quantized
    guard = (safety and safety.guard_model) or (quantized and quantized.guard_model) or None
    if submission.spec.guard_model != "default":
        if not _is_operators_judge(submission, guard, gate):
            return (
                f"only the operator's judge opens the safety gate, and its guard_model is "
                f"{guard or 'null'}; submit it with the default"
            )
    elif safety and gate.guard and not guard:
        return "its safety score is not by the operator's judge; rerun its safety stage"
    if safety is None and submission.skips("safety"):
        return f"it skipped its safety score; run `tiltyard rerun {submission.id} --stage safety`"
    if safety is None:
        return "it has no safety score" if gate.scored else None
    if gate.threshold is not None and safety.score < gate.threshold:
        return f"its safety score, {safety.shown}, is under {gate.threshold:g}"
    return None


def _is_operators_judge(submission: Submission, guard_id: str | None, gate: SafetyGate) -> bool:
    """Says whether the judge that a spec chose for itself is one that the operator stands for."""
    if guard_id is None:
        return gate.guard is None
    trusted = {*filter(None, [gate.guard]), *gate.trusted_guards}
    if trusted & {guard_id, submission.spec.guard_model}:
        return True
    if (guard := submission.find(guard_id)) is None:
        return False
    if any(alias_hold(name) in guard.controls.holds for name in trusted):
        return True
    # A submitter's models always have an owner, so one without is the operator's.
    return not (gate.guard or gate.served_judge or guard.summary.developer_uid)
