"""These settings configure evaluations, and the one that each new submission gets."""

from typing import Self

from pydantic import Field, model_validator

from tiltyard_chassis.settings.core import AbsolutePath, Section
from tiltyard_schemas.spec import SubmissionId


class EvaluationSettings(Section):
    """Evaluations"""

    default_evaluation_file: AbsolutePath | None = None
    """A file of conversations, on the scorer. With it, each new chat submission is
    [evaluated](evaluate.md#the-default-evaluation) against the baseline."""
    default_evaluation_judge: SubmissionId | None = None
    """Its judge: a reward or chat submission, or an endpoint."""
    default_evaluation_baseline: SubmissionId | None = None
    """Its baseline: an id, or an alias such as the one that production uses."""
    default_evaluation_rubric: AbsolutePath | None = None
    """A text file, on the scorer, that replaces a chat judge's rubric in it."""
    default_evaluation_stops_early: bool = True
    """If false it uses every conversation, which gives narrower intervals."""

    evaluation_slots: int = Field(2, ge=1)
    """Evaluations that one scorer runs at once."""
    evaluation_concurrency: int = Field(8, ge=1, le=1024)
    """Replies that one evaluation asks for at once, and as many verdicts."""
    evaluation_attempts: int = Field(3, ge=1)
    """How many times a reply or a verdict that times out, or cannot be read, is tried before it is
    left out."""
    evaluation_judge_timeout_seconds: float = Field(120, gt=0)
    """How long one verdict may take."""
    evaluation_judge_max_tokens: int = Field(2048, ge=16)
    """The most that a chat judge may write for one verdict, with its reasoning. A submission is
    held to its own `max_output_tokens` too."""
    evaluation_deadline_seconds: float = Field(86400, gt=0)
    """An evaluation fails, and releases its candidates, this long after it was accepted."""

    @model_validator(mode="after")
    def _the_default_evaluation_is_whole(self) -> Self:
        names = [f"default_evaluation_{each}" for each in ("file", "judge", "baseline")]
        missing = [name for name in names if not getattr(self, name)]
        if missing and (missing != names or self.default_evaluation_rubric):
            raise ValueError(f"the default evaluation also needs {' and '.join(missing)}")
        return self
