"""This module parses the answers of `/v1/completions`, whole or as server-sent events."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec


class CompletionError(ValueError):
    """The body is no completion. `reported` holds the server's own error, if it sent one."""

    def __init__(self, reported: str | None = None) -> None:
        super().__init__(reported or "it is not a completion")
        self.reported = reported


class Logprobs(msgspec.Struct):
    tokens: list[str]
    token_logprobs: list[float]


class _TopLogprobs(msgspec.Struct):
    top_logprobs: list[dict[str, float]] = []


class Choice(msgspec.Struct, gc=False):
    index: int = 0
    text: str | None = None
    finish_reason: str | None = None
    raw_logprobs: msgspec.Raw = msgspec.field(default=msgspec.Raw(b"null"), name="logprobs")
    """These are most of an answer's bytes, so they are parsed only on demand."""
    raw_prompt_logprobs: msgspec.Raw = msgspec.field(
        default=msgspec.Raw(b"null"), name="prompt_logprobs"
    )

    def logprobs(self) -> Logprobs:
        """Raises ValueError if there are none, or if one is NaN."""
        return msgspec.json.decode(self.raw_logprobs, type=Logprobs)

    def top_logprobs(self) -> list[dict[str, float]]:
        return msgspec.json.decode(self.raw_logprobs, type=_TopLogprobs).top_logprobs


class TokenUsage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Chunk(msgspec.Struct, gc=False):
    """A chunk is a whole answer, or one event of a stream."""

    choices: list[Choice] | None = None
    usage: TokenUsage | None = None
    error: object = None


@dataclass(frozen=True, slots=True)
class Completion:
    """A completion is one generated text, with its tokens' log-probabilities."""

    text: str
    finish_reason: str
    tokens: tuple[str, ...] = ()
    logprobs: tuple[float, ...] = ()
    top_logprobs: tuple[Mapping[str, float], ...] = ()
    """Each position has its likeliest tokens, by their text."""


_DECODER = msgspec.json.Decoder(Chunk)


def parse_whole(body: bytes) -> Chunk:
    try:
        return _unless_error(_DECODER.decode(body))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise CompletionError from None


def parse_events(lines: bytes) -> tuple[list[Chunk], bool]:
    """Returns the chunks in whole lines of a stream, and whether `[DONE]` ended them."""
    events = [line[5:] for line in lines.splitlines() if line[:5] == b"data:"]
    done = bool(events) and events[-1].strip() == b"[DONE]"
    try:
        chunks = _DECODER.decode_lines(b"\n".join(events[:-1] if done else events))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise CompletionError from None
    return [_unless_error(chunk) for chunk in chunks], done


def _unless_error(chunk: Chunk) -> Chunk:
    if chunk.error:
        raise CompletionError(error_message(chunk.error))
    return chunk


def error_message(error: object) -> str:
    """Finds the message in an error body, in the shapes that OpenAI, vLLM and FastAPI use."""
    while isinstance(error, dict):
        inner = next(filter(None, map(error.get, ("error", "message", "detail"))), None)
        if inner is None:
            break
        error = inner
    return " ".join(str(error).split())
