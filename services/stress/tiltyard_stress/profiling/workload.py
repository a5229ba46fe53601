"""A workload makes the requests that a profile measures, and a meter times each of them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from tiltyard_chassis.errors import TiltyardError
from tiltyard_chassis.runtime.clock import Clock
from tiltyard_chassis.runtime.retries import Retry
from tiltyard_schemas.events.stress import Budget
from tiltyard_stress.client.replies import ServerReply

TRIES = 5


class Answer(NamedTuple):
    """An answer says how large a request turned out to be."""

    input_tokens: int
    output_tokens: float
    """This is the mean length of its replies."""
    cached_tokens: int | None = None
    late: float = 0
    """The client took this long to notice and read the reply, which is no part of its latency."""

    @classmethod
    def of(cls, reply: ServerReply) -> "Answer":
        written = (reply.output_tokens or 0) / len(reply.texts)
        late = time.perf_counter() - reply.arrived if reply.arrived else 0
        return cls(reply.input_tokens or 0, written, reply.cached_tokens, late)


class Workload(Protocol):
    """A workload sends one kind of request, to a deployment or to a standalone server."""

    @property
    def input_tokens(self) -> int: ...

    @property
    def output_tokens(self) -> int: ...

    @property
    def best_of(self) -> int: ...

    def prompt(self) -> Any:
        """Returns a new prompt. Making it is not timed."""

    async def send(
        self, prompt: Any, *, timeout: float, on_first_token: Callable[[], None]
    ) -> Answer | None:
        """Returns once the whole reply is in. With no answer, it had the workload's own sizes.

        A wrong reply or the timeout raises a `TiltyardError`. Cancelling hangs up.
        """


@dataclass(frozen=True, slots=True)
class Sample:
    """A sample holds one request's times, on the monotonic clock."""

    due: float
    """When the client should have sent it."""
    started: float
    ended: float
    first_token: float | None = None
    failure: str | None = None
    answer: Answer | None = None
    """Every request that did not fail has one."""


@dataclass(frozen=True)
class Meter:
    """A meter sends a workload's requests and times them."""

    workload: Workload
    clock: Clock
    timeout: float
    budget: float
    """This is the budget on latency."""
    budgets: tuple[Budget, ...] = ()
    """Each level reports what these limit."""

    @property
    def penalty(self) -> float:
        """A failure counts as this long, so it misses the budget even with a short timeout."""
        return max(self.timeout, 2 * self.budget)

    async def sample(self, due: float) -> Sample:
        now = self.clock.monotonic
        first_token: float | None = None

        def note_first_token() -> None:
            nonlocal first_token
            if first_token is None:
                first_token = now()

        workload = self.workload
        prompt = workload.prompt()
        started = now()
        try:
            answer = await workload.send(
                prompt, timeout=self.timeout, on_first_token=note_first_token
            )
        except TiltyardError as error:
            return Sample(due, started, now(), first_token, error.cause)
        answer = answer or Answer(workload.input_tokens, workload.output_tokens)
        ended = max(now() - answer.late, first_token or started)
        return Sample(due, started, ended, first_token, answer=answer)

    async def probe(self) -> None:
        """Raises unless the server can answer a request that has it to itself.

        A server that fails now and then gets a few tries; one that hangs gets one.
        """
        send = partial(self.workload.send, timeout=self.timeout, on_first_token=lambda: None)
        await probe_retry(self.clock, self.timeout)(lambda: send(self.workload.prompt()))


def probe_retry(clock: Clock, seconds: float) -> Retry:
    """A probe is sent again at once after any failure, until its tries or its seconds run out."""
    give_up = clock.monotonic() + seconds
    return Retry(clock, attempts=TRIES, first_pause=0, on=TiltyardError, until=give_up)
