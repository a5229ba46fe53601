"""Servers differ in the fields that they take. This module finds the most exact set that works."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from tiltyard_stress.client.replies import ReplyError, ServerReply
from tiltyard_stress.standalone.server import RequestRejectedError, Server


class NoUsageError(ReplyError):
    def __init__(self) -> None:
        super().__init__(
            "The server reports no `usage`, so the length of its replies cannot be checked.",
            "Profile a server that counts tokens.",
        )


class Dialect(NamedTuple):
    stream: bool = True
    stream_options: bool = True
    ignore_eos: bool = True
    limit_field: str = "max_tokens"

    def fields(self, server: Server, output_tokens: int, best_of: int) -> dict[str, object]:
        """Returns all of a request but its prompt."""
        fields = {"model": server.model, self.limit_field: output_tokens, "n": best_of}
        # A chat route samples as its users get it, but a greedy default would refuse n > 1.
        if best_of > 1 or server.route.api == "completions":
            fields["temperature"] = 1.0
        if self.stream:
            fields["stream"] = True
        if self.stream_options:
            fields["stream_options"] = {"include_usage": True}
        if self.ignore_eos:
            fields["ignore_eos"] = True
        return fields

    def renamed_for(self, error: RequestRejectedError) -> "Dialect":
        """OpenAI's newer models refuse `max_tokens`, and name the field that replaces it."""
        renamed = "max_completion_tokens" in error.cause and "supported" in error.cause
        return self._replace(limit_field="max_completion_tokens") if renamed else self


DIALECTS = tuple(
    Dialect(stream, options, ignore_eos)
    for ignore_eos in (True, False)
    for stream, options in ((True, True), (True, False), (False, False))
)


async def find_dialect(attempt: Callable[[Dialect], Awaitable[object]]) -> None:
    """Makes the attempt in each dialect until one works, or raises the simplest one's error."""
    failure: Exception = NoUsageError()
    for dialect in DIALECTS:
        # One transient error must not rule out a good dialect.
        for _ in range(2):
            try:
                await attempt(dialect)
                return
            except RequestRejectedError as error:
                failure, dialect = error, dialect.renamed_for(error)
            except NoUsageError as error:
                # Older servers count tokens only in a whole answer.
                if not dialect.stream:
                    raise
                failure = error
                break
    raise failure


def check_choices(reply: ServerReply, best_of: int) -> None:
    if len(reply.texts) != best_of:
        raise ReplyError(
            f"The server was asked for n={best_of} replies and wrote {len(reply.texts)}.",
            "If it ignores `n`, measure it with --best-of 1.",
        )


def counted(reply: ServerReply, best_of: int) -> tuple[int, int]:
    """Returns the tokens read and written, as the server counted them."""
    check_choices(reply, best_of)
    if reply.input_tokens is None or reply.output_tokens is None:
        raise NoUsageError
    return reply.input_tokens, reply.output_tokens
