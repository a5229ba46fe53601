"""This module runs `tiltyard profile`: it prepares a server's workload, and measures its levels."""

from collections.abc import AsyncIterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from random import Random

from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.runtime.clock import SystemClock
from tiltyard_schemas.events.stress import Level, Profiled
from tiltyard_stress.conversations.cache_hits import counters_in, measure_cache_hits
from tiltyard_stress.conversations.replay import Replay
from tiltyard_stress.conversations.scripts import Scripts
from tiltyard_stress.profiling.results import conversation_result, deciding_level, profile_result
from tiltyard_stress.profiling.runner import Progress, rate_levels, search_levels
from tiltyard_stress.profiling.search import Search
from tiltyard_stress.profiling.workload import Meter, Workload
from tiltyard_stress.standalone.server import Server
from tiltyard_stress.standalone.turns import StandaloneTurns
from tiltyard_stress.standalone.workload import StandaloneWorkload

INPUT_TOKENS, OUTPUT_TOKENS = 1024, 64
LONGEST_TURN = 512
"""By default a reply in a conversation has at most this many tokens."""


@dataclass(frozen=True)
class Traffic:
    """This says what to send: conversations if there are `scripts`, or else prompts of one size."""

    best_of: int
    input_tokens: int | None
    output_tokens: int | None
    scripts: Scripts | None = None
    truncation_step: int | None = None
    rates: Sequence[float] = ()


@dataclass
class StandaloneProfile:
    server: Server
    traffic: Traffic
    search: Search
    timeout: float
    price_per_hour: float | None = None
    metrics_server: Server | None = None
    visits: list[Level] = field(default_factory=list)
    _hit_rate: float | None = None

    async def measure(self, progress: Progress) -> AsyncIterator[Level]:
        """Yields each finished level. From the first one on, `result` has all that is known."""
        async with self.server, self.metrics_server or nullcontext():
            progress("First request", 0, None)
            await self.server.find_model(self.timeout)
            await self._check_metrics()
            self._workload, self._sender = await self._prepare()
            self._check_budgets()
            meter = Meter(self._workload, SystemClock(), self.timeout, self.search.budget)
            async for level in (
                rate_levels(meter, self.search, self.traffic.rates, progress)
                if self.traffic.rates
                else search_levels(meter, self.search, (), progress)
            ):
                self.visits.append(level)
                yield level
            if isinstance(replay := self._workload, Replay):
                progress("Counting cache hits", 0, None)
                level = deciding_level(self.visits, self.search)
                self._hit_rate = await measure_cache_hits(replay, meter, level, self.search.samples)

    def result(self) -> Profiled:
        price, name = self.price_per_hour, self.server.name
        result = profile_result(
            self.visits, self.search, self._workload, hardware=name, price_per_hour=price
        )
        changes: dict[str, object] = {"warnings": (*result.warnings, *self._sender.notes())}
        if scripts := self.traffic.scripts:
            # `throughput_3p7s` is a figure of unrelated prompts.
            changes |= {"throughput_3p7s": None, "throughput_3p7s_at_least": None}
            replayed = conversation_result(self.visits, self.search, scripts.source, self._hit_rate)
            changes["conversations"] = replayed.model_copy(update={"latencies": result.latencies})
        return result.model_copy(update=changes)

    async def _prepare(self) -> tuple[Workload, StandaloneWorkload | StandaloneTurns]:
        traffic, clock = self.traffic, SystemClock()
        if traffic.scripts is None:
            sizes = traffic.input_tokens or INPUT_TOKENS, traffic.output_tokens or OUTPUT_TOKENS
            prompts = StandaloneWorkload(self.server, Random(), *sizes, traffic.best_of)
            await prompts.negotiate(clock, self.timeout)
            return prompts, prompts
        limits = traffic.output_tokens or LONGEST_TURN, traffic.input_tokens
        turns = StandaloneTurns(self.server, *limits, traffic.truncation_step, self.metrics_server)
        scripts = turns.fitting(traffic.scripts)
        await turns.negotiate(clock, self.timeout, traffic.best_of)
        return Replay(scripts, turns, Random(), traffic.best_of), turns

    async def _check_metrics(self) -> None:
        if (server := self.metrics_server) and not counters_in(await server.metrics(self.timeout)):
            raise BadInputError(
                f"{server.name}/metrics has no counters of vLLM's prefix cache.",
                "Give --metrics-url the engine's own address, or leave it out.",
            )

    def _check_budgets(self) -> None:
        if len(self.search.budgets) > 1 and not self._sender.streams:
            raise BadInputError(
                f"{self.server.name} does not stream replies with their token counts, so the time "
                "of a token cannot be measured.",
                "Leave out --ttft-budget and --tpot-budget.",
            )
