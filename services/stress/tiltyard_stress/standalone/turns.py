"""This module sends a replay's turns to a standalone server, whose tokenizer is not available."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.files.conversations import Message
from tiltyard_chassis.prompting.conversation import messages_of, parts_of_messages
from tiltyard_chassis.prompting.estimates import MessagesLayout
from tiltyard_chassis.prompting.truncation import fit
from tiltyard_chassis.runtime.clock import Clock
from tiltyard_stress.conversations.replay import ReplayedTurn
from tiltyard_stress.conversations.scripts import Script, Scripts
from tiltyard_stress.profiling.workload import Answer
from tiltyard_stress.standalone.dialects import Dialect, counted, find_dialect
from tiltyard_stress.standalone.server import Server
from tiltyard_stress.standalone.workload import negotiate

_NAMES = {"system": "", "user": "User: ", "assistant": "Bot: "}
_SAFE_SHARE = 0.85
"""Tokens are estimated, so conversations keep to this share of the server's context."""
_LEAST_WRITTEN = 0.9
_FRAME_TOKENS = 10
"""This allows for a message's frame in the chat template, and for its session's words."""


@dataclass
class StandaloneTurns:
    """With `input_tokens`, a history is truncated here, as an app in front of an engine would."""

    server: Server
    output_tokens: int
    input_tokens: int | None = None
    truncation_step: int | None = None
    metrics_server: Server | None = None
    streams: bool = True
    _dialect: Dialect = field(default_factory=Dialect)
    _layout: MessagesLayout = field(default_factory=MessagesLayout)
    _shortened: int = 0
    _asked: int = 0
    _written: int = 0

    async def negotiate(self, clock: Clock, timeout: float, best_of: int) -> None:
        greeting = ReplayedTurn([{"role": "user", "content": "Hello!"}], "Hello there!", best_of)

        async def attempt(dialect: Dialect) -> None:
            self._dialect = dialect
            await self.send(greeting, timeout, lambda: None)

        await negotiate(self.server, partial(find_dialect, attempt), clock, timeout)

    def fitting(self, given: Scripts) -> list[Script]:
        """Ends each script before it outgrows the server's context, if nothing will truncate it."""
        if self.input_tokens or not (window := self.server.window):
            return list(given.scripts)
        scripts = [self._within(script, _SAFE_SHARE * window) for script in given.scripts]
        self._shortened = sum(new != old for new, old in zip(scripts, given.scripts, strict=True))
        if not any(script.exchanges for script in scripts):
            raise BadInputError(
                f"No conversation of {given.source} fits the server's context of {window} tokens.",
                "Truncate them with --input-tokens, or lower --output-tokens.",
            )
        return [script for script in scripts if script.exchanges]

    def notes(self) -> Iterator[str]:
        if self._shortened:
            yield (
                f"{self._shortened} conversations end early: they outgrow the server's context "
                f"of {self.server.window} tokens. With --input-tokens they are truncated and go on."
            )
        if not self._dialect.ignore_eos:
            yield "The server takes no ignore_eos, so replies may be shorter than recorded."
        elif self._written < _LEAST_WRITTEN * self._asked:
            yield (
                f"Replies ended early, at {self._written / self._asked:.0%} of their recorded "
                "length. The server does not heed ignore_eos, or has stopping words of its own."
            )

    async def send(
        self, turn: ReplayedTurn, timeout: float, on_first_token: Callable[[], None]
    ) -> tuple[Answer, str]:
        dialect, tokens = self._dialect, self._reply_tokens(turn.recorded_reply)
        if turn.recorded_reply is None:
            dialect = dialect._replace(ignore_eos=False)
        request = dialect.fields(self.server, tokens, turn.best_of)
        if turn.counts_hits and self.metrics_server:
            request["best_of"] = 1
        messages = self._truncated(turn.messages)
        if self.server.route.api == "chat":
            request["messages"] = _opened_by_the_user(messages)
        else:
            lines = (f"{_NAMES[each['role']]}{each['content']}\n" for each in messages)
            request["prompt"] = "".join(lines) + "Bot:"
            if not dialect.ignore_eos:
                request["stop"] = ["\nUser:"]
        fixed = tokens * turn.best_of if dialect.ignore_eos else 0
        body = json.dumps(request).encode()
        reply = await self.server.complete(body, timeout, on_first_token, fixed)
        _, written = counted(reply, turn.best_of)
        if fixed:
            self._asked, self._written = self._asked + fixed, self._written + written
        self.streams = reply.streamed
        return Answer.of(reply), reply.texts[0]

    async def metrics(self, timeout: float) -> bytes:
        return await (self.metrics_server or self.server).metrics(timeout)

    def _reply_tokens(self, recorded: str | None) -> int:
        wanted = self._layout.tokenizer.cached_count(recorded) if recorded else self.output_tokens
        return min(wanted, self.output_tokens)

    def _truncated(self, messages: list[Message]) -> list[Message]:
        if not self.input_tokens:
            return messages
        parts, step = parts_of_messages(messages), self.truncation_step
        kept = fit(parts, self._layout, self.input_tokens, whole_turns=True, step=step)
        messages = messages_of(kept.parts)
        # Many chat templates refuse a history that begins with a reply.
        first = next((n for n, each in enumerate(messages) if each["role"] == "user"), 0)
        return [e for n, e in enumerate(messages) if n >= first or e["role"] == "system"]

    def _within(self, script: Script, room: float) -> Script:
        count = self._layout.tokenizer.cached_count
        room -= count(script.system) + count(script.greeting) + 4 * _FRAME_TOKENS
        sizes = accumulate(
            count(asked) + (count(reply) if reply else self.output_tokens) + 2 * _FRAME_TOKENS
            for asked, reply in script.exchanges
        )
        return script._replace(exchanges=script.exchanges[: sum(size <= room for size in sizes)])


def _opened_by_the_user(messages: list[Message]) -> list[Message]:
    """Puts a word of the user's before a greeting, for templates that demand strict turns."""
    first = next((n for n, each in enumerate(messages) if each["role"] != "system"), None)
    if first is None or messages[first]["role"] == "user":
        return messages
    return [*messages[:first], {"role": "user", "content": "Hello"}, *messages[first:]]
