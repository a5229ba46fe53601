"""An endpoint is profiled with whole turns. It cannot be made to write an exact number of tokens,
so it is asked for more than fit, and the profile states the sizes that were measured."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, replace

from tiltyard_chassis.inference.endpoints.pacing import Pacer
from tiltyard_chassis.inference.engine_client import deadline
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.settings import Settings
from tiltyard_schemas import ChatMessage, ChatRequest
from tiltyard_schemas.fold.submission import Submission
from tiltyard_stress.client.prompts import WORDS
from tiltyard_stress.profiling.search import Search
from tiltyard_stress.profiling.workload import Meter

_TASK = "\nWrite a very long story with these words. Do not stop."
_RESERVED_TOKENS = 24
"""The task and the message's frame take this much of the input."""


def endpoint_search(settings: Settings) -> Search:
    """Returns a search whose cost is bounded, since every request is paid for."""
    search, most = Search.of(settings), settings.endpoint_profile_max_batch_size
    samples = settings.endpoint_profile_samples
    return replace(
        search,
        batches=tuple(sorted({min(size, most) for size in search.batches})),
        max_batch_size=min(search.max_batch_size, most),
        samples=min(search.samples or samples, samples),
    )


class EndpointWorkload:
    def __init__(self, context: Context, submission: Submission) -> None:
        self._context, self._submission = context, submission
        self._params = params = submission.spec.generation_params
        self.best_of = params.best_of if params.temperature > 1e-5 else 1
        self._turns = self._read = self._written = 0

    @property
    def input_tokens(self) -> int:
        return round(self._read / self._turns) if self._turns else self._params.max_input_tokens

    @property
    def output_tokens(self) -> int:
        return round(self._written / self._turns) if self._turns else self._params.max_output_tokens

    def prompt(self) -> ChatRequest:
        length = max(self._params.max_input_tokens - _RESERVED_TOKENS, 1)
        words = " ".join(self._context.random.choices(WORDS, k=length))
        return ChatRequest(chat_history=(ChatMessage(sender="User", message=words + _TASK),))

    async def send(
        self, prompt: ChatRequest, *, timeout: float, on_first_token: Callable[[], None]
    ) -> None:
        async with deadline(timeout, self._submission.id):
            turn = await self._context.chat.prepare(self._submission, prompt)
            if turn.streams:
                async with aclosing(turn.stream(timeout)) as pieces:
                    async for reply in pieces:  # noqa: B007 (the last piece has the count)
                        on_first_token()
            else:
                reply, *_ = await turn.ranked()
                on_first_token()
        self._turns += 1
        self._read += turn.input_tokens
        self._written += reply.tokens


@dataclass(frozen=True)
class EndpointMeter(Meter):
    """A rate limit that a level runs into is a result of that level, and no outage."""

    async def probe(self) -> None:
        await Pacer(self.clock)(super().probe)
