"""A canary's guard decides whether its figures call for a rollback."""

from tiltyard_schemas import CanaryRollbackRequested
from tiltyard_schemas.events.feedback import MetricsMeasured
from tiltyard_schemas.fold.splits import Canary


def rollback_for(canary: Canary, measured: MetricsMeasured) -> CanaryRollbackRequested | None:
    """Returns the request, if the whole interval is on the worse side of zero."""
    guard = canary.guard
    if canary.over or guard is None or guard.metric not in measured.metrics:
        return None
    incumbent, candidate = measured.metrics[guard.metric].arms(guard.zero_if_missing)
    if candidate.direction in (None, guard.better):
        return None
    reason = (
        f"Its {guard.metric} was {candidate.mean:.4g} against {incumbent.mean:.4g}: a difference "
        f"of {candidate.ci_low:+.3g} to {candidate.ci_high:+.3g}, from {candidate.users:,} and "
        f"{incumbent.users:,} users."
    )
    evidence = {"guard": guard, "incumbent": incumbent, "candidate": candidate}
    return CanaryRollbackRequested(
        canary=canary.number,
        seen=canary.seen,
        reason=reason,
        evidence={name: each.model_dump() for name, each in evidence.items()},
    )
