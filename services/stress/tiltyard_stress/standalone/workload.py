"""These requests of one size profile a standalone server, whose tokenizer is not available."""

import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from random import Random

from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.runtime.clock import Clock
from tiltyard_stress.client.prompts import WORDS, Prompts, WordPrompts
from tiltyard_stress.client.replies import ReplyError, ServerReply
from tiltyard_stress.profiling.workload import Answer, probe_retry
from tiltyard_stress.standalone.dialects import Dialect, NoUsageError, counted, find_dialect
from tiltyard_stress.standalone.server import RequestRejectedError, Server

# Ordinary tokens in any real model's vocabulary, and then in a toy's.
TOKEN_RANGES = (range(1000, 30_000), range(10, 250))
TEXT_TOLERANCE = 0.02
"""A prompt of words may miss the stated length by this share. One of token ids must be exact."""
CALIBRATIONS = 6
_TASK = b". Write a long story."
"""A chat model is asked for more than fits, in case it cannot be made to go on."""


async def negotiate(
    server: Server, attempt: Callable[[], Awaitable[None]], clock: Clock, timeout: float
) -> None:
    """Finds a route on which the attempt works, with a few tries for a server that falters."""
    try:
        await probe_retry(clock, timeout)(partial(server.find_route, attempt, retried=True))
    except RequestRejectedError as error:
        raise BadInputError(error.cause, error.remedy) from None


class StandaloneWorkload:
    """This workload sends requests of one size, in the most exact form that the server takes."""

    def __init__(
        self, server: Server, random: Random, input_tokens: int, output_tokens: int, best_of: int
    ) -> None:
        self.input_tokens = input_tokens
        self.output_tokens = output_tokens
        self.best_of = best_of
        self.streams = True
        self._server = server
        self._random = random
        self._prompts: Prompts | WordPrompts = WordPrompts([], random)
        self._use(Dialect())

    def prompt(self) -> bytes:
        """Returns the whole body of the next request."""
        pieces = self._prompts.next()
        if self._server.route.api == "chat":
            message = b'{"role": "user", "content": "%s%s"}' % (b" ".join(pieces), _TASK)
            return b'%s, "messages": [%s]}' % (self._head, message)
        if self._in_words:
            return b'%s, "prompt": "%s"}' % (self._head, b" ".join(pieces))
        return b'%s, "prompt": [%s]}' % (self._head, b",".join(pieces))

    async def send(
        self, prompt: bytes, *, timeout: float, on_first_token: Callable[[], None]
    ) -> Answer:
        tokens = self.output_tokens * self.best_of if self._fixes_length else 0
        reply = await self._server.complete(prompt, timeout, on_first_token, tokens)
        self._check_input(self._check_output(reply))
        return Answer.of(reply)

    async def negotiate(self, clock: Clock, timeout: float) -> None:
        """Finds a form of request that gets a correct reply, or raises the simplest one's error."""
        await negotiate(self._server, partial(self._try_forms, timeout), clock, timeout)

    def notes(self) -> Iterator[str]:
        """Yields the ways in which this server made the requests less exact."""
        if self._in_words and self._server.route.api == "completions":
            yield "The server takes no token ids, so prompts are words, within 2% of their length."
        if not self._fixes_length:
            yield (
                "The server cannot be made to write a fixed number of tokens, so replies may end "
                "early. Each level has their mean length."
            )

    @property
    def _in_words(self) -> bool:
        return isinstance(self._prompts, WordPrompts)

    async def _try_forms(self, timeout: float) -> None:
        for tokens in TOKEN_RANGES if self._server.route.api == "completions" else ():
            self._use(Dialect())
            self._prompts = Prompts([b"%d" % e for e in tokens], self.input_tokens, self._random)
            # One transient error must not rule out token ids.
            for _ in range(2):
                try:
                    with suppress(RequestRejectedError):
                        if await self._count_prompt(timeout) == self.input_tokens:
                            return
                except NoUsageError:
                    self._use(Dialect(stream=False, stream_options=False))
        await find_dialect(partial(self._calibrate_words, timeout))

    async def _calibrate_words(self, timeout: float, dialect: Dialect) -> None:
        """Starts short, since a prompt over the model's window is refused and not counted."""
        self._use(dialect)
        pool = [word.encode() for word in self._random.choices(WORDS, k=2 * self.input_tokens)]
        words, counts = max(1, self.input_tokens // 8), dict[int, int]()
        while words not in counts and words <= len(pool) and len(counts) < CALIBRATIONS:
            self._prompts = WordPrompts(pool[:words], self._random)
            counts[words] = count = await self._count_prompt(timeout)
            # A chat template adds the same to every prompt, so two counts tell a word's share.
            first, first_count = next(iter(counts.items()))
            each = (count - first_count) / (words - first) if words != first else count / words
            words = max(1, words + round((self.input_tokens - count) / max(each, 0.5)))
        # Past a server's own limit all counts are alike, and the shortest is not cut.
        words = min(counts, key=lambda each: (abs(counts[each] - self.input_tokens), each))
        self._prompts = WordPrompts(pool[:words], self._random)
        self._check_input(counts[words])

    async def _count_prompt(self, timeout: float) -> int:
        reply = await self._server.complete(self.prompt(), timeout)
        self.streams = reply.streamed
        return self._check_output(reply)

    def _use(self, dialect: Dialect) -> None:
        """Encodes all of the request but its prompt, so that this is done once."""
        fields = dialect.fields(self._server, self.output_tokens, self.best_of)
        self._head = json.dumps(fields).encode()[:-1]
        self._takes_ignore_eos = self._fixes_length = dialect.ignore_eos

    def _check_output(self, reply: ServerReply) -> int:
        """Returns the prompt's length, as the server counted it."""
        read, written = counted(reply, self.best_of)
        asked = self.output_tokens * self.best_of
        if written < asked and (reply.stopped or not self._takes_ignore_eos):
            self._fixes_length = False
        # Cut at a stopping word and counted again, a text may come to a token or two more.
        elif not 0 <= written - asked <= (0 if self._takes_ignore_eos else 2 + asked // 10):
            raise ReplyError(
                f"The server wrote {written} tokens where {asked} were asked for.",
                "Replies of a fixed length need a server that honours `max_tokens`.",
            )
        return read

    def _check_input(self, read: int) -> None:
        slack = max(5, TEXT_TOLERANCE * self.input_tokens) if self._in_words else 0
        if abs(read - self.input_tokens) > slack:
            raise ReplyError(
                f"The server counted {read} tokens in a prompt meant to have {self.input_tokens}.",
                f"If it cuts long prompts, give --input-tokens {read} or less."
                if read < self.input_tokens
                else "Its chat template may take that many, so raise --input-tokens.",
            )
