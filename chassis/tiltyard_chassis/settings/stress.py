"""These settings configure the stress check and the profile."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator
from pydantic_settings import NoDecode

from tiltyard_chassis.settings.core import AbsolutePath, Section
from tiltyard_schemas.events.stress import Budget, Metric

MAX_IN_FLIGHT = 4096
MAX_SAMPLES = 1_000_000
BatchSize = Annotated[int, Field(ge=1, le=MAX_IN_FLIGHT)]


def _statistic(given: object) -> str:
    text = str(given).strip().lower()
    text = {"median": "p50", "average": "mean", "avg": "mean"}.get(text, text)
    if text == "mean":
        return text
    found = re.fullmatch(r"p?(\d\d(\.\d{1,2})?)(%|th)?", text, re.ASCII)
    if not found or float(found[1]) < 50:
        raise ValueError("give mean, or a percentile from p50 to p99.99")
    return f"p{float(found[1]):g}"


Statistic = Annotated[str, BeforeValidator(_statistic)]


class StressSettings(Section):
    """The stress check and the profile"""

    check_slots: int = Field(8, ge=1)
    """Stress checks that one replica runs at once."""
    check_requests: int = Field(5, ge=1, le=MAX_SAMPLES)
    """Requests in a round of the stress check, sent one after another."""
    check_rounds: int = Field(3, ge=1)
    """A round with a failure is repeated. After this many rounds the submission fails."""
    check_timeout_seconds: float = Field(20, gt=0)
    """A request of the check that takes longer has failed."""
    check_max_mean_seconds: float | None = Field(None, gt=0)
    """If set, a round with a higher mean latency does not pass."""

    profile_slots: int = Field(2, ge=1)
    """Profiles that one replica runs at once. They share its one event loop."""
    reuse_profiles: bool = True
    """A submission reuses another's measured profile, if nothing that affects latency differs
    between them."""
    profile_budget_seconds: float = Field(3.7, gt=0)
    """The latency budget. `throughput_at_budget` is the throughput at this latency, unless another
    budget is reached first."""
    profile_budget_on: Statistic = "mean"
    """What the budgets limit: `mean`, or a percentile such as `p90`."""
    profile_ttft_budget_seconds: float | None = Field(None, gt=0)
    """A budget on the time to first token."""
    profile_ttft_budget_on: Statistic | None = None
    """What that budget limits, if not `profile_budget_on`."""
    profile_tpot_budget_seconds: float | None = Field(None, gt=0)
    """A budget on the time per output token."""
    profile_tpot_budget_on: Statistic | None = None
    """What that budget limits, if not `profile_budget_on`."""
    profile_conversations: AbsolutePath | None = None
    """A file of conversations that a chat model's profile replays, in place of the built-in set."""
    profile_conversation_seconds: float = Field(90, ge=0)
    """The time that a profile may spend on its search with conversations. 0 leaves them out."""
    profile_batches: Annotated[tuple[BatchSize, ...], NoDecode] = ()
    """Fixed numbers of concurrent requests to measure, such as `1,3,5`. With none, the search is
    adaptive."""
    profile_samples: int | None = Field(None, ge=1, le=MAX_SAMPLES)
    """Requests measured at each level. By default 200 with `profile_batches`, and in an adaptive
    search as many as the precision needs."""
    profile_precision: float = Field(0.03, gt=0, lt=1)
    """Half the width of the 95% interval that an adaptive search aims for, as a share of the
    throughput."""
    profile_max_batch_size: BatchSize = 512
    """The most requests that an adaptive search puts in flight."""
    profile_max_seconds: float = Field(1800, gt=0)
    """An adaptive search starts no level after this long, and cuts levels short to fit."""
    profile_timeout_seconds: float = Field(60, gt=0)
    """A request of the profile that takes longer has failed."""

    @property
    def profile_budgets(self) -> tuple[Budget, ...]:
        """The first is on latency."""
        given: list[tuple[Metric, str | None, float | None]] = [
            ("latency", None, self.profile_budget_seconds),
            ("time_to_first_token", self.profile_ttft_budget_on, self.profile_ttft_budget_seconds),
            (
                "time_per_output_token",
                self.profile_tpot_budget_on,
                self.profile_tpot_budget_seconds,
            ),
        ]
        return tuple(
            Budget(metric=metric, on=on or self.profile_budget_on, seconds=seconds)
            for metric, on, seconds in given
            if seconds
        )

    @field_validator("profile_batches", mode="before")
    @classmethod
    def _parse_batches(cls, value: Any) -> Any:
        if isinstance(value, str):
            return value.strip("[]() ").replace(",", " ").split()
        return [value] if isinstance(value, int) else value
