"""The stress service publishes these events."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from tiltyard_schemas.envelope import Lenient
from tiltyard_schemas.events.stages import Checkpoint, Failure, Outcome
from tiltyard_schemas.topics import Topic

Metric = Literal["latency", "time_to_first_token", "time_per_output_token"]


class StressRound(Lenient):
    """A round sends requests one after another. Times are in seconds, and failed requests count."""

    requests: int
    failed: int
    mean: float
    percentiles: dict[str, float]
    failure: str | None = None
    """Why the round did not pass: its commonest failure, or its latency."""


class StressChecked(Outcome, topic=Topic.STRESS_CHECKED):
    """The serving deployment passed a round with no failure. The submission is `deployed`."""

    rounds: tuple[StressRound, ...]
    """Every round that was run; the last is the one that passed."""
    default_evaluation: bool = False
    """Whether the operator had a default evaluation by then, which is now due for it."""
    fidelity: bool = False
    """Whether its fidelity is now to be measured."""


class StressCheckFailed(Failure, topic=Topic.STRESS_CHECKED):
    """No round passed. The submission is `failed`."""

    rounds: tuple[StressRound, ...] = ()


class Budget(Lenient):
    """A budget limits the mean, or a percentile, of one of a request's times."""

    metric: Metric = "latency"
    on: str = "mean"
    """`mean`, or a percentile such as `p90`."""
    seconds: float

    @property
    def statistic(self) -> str:
        """This names what is limited, such as `p90 time to first token`."""
        return f"{self.on} {self.metric.replace('_', ' ')}"

    @property
    def percentile(self) -> float | None:
        return None if self.on == "mean" else float(self.on[1:])

    @property
    def on_mean_latency(self) -> bool:
        return (self.metric, self.on) == ("latency", "mean")


REFERENCE_SECONDS = 3.7
"""`throughput_3p7s` is read at this mean latency."""


class Measurement(Lenient):
    seconds: float
    margin: float | None = None
    """Half the width of its 95% interval."""


class Level(Lenient):
    """A level is measured with `batch_size` requests in flight. Times are in seconds.

    A failed request counts as the whole timeout in each time, and not at all in a throughput.
    """

    batch_size: int
    """In an open loop, the mean number in flight."""
    throughput: float
    """Requests answered a second."""
    latency_mean: float
    latency_p50: float
    latency_p90: float
    latency_p99: float | None = None
    latency_margin: float | None = None
    """Half the width of the mean's 95% interval."""
    time_to_first_token: float | None = None
    time_per_output_token: float | None = None
    """From the first token to the end of the request, over the tokens after the first."""
    tokens_per_second: float | None = None
    """Output tokens, of all `best_of` replies."""
    cost_per_thousand_requests: float | None = None
    rate: float | None = None
    """In an open loop, the requests sent a second."""
    requests: int | None = None
    """How many were measured, the failed ones included."""
    failed: int = 0
    failure: str | None = None
    """The commonest cause."""
    seconds: float | None = None
    """How long the level took, warm-up included."""
    client_lag: float | None = None
    """How late, on average, the client's event loop ran."""
    input_tokens: float | None = None
    output_tokens: float | None = None
    """With `input_tokens`, the mean size of a prompt and of one reply."""
    cache_hit_rate: float | None = None
    """The share of prompt tokens that the server says it had cached. It needs a `best_of` of 1."""
    budgeted: dict[str, Measurement] = Field(default_factory=dict)
    """What the budgets limit, other than mean latency, by names such as `p90 latency`."""
    visits: int = 1
    """A search may return to a level. A checkpoint has one visit, and a profile has them pooled."""

    def measurement(self, budget: Budget) -> Measurement | None:
        if budget.on_mean_latency:
            return Measurement(seconds=self.latency_mean, margin=self.latency_margin)
        return self.budgeted.get(budget.statistic)

    def meets(self, budget: Budget) -> bool:
        """A budget on a time that the level does not have, as a classifier has none per token, is
        met. A percentile could hide failures, so it allows only one in a hundred."""
        if budget.percentile and self.failed > (self.requests or 0) / 100:
            return False
        measured = self.measurement(budget)
        return measured is None or measured.seconds < budget.seconds


