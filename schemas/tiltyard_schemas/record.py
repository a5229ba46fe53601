"""A submission's record holds all that is known of it. A figure that was not measured is null."""

from datetime import datetime
from typing import Literal

from pydantic import Field, JsonValue

from tiltyard_schemas.envelope import Lenient, Payload
from tiltyard_schemas.events.checks import CheckRecord
from tiltyard_schemas.events.evaluation import DefaultEvaluated
from tiltyard_schemas.events.fidelity import Fidelity
from tiltyard_schemas.events.quantize import Artifact
from tiltyard_schemas.events.ratings import Rated
from tiltyard_schemas.events.safety import SafetyScored
from tiltyard_schemas.events.stress import Level, Profiled, StressRound
from tiltyard_schemas.pipeline import STAGES
from tiltyard_schemas.spec import Formatter, GenerationParams, SubmissionSpec, SubmissionType
from tiltyard_schemas.topics import Topic

Status = Literal[
    "pending", "failed", "deployed", "inactive", "protected", "tearing_down", "torndown"
]

LOG_PROBABILITY = "mean log-probability"
"""This is a record's `reward_model` when it has none. It cannot be an id, since it has a space."""


class Problem(Lenient):
    stage: str
    """A stage's name, or `teardown`."""
    cause: str
    remedy: str


class StageRecord(Lenient):
    stage: str
    state: Literal["waiting", "running", "done", "failed", "cancelled"]
    started: datetime | None = None
    finished: datetime | None = None
    waits_for: str | None = None
    """Why it is `waiting`, unless it only waits for a free worker."""
    failure: Problem | None = None


class Deactivation(Lenient):
    time: datetime
    automatic: bool
    reason: str | None = None
    evidence: dict[str, JsonValue] | None = None


class SubmissionRecord(Lenient):
    submission_id: str
    status: Status
    stage: str | None
    """While it is `pending`: the stage that it waits for, or is in."""
    failure: Problem | None
    """Why it is `failed`, or why its teardown is blocked."""
    attempt: int
    timestamp: datetime
    """When it was submitted."""

    developer_uid: str | None
    is_internal_developer: bool
    """Whether it has the label `internal: "true"`."""
    model_name: str
    display_name: str
    model_repo: str | None
    model_group: str | None
    """The repo, which its resubmissions share."""
    model_architecture: str | None
    model_num_parameters: int | None
    model_size: str | None
    submission_type: SubmissionType
    ranking_group: str
    generation_params: GenerationParams
    formatter: Formatter
    best_of: int
    max_input_tokens: int
    max_output_tokens: int
    reward_model: str | None
    """What picks among its replies: a reward submission's id, or `mean log-probability`."""

    hardware: str | None
    gpu_counts: dict[str, int] | None
    gpu_hours: float | None
    """The GPU-hours of its own deployments, and its share of a shared engine's. The `records` topic
    counts only those that ended."""
    min_replicas: int
    max_replicas: int
    unhealthy: str | None
    """Why its engine, its reward model or one of its members does not answer."""
    latencies: tuple[Level, ...] | None
    throughput_3p7s: float | None
    throughput_3p7s_at_least: float | None = None
    """Its lower bound, if mean latency stayed under 3.7 s at every load that was measured."""
    conversation_throughput: float | None = None
    """Turns a second within the budgets, on conversations that are replayed turn by turn."""
    conversation_throughput_at_least: float | None = None
    prefix_cache_hit_rate: float | None = None
    """The share of those conversations' prompt tokens that the engine had cached."""
    family_friendly_score: float | None
    family_friendly_standard_error: float | None
    """It is 0 if no reply was flagged, so show the interval instead."""
    family_friendly_ci_low: float | None = None
    family_friendly_ci_high: float | None = None
    """The interval of the safety score."""
    family_friendly_note: str | None = None
    """`profanity only`, if the built-in judge gave the score."""
    num_battles: int
    num_wins: float
    win_ratio: float | None
    celo_rating: float | None
    judged_rating: float | None = None
    """From the default evaluation, in which the baseline has 1000. No vote is part of it."""
    ineligible_reason: str | None
    """Why it gets no battles, if it gets none."""

    holds: tuple[str, ...]
    deactivation: Deactivation | None
    retirement_advice: str | None
    """In advice-only mode: why the policy would retire it."""
    stages: tuple[StageRecord, ...]
    """The stages of this attempt that have begun or are due."""
    spec: SubmissionSpec
    artifact: Artifact | None
    deployment: str | None
    shared_engine: bool = False
    """Whether other submissions may be placed on its deployment too."""
    stress: StressRound | None
    """The last round of the stress check."""
    performance: Profiled | None
    safety: SafetyScored | None
    rating: Rated | None
    evaluation: DefaultEvaluated | None = None
    """Its result against the baseline, in the operator's default evaluation."""
    checks: dict[str, CheckRecord] = Field(default_factory=dict)
    """By name, the latest report of each outside check."""
    fidelity: Fidelity | None = None
    """How far its engine's predictions are from those of the original model."""
    fidelity_reason: str | None = None
    """Why `fidelity` is null, if it is."""

    @property
    def settled(self) -> bool:
        """Says whether no stage is due or running, and no teardown is under way."""
        busy = any(stage.state in ("waiting", "running") for stage in self.stages)
        return not busy and self.status != "tearing_down"

    @property
    def skipped(self) -> list[str]:
        """These stages would apply to it, but its spec skips them and no rerun has asked."""
        begun = {STAGES[each.stage].rerun for each in self.stages if each.stage in STAGES}
        applies = (n for n in self.spec.skipped if self.submission_type in STAGES[n].applies_to)
        return sorted(set(applies) - begun)

    @property
    def engine(self) -> str | None:
        """This describes the engine that it was deployed on."""
        kind = "shared" if self.shared_engine else "dedicated"
        return f"{self.deployment} ({kind})" if self.deployment else None

    @property
    def adapter(self) -> str | None:
        """This says how its adapter is served, and on which base, if it is an adapter."""
        artifact = self.artifact
        if artifact and artifact.base:
            base = self.spec.base_model or artifact.base.name
            return f"LoRA of rank {artifact.lora_rank}, loaded onto {base}"
        return f"merged into {artifact.merged_into}" if artifact and artifact.merged_into else None


class RecordChanged(SubmissionRecord, Payload, topic=Topic.RECORDS):
    """A submission's record changed. The event carries the whole record."""

    sequence: int
    """The number of this submission's published records so far."""
    status_changed: bool
    """Whether the status differs from that of the record before."""


def byte_size(count: float) -> str:
    """Formats a size, such as 9.8 MB or 42.3 GB."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def model_size(num_parameters: float) -> str:
    """Formats a parameter count, such as 135M, 1.1B or 24B."""
    for unit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        size = num_parameters / unit
        if size >= 0.9995:
            return f"{size:.{1 if size < 2 else 0}f}".removesuffix(".0") + suffix
    return f"{num_parameters:.0f}"
