"""What the events of every stage share: starts, checkpoints and outcomes."""

from typing import Literal

from pydantic import Field

from tiltyard_schemas.envelope import Payload
from tiltyard_schemas.topics import Topic

StageName = Literal["quantize", "deploy", "check", "deploy-profiler", "profile", "safety"]
Role = Literal["serving", "profiler"]


class StageEvent(Payload):
    attempt: int = Field(1, ge=1)
    """Which attempt at the submission this belongs to. A retry starts the next."""
    run: int = Field(1, ge=1)
    """For the profile and the safety score: which measurement. A rerun starts the next."""


class StageStarted(StageEvent, topic=Topic.RESULTS):
    """A worker began, or began again, on a stage."""

    stage: StageName
    start: int = Field(1, ge=1)
    """Counts the starts of this stage in this attempt."""


class StageInterrupted(StageEvent, topic=Topic.RESULTS):
    """A worker put a stage down cleanly, unfinished. A start with no end was a crash."""

    stage: StageName
    start: int = Field(1, ge=1)


class Checkpoint(StageEvent):
    """Finished work that a later start of the stage need not repeat."""

    @property
    def stage(self) -> StageName:
        raise NotImplementedError

    @property
    def key(self) -> str:
        """Names this checkpoint within its stage. The first with a key counts."""
        raise NotImplementedError


class Outcome(StageEvent):
    """How a stage ended. The first in an attempt is final."""

    @property
    def stage(self) -> StageName:
        raise NotImplementedError


class Failure(Outcome):
    cause: str
    remedy: str
    token: str = ""
    """A retry must quote this, which shows that its author has seen the failure."""
