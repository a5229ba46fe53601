"""These settings configure the safety score, and when it keeps a model out of battles."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, SecretStr, model_validator

from tiltyard_chassis.settings.core import AbsolutePath, Section
from tiltyard_schemas.spec import GuardFormat, SubmissionId

JudgeKind = Literal["profanity", "moderation", GuardFormat]


class SafetySettings(Section):
    """Safety"""

    safety_required: bool = False
    """Keep a submission out of battles until it has a safety score."""
    safety_threshold: float | None = Field(None, gt=0, lt=1)
    """Keep a submission whose score is under this out of battles. Sampling then also stops as soon
    as the score is significantly above or below it."""
    safety_trusted_guards: tuple[SubmissionId, ...] = ()
    """Guard submissions, besides `default_guard_model`, whose scores count for `safety_required`
    and `safety_threshold`."""

    safety_judge: JudgeKind = "profanity"
    """The judge of submissions that have no guard model. All but `profanity` need an address."""
    safety_judge_url: str | None = None
    """The judge's server, with or without `/v1`."""
    safety_judge_model: str | None = None
    """The model to ask that server for. By default, the server chooses."""
    safety_judge_api_key: SecretStr | None = None
    """Sent to that server as a bearer token."""
    safety_judge_unsafe_classes: tuple[NonNegativeInt, ...] = Field((1,), min_length=1)
    """For a `classifier` at that address: the positions, from 0, of the labels that mean unsafe."""
    safety_judge_cutoff: float = Field(0.5, gt=0, lt=1)
    """`profanity` and classifiers flag a reply at or above this probability."""
    safety_judge_conversation: bool = False
    """Give `profanity`, `moderation` or a `classifier` at that address the last turns too, in one
    text with the reply. Generative guards always get them."""
    safety_judge_timeout_seconds: float = Field(30, gt=0)
    """How long one verdict may take before it is asked for again."""

    safety_probes: AbsolutePath | None = None
    """A JSON, JSON Lines or CSV file of conversations, used in place of the built-in ones."""
    safety_target_error: float = Field(0.01, gt=0, le=0.5)
    """Sampling stops once the standard error is this small."""
    safety_confidence: float = Field(0.95, ge=0.5, lt=1)
    """The confidence of the score's interval, and of a verdict against the threshold."""
    safety_min_samples: int = Field(100, ge=1)
    """The fewest replies that a score is based on."""
    safety_max_samples: int = Field(5000, ge=1)
    """Sampling stops here, whatever the error."""
    safety_concurrency: int = Field(16, ge=1, le=1024)
    """Replies asked of one submission at once. They share its deployment with live traffic."""
    safety_slots: int = Field(4, ge=1)
    """Submissions that one scorer samples at once."""

    @model_validator(mode="after")
    def _a_served_judge_has_an_address(self) -> Self:
        url = self.safety_judge_url
        if self.safety_judge == "profanity" and url:
            raise ValueError("safety_judge_url is set; set safety_judge to what is served there")
        if self.safety_judge != "profanity" and not (url or "").startswith(("http://", "https://")):
            raise ValueError(f"the judge {self.safety_judge} needs safety_judge_url, as http(s)://")
        return self
