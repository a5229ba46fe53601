"""Servers that replay a latency curve, on a clock that jumps to whatever is due next."""

import asyncio
import selectors
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from random import Random

from tiltyard_chassis.errors import TransientError


class _JumpingSelector(selectors.SelectSelector):
    time = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer will wake one"
        self.time += timeout
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumping = _JumpingSelector()
        super().__init__(self._jumping)

    def time(self):
        return self._jumping.time


class LoopClock:
    """The running event loop's time."""

    def now(self):
        return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=self.monotonic())

    def monotonic(self):
        return asyncio.get_running_loop().time()

    async def sleep(self, seconds):
        await asyncio.sleep(seconds)


def run_virtually(coroutine):
    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        return runner.run(coroutine)


def through(points):
    """Latency by the number in flight: straight between the points, and straight on past them."""
    segments = list(pairwise(points))

    def latency(in_flight):
        (x0, y0), (x1, y1) = next((s for s in segments if in_flight <= s[1][0]), segments[-1])
        return y0 + (y1 - y0) * (in_flight - x0) / (x1 - x0)

    return latency


class CurveServer:
    """A workload whose requests take `curve(in flight)` seconds, times Gaussian noise."""

    input_tokens, output_tokens, best_of = 1280, 64, 7

    def __init__(self, curve, noise=0.0, seed=0):
        self.curve, self.noise, self.random = curve, noise, Random(seed)
        self.in_flight = self.most_in_flight = self.sent = 0

    def prompt(self):
        self.sent += 1
        return self.sent - 1

    def seconds(self, number):
        return self.curve(self.in_flight) * self.random.gauss(1, self.noise)

    async def send(self, prompt, *, timeout, on_first_token):
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            async with asyncio.timeout(timeout):
                # Requests that arrive together see each other.
                await asyncio.sleep(0)
                seconds = self.seconds(prompt)
                await asyncio.sleep(seconds / 4)
                on_first_token()
                await asyncio.sleep(seconds * 3 / 4)
        except TimeoutError:
            raise TransientError("It timed out.", "") from None
        finally:
            self.in_flight -= 1


async def search_against(server, finished=(), like=(), **settings):
    """A whole profile's result, with default settings but for those given."""
    from tiltyard_chassis.settings.stress import StressSettings
    from tiltyard_stress.profiling.results import profile_result
    from tiltyard_stress.profiling.runner import search_levels
    from tiltyard_stress.profiling.search import Search
    from tiltyard_stress.profiling.workload import Meter

    chosen = StressSettings(**{f"profile_{name}": value for name, value in settings.items()})
    search = replace(Search.of(chosen), like=like)
    meter = Meter(server, LoopClock(), chosen.profile_timeout_seconds, search.budget)
    measured = [level async for level in search_levels(meter, search, finished, lambda *_: None)]
    return profile_result(
        [*finished, *measured], search, server, hardware="virtual", price_per_hour=None
    )
