"""A replay is a workload whose requests are the turns of conversations, each in its order.

The history that a turn sends has the recorded replies, so every model reads the same prompts, and
it asks for a reply as long as the recorded one. Where none was recorded, the model ends its reply
itself, and that reply joins the history.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from random import Random
from typing import Protocol

from tiltyard_chassis.files.conversations import Message
from tiltyard_stress.client.prompts import WORDS
from tiltyard_stress.conversations.scripts import Script
from tiltyard_stress.profiling.workload import Answer


@dataclass(frozen=True)
class ReplayedTurn:
    messages: list[Message]
    recorded_reply: str | None
    best_of: int
    counts_hits: bool = False
    """Cache hits are being counted, so a gateway must not ask for more replies by itself."""


class TurnSender(Protocol):
    async def send(
        self, turn: ReplayedTurn, timeout: float, on_first_token: Callable[[], None]
    ) -> tuple[Answer, str]:
        """Returns the reply's sizes and its text, or raises a `TiltyardError`."""

    async def metrics(self, timeout: float) -> bytes:
        """Returns the engine's Prometheus metrics, or nothing."""


class Session:
    """A session is one user's way through a script.

    Its user's messages begin with three words of its own. Otherwise a script's second replay would
    find every prompt in the cache. Its system message stays shared, as it is among real users.
    """

    def __init__(self, script: Script, start: int, random: Random) -> None:
        self._exchanges = deque(script.exchanges)
        self._tag = " ".join(random.choices(WORDS, k=3))
        opening = (("system", script.system), ("assistant", script.greeting))
        self._history = [{"role": role, "content": text} for role, text in opening if text]
        for _ in range(start):
            self.advance("")

    @property
    def ended(self) -> bool:
        return not self._exchanges

    def turn(self, best_of: int, counts_hits: bool = False) -> ReplayedTurn:
        messages = [*self._history, self._asked()]
        return ReplayedTurn(messages, self._exchanges[0].reply, best_of, counts_hits)

    def advance(self, written: str) -> None:
        reply = self._exchanges[0].reply or written.strip() or "..."
        self._history += [self._asked(), {"role": "assistant", "content": reply}]
        self._exchanges.popleft()

    def _asked(self) -> Message:
        return {"role": "user", "content": f"{self._tag}: {self._exchanges[0].asked}"}


class Replay:
    """Each request in flight is one user, whose next turn follows the reply at once.

    A user who joins is part of the way through a conversation, so that even a short level has early
    and late turns in their true shares. When a conversation ends, that user begins another.
    """

    def __init__(
        self, scripts: Sequence[Script], sender: TurnSender, random: Random, best_of: int
    ) -> None:
        self.sender, self.best_of = sender, best_of
        self._scripts, self._random = scripts, random
        self._lengths = list(accumulate(len(script.exchanges) for script in scripts))
        self.reports_cached_tokens = self._counts_hits = False
        self._waiting: list[Session] = []
        self._turns = self._read = 0
        self._written = 0.0

    @property
    def input_tokens(self) -> int:
        return round(self._read / max(self._turns, 1))

    @property
    def output_tokens(self) -> int:
        return round(self._written / max(self._turns, 1))

    def with_one_reply(self) -> "Replay":
        replay = Replay(self._scripts, self.sender, self._random, 1)
        replay._counts_hits = True
        return replay

    def prompt(self) -> Session:
        if self._waiting:
            return self._waiting.pop()
        (script,) = self._random.choices(self._scripts, cum_weights=self._lengths)
        recorded = sum(1 for _ in takewhile(lambda each: each.reply, script.exchanges[:-1]))
        return Session(script, self._random.randint(0, recorded), self._random)

    async def send(
        self, prompt: Session, *, timeout: float, on_first_token: Callable[[], None]
    ) -> Answer:
        """A session whose turn fails or is cancelled is over."""
        turn = prompt.turn(self.best_of, self._counts_hits)
        answer, text = await self.sender.send(turn, timeout, on_first_token)
        self.reports_cached_tokens |= answer.cached_tokens is not None
        self._turns += 1
        self._read += answer.input_tokens
        self._written += answer.output_tokens
        prompt.advance(text)
        if prompt.ended:
            prompt = Session(self._random.choice(self._scripts), 0, self._random)
        self._waiting.append(prompt)
        return answer
