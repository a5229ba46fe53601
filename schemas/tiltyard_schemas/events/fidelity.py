"""These events say how far a deployed model's predictions are from its original's."""

from typing import Literal

from tiltyard_schemas.envelope import Lenient
from tiltyard_schemas.events.stages import Failure, Outcome
from tiltyard_schemas.topics import Topic

FidelityFlag = Literal["damaged", "wrong_adapter"]

_WARNINGS = {
    "damaged": "That is far more than its profile usually costs.",
    "wrong_adapter": "It is closer to its base than to its adapter.",
}


class Fidelity(Lenient):
    """Fidelity compares next-token predictions on the same text. Intervals are 95%, and count each
    conversation as one sample."""

    kl: float
    """The mean KL divergence from the original, in nats a token."""
    kl_ci_low: float
    kl_ci_high: float
    top1_agreement: float
    """The share of positions at which both have the same likeliest token."""
    top1_ci_low: float
    top1_ci_high: float
    tokens: int
    conversations: int
    text: str
    """Which text was used. Figures compare only on the same text."""
    base_kl: float | None = None
    """For an adapter that the engine loads: the divergence from its base alone."""
    flag: FidelityFlag | None = None
    engine: str | None = None
    hardware: str | None = None
    reused_from: str | None = None
    """The submission on which this was measured, if that was another."""

    @property
    def warning(self) -> str | None:
        """This says what its flag means, if it has one."""
        return _WARNINGS[self.flag] if self.flag else None

    def __str__(self) -> str:
        kl = f"KL {self.kl:.3g} (95%: {self.kl_ci_low:.2g} to {self.kl_ci_high:.2g})"
        same = f"{self.top1_agreement:.1%} ({self.top1_ci_low:.1%} to {self.top1_ci_high:.1%})"
        said = [f"{kl} from the original; same top token {same}; {self.tokens:,} tokens."]
        said += [self.warning] if self.warning else []
        said += [f"Reused from {self.reused_from}."] if self.reused_from else []
        return " ".join(said)


class ReferenceComputed(Outcome, topic=Topic.DEPLOYED):
    """The original's predictions are in the store, unless `reason` says why they cannot be made."""

    file: str | None = None
    """Their name in the artifact's folder, with which they are deleted."""
    base_file: str | None = None
    """For an adapter: those of its base alone, in the base's folder."""
    text: str | None = None
    reason: str | None = None


class ReferenceFailed(Failure, topic=Topic.DEPLOYED):
    """The original could not be run. The status stays as it is."""


class FidelityMeasured(Outcome, topic=Topic.RESULTS):
    """The engine was compared with the reference, unless `reason` says why it cannot be."""

    fidelity: Fidelity | None = None
    reason: str | None = None
    setup: str | None = None
    """Submissions with the same setup have the same engine and reference, so the same figures."""


class FidelityFailed(Failure, topic=Topic.RESULTS):
    """The engine could not be compared with the reference. The status stays as it is."""
