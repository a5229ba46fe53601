"""A split divides the users of one name among submissions. It is an experiment or a canary."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from tiltyard_schemas.events.control import GuardMetric

ExperimentStatus = Literal["created", "running", "frozen", "ended"]
CanaryStatus = Literal["running", "promoted", "rolled_back", "ended"]


@dataclass(slots=True)
class Experiment:
    name: str
    arms: tuple[str, ...]
    status: ExperimentStatus = "created"
    reason: str | None = None
    """Why it ended, if no request ended it."""
    runs: tuple[tuple[float, float], ...] = ()
    """The POSIX times from which and until which it ran. While it runs, the last is infinite."""
    weights: tuple[float, ...] | None = None
    """The arms' weights as they were given. Without any, the arms are equal."""

    @property
    def id(self) -> str:
        return f"experiment:{self.name}"

    @property
    def steps(self) -> tuple[tuple[float, ...], ...]:
        """Returns each arm's share of the users, as a single step: they never change."""
        weights = self.weights or (1.0,) * len(self.arms)
        total = sum(weights)
        return (tuple(each / total for each in weights),)

    @property
    def over(self) -> bool:
        return self.status == "ended"

    def stopped_at(self, time: float) -> bool:
        """Says whether it was frozen or had ended at this time, or has never run."""
        resumptions = (*(since for since, _ in self.runs[1:]), inf)
        pauses = zip((until for _, until in self.runs), resumptions, strict=False)
        return not self.runs or any(since <= time < until for since, until in pauses)


@dataclass(frozen=True, slots=True)
class Canary:
    alias: str
    number: int
    """An alias's canaries are numbered from 1."""
    incumbent: str
    candidate: str
    shares: tuple[float, ...]
    """The candidate's share at each step. The last one applies now."""
    since: float
    guard: GuardMetric | None = None
    seen: int = 1
    """How many requests have set its share or its guard."""
    status: CanaryStatus = "running"
    reason: str | None = None
    """Why it stopped."""
    until: float = inf

    @property
    def id(self) -> str:
        return f"canary:{self.alias}:{self.number}"

    @property
    def arms(self) -> tuple[str, ...]:
        return self.incumbent, self.candidate

    @property
    def steps(self) -> tuple[tuple[float, ...], ...]:
        """Returns each arm's share of the users, at each step."""
        return tuple((1 - share, share) for share in self.shares)

    @property
    def over(self) -> bool:
        return self.status != "running"

    def stopped_at(self, time: float) -> bool:
        return time >= self.until


Split = Experiment | Canary
"""The first of a split's arms is its baseline."""