def heaviest_within(levels: Sequence[Level], budgets: Sequence[Budget]) -> Level | None:
    """Returns the heaviest level that meets the budgets, as all lighter ones do."""
    heaviest = None
    for level in sorted(levels, key=lambda each: each.rate or each.batch_size):
        if not all(map(level.meets, budgets)):
            break
        heaviest = level
    return heaviest


class ProfileLevelMeasured(Checkpoint, topic=Topic.RESULTS):
    """One level of the profile is finished."""

    level: Level
    hardware: str

    @property
    def key(self) -> str:
        visit = f"/{self.level.visits}" if self.level.visits > 1 else ""
        return f"{self.level.batch_size}/{self.hardware}{visit}"


BUILT_IN = "built-in"


class ConversationProfile(Lenient):
    """These figures come from conversations that were replayed turn by turn."""

    source: str
    """`built-in`, or the name of a file."""
    latencies: tuple[Level, ...]
    throughput_at_budget: float | None = None
    """The most turns a second that meet the profile's budgets."""
    ci_low: float | None = None
    ci_high: float | None = None
    throughput_at_least: float | None = None
    """If no level reached a budget: the turns a second of the heaviest."""
    cache_hit_rate: float | None = None
    """The share of prompt tokens found in the prefix cache, with one reply to each turn. It is null
    if the server does not say."""


class Profiled(Outcome, topic=Topic.RESULTS):
    """A profile is the latency curve, and the highest throughput that meets the budgets."""

    latencies: tuple[Level, ...]
    hardware: str
    budget_seconds: float
    throughput_at_budget: float | None = None
    """Requests a second at which the first budget is reached."""
    ci_low: float | None = None
    """With `ci_high`, its 95% interval. It is null with too few samples."""
    ci_high: float | None = None
    reason: str | None = None
    """Why `throughput_at_budget` is null, if it is."""
    throughput_3p7s: float | None = None
    """The same figure for a budget of 3.7 s, if the measured curve crosses that."""
    cost_per_thousand_requests: float | None = None
    """The cost at the latency budget, in the currency of the hardware's price."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    best_of: int | None = None
    warnings: tuple[str, ...] = ()
    reused_from: str | None = None
    """The submission on which these figures were measured, if that was another."""
    budgets: tuple[Budget, ...] = ()
    """All the budgets. With none, the only one is `budget_seconds` of mean latency."""
    limited_by: str | None = None
    """The budget that is reached first, such as `p90 latency`."""
    throughput_at_least: float | None = None
    """If `throughput_at_budget` is null: the requests a second that were served within the budgets
    at the heaviest load. The figure is at least this."""
    throughput_3p7s_at_least: float | None = None
    """The same lower bound for `throughput_3p7s`."""
    cost_at_most: float | None = None
    """The cost of a thousand requests at `throughput_at_least`."""
    conversations: ConversationProfile | None = None

    @property
    def all_budgets(self) -> tuple[Budget, ...]:
        return self.budgets or (Budget(seconds=self.budget_seconds),)

    @model_validator(mode="after")
    def _derive_bounds(self) -> Self:
        """The bounds follow from the levels, so a profile that 0.1.0 stored has them too."""
        bounds: dict[str, float | None] = {}
        if self.throughput_at_budget is None and (
            level := heaviest_within(self.latencies, self.all_budgets)
        ):
            bounds["throughput_at_least"] = level.throughput
            bounds["cost_at_most"] = level.cost_per_thousand_requests
        replayed = self.conversations and self.conversations.latencies == self.latencies
        if self.throughput_3p7s is None and not replayed:
            level = heaviest_within(self.latencies, [Budget(seconds=REFERENCE_SECONDS)])
            bounds["throughput_3p7s_at_least"] = level.throughput if level else None
        self.__dict__.update(bounds)
        return self


class ProfileFailed(Failure, topic=Topic.RESULTS):
    """The profile has no result. The status stays as it is."""
