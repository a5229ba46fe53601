"""The stress service's events."""

from tiltyard_schemas.envelope import Part
from tiltyard_schemas.events.stages import Checkpoint, Failure, Outcome, StageName
from tiltyard_schemas.topics import Topic


class StressRound(Part):
    """Requests sent one after another. Times are in seconds, and a failed request counts."""

    requests: int
    failed: int
    mean: float
    percentiles: dict[str, float]


class StressChecked(Outcome, topic=Topic.STRESS_CHECKED):
    """The serving deployment passed a round with no failure. The submission is `deployed`."""

    rounds: tuple[StressRound, ...]
    """Every round that was run; the last is the one that passed."""

    @property
    def stage(self) -> StageName:
        return "check"


class StressCheckFailed(Failure, topic=Topic.STRESS_CHECKED):
    """No round passed. The submission is `failed`."""

    rounds: tuple[StressRound, ...] = ()

    @property
    def stage(self) -> StageName:
        return "check"


class Level(Part):
    """What was measured with `batch_size` requests in flight. Times are in seconds."""

    batch_size: int
    throughput: float
    latency_mean: float
    latency_p50: float
    latency_p90: float


class ProfileLevelMeasured(Checkpoint, topic=Topic.RESULTS):
    """One level of the profile is finished."""

    level: Level
    hardware: str

    @property
    def stage(self) -> StageName:
        return "profile"

    @property
    def key(self) -> str:
        return f"{self.level.batch_size}/{self.hardware}"


class Profiled(Outcome, topic=Topic.RESULTS):
    """The latency curve, and the throughput at which mean latency meets the budget."""

    latencies: tuple[Level, ...]
    hardware: str
    budget_seconds: float
    throughput_at_budget: float | None = None
    throughput_3p7s: float | None = None
    cost_per_thousand_requests: float | None = None

    @property
    def stage(self) -> StageName:
        return "profile"


class ProfileFailed(Failure, topic=Topic.RESULTS):
    """The profile has no result. The status stays as it is."""

    @property
    def stage(self) -> StageName:
        return "profile"
