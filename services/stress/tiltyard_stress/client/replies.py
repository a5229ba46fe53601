"""These functions read a completion or a chat completion, whole or streamed, from any server."""

import re
from codecs import BOM_UTF8
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from tiltyard_chassis.errors import TiltyardError
from tiltyard_chassis.inference.completions import error_message

_FAILED = {"error", "abort", "aborted", "cancelled", "canceled", "failed"}
_FAILED |= {"network_error", "insufficient_system_resource"}
_CUT_OFF = {"length", "max_tokens", "model_length"}
_CHECK_THE_LOG = "See the server's log."
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_STREAM_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:data|event|id|retry|error|):")
_ERROR_EVENT = re.compile(rb"^(?:error:|event: ?error\s*^data:)(.*)", re.MULTILINE)


class ReplyError(TiltyardError):
    """The server answered, but not with what was asked for."""


class DroppedError(ReplyError):
    def __init__(self) -> None:
        super().__init__(
            "The server dropped the connection before its reply ended.", _CHECK_THE_LOG
        )


class _Message(msgspec.Struct, gc=False):
    content: str | list[Any] | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    index: int | None = None
    text: str | None = None
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None

    @property
    def written(self) -> str:
        said = self.delta or self.message
        content = said.content if said else None
        if isinstance(content, list):
            return "".join(str(e.get("text") or "") for e in content if isinstance(e, dict))
        return content or self.text or ""

    @property
    def has_token(self) -> bool:
        """A role alone is no token, and reasoning is one."""
        said = self.delta or self.message or _Message()
        other = said.reasoning or said.reasoning_content or said.refusal or said.tool_calls
        return bool(self.text or said.content or other)


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None
    prompt_cache_hit_tokens: int | None = None
    """This is DeepSeek's name."""


class _Timings(msgspec.Struct, gc=False):
    cache_n: int | None = None
    """llama.cpp counts its cached tokens here."""


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Any = None
    kind: Any = msgspec.field(default=None, name="object")
    message: Any = None
    """Older vLLM and SGLang send an error as a `message` whose `object` is `error`."""


_DECODER = msgspec.json.Decoder(_Chunk)


class ServerReply(NamedTuple):
    texts: tuple[str, ...]
    """There is one for each choice. Reasoning is left out."""
    input_tokens: int | None
    output_tokens: int | None
    """This is the sum over the choices."""
    cached_tokens: int | None
    stopped: bool
    """Whether a choice ended by itself, and not at the token limit."""
    has_tokens: bool
    streamed: bool
    arrived: float = 0
    """When its last byte came, by `time.perf_counter`."""


def read_reply(body: bytes) -> ServerReply:
    """Decides by the body, since servers mislabel streams, and some ignore `stream`."""
    return read_stream(body) if _STREAM_START.match(body) else read_whole(body)


def read_whole(body: bytes) -> ServerReply:
    if body.lstrip()[:1] == b"<":
        raise ReplyError(
            "The server answered with HTML, not a completion.",
            "Give the address of the API, not of a web page or a login.",
        )
    try:
        whole = _DECODER.decode(body.removeprefix(BOM_UTF8))
    except _UNREADABLE:
        raise _not_a_completion() from None
    for place, choice in enumerate(whole.choices or ()):
        choice.index = place
    reply = _joined([whole], done=True, streamed=False)
    if not reply.texts:
        raise _not_a_completion()
    return reply


def read_stream(body: bytes) -> ServerReply:
    """Reads a whole stream at once, so nothing is decoded while other replies wait to be timed."""
    if b"error" in body and (event := _ERROR_EVENT.search(body)):
        raise _reported(error_in(event[1]))
    events, done = _events(body)
    try:
        chunks = _DECODER.decode_lines(events)
    except _UNREADABLE:
        raise _not_a_completion() if done else DroppedError() from None
    return _joined(chunks, done=done, streamed=True)


def holds_a_token(start: bytes) -> bool:
    """Says whether the start of a stream has a whole event with a token in it."""
    lines = start[: max(start.rfind(b"\n"), start.rfind(b"\r")) + 1]
    event = b""
    # One event at a time, since the rest of a large read need not be decoded yet.
    for line in lines.removeprefix(BOM_UTF8).splitlines():
        event = event + line[5:] if line[:5] == b"data:" else b""
        if event:
            with suppress(*_UNREADABLE):
                choices = _DECODER.decode(event).choices or ()
                # A reply of one token may have no text, if that is part of a character.
                if any(each.has_token or each.finish_reason == "length" for each in choices):
                    return True
                event = b""
    return False


def error_in(body: bytes) -> str:
    """Returns the words of an error's body."""
    try:
        return error_message(msgspec.json.decode(body))
    except _UNREADABLE:
        text = body.decode(errors="replace")
        return "an HTML page" if text.lstrip().startswith("<") else error_message(text)


def _events(body: bytes) -> tuple[bytes, bool]:
    """Returns the events' JSON, and whether `[DONE]` ended them. An event may span lines, and one
    that is no object, such as `data: ping`, only keeps the connection alive."""
    lines = body.removeprefix(BOM_UTF8).splitlines()
    events, before = list[bytes](), b""
    for line in lines:
        if line[:5] == b"data:":
            data = line[5:].strip()
            if data == b"[DONE]":
                return b"\n".join(events), True
            if data[:1] == b"{" or before:
                events.append(before := data)
        else:
            before = b""
    return b"\n".join(events), False


def _joined(chunks: list[_Chunk], *, done: bool, streamed: bool) -> ServerReply:
    pieces: dict[int, list[str]] = {}
    reasons: dict[int, str] = {}
    usage, cached, has_tokens = _Usage(), None, False
    for chunk in chunks:
        if chunk.error or chunk.kind == "error":
            raise _reported(error_message(chunk.error or chunk.message))
        if chunk.usage and chunk.usage.completion_tokens is not None:
            usage = chunk.usage
        if chunk.timings:
            cached = chunk.timings.cache_n
        for choice in chunk.choices or ():
            pieces.setdefault(choice.index or 0, []).append(choice.written)
            has_tokens = has_tokens or choice.has_token
            if choice.finish_reason:
                reasons[choice.index or 0] = reason = choice.finish_reason.lower()
                if reason in _FAILED:
                    raise ReplyError(f"The reply ended in `{reason}`.", _CHECK_THE_LOG)
    if not done and (not pieces or len(reasons) < len(pieces)):
        raise DroppedError
    details = usage.prompt_tokens_details or _PromptDetails()
    counts = (details.cached_tokens, usage.prompt_cache_hit_tokens, cached)
    return ServerReply(
        texts=tuple("".join(pieces[index]) for index in sorted(pieces)),
        input_tokens=usage.prompt_tokens,
        output_tokens=usage.completion_tokens,
        cached_tokens=next((count for count in counts if count is not None), None),
        stopped=not _CUT_OFF.issuperset(reasons.values()),
        has_tokens=has_tokens,
        streamed=streamed,
    )


def _reported(words: str) -> ReplyError:
    return ReplyError(f"The server reported an error: {words}", _CHECK_THE_LOG)


def _not_a_completion() -> ReplyError:
    return ReplyError(
        "The server's answer is not a completion.",
        "Check that the address is that of an OpenAI-compatible API.",
    )
