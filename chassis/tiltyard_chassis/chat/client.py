"""Requests to submissions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from tiltyard_chassis.chat.completions import Completion
from tiltyard_schemas import ChatReply, ChatRequest
from tiltyard_schemas.events.stages import Role

Messages = Sequence[Mapping[str, str]]


class Trial:
    """A profile's requests: the submission's whole request, at its own limits."""

    input_tokens: int
    output_tokens: int
    best_of: int

    def prompt(self) -> list[int]:
        """Exactly `input_tokens` tokens, distinct from the first."""
        raise NotImplementedError

    async def send(
        self, prompt: list[int], *, timeout: float, on_first_token: Callable[[], None]
    ) -> None:
        """Raises unless every reply has exactly `output_tokens` tokens."""
        raise NotImplementedError


class Chat:
    def __init__(self, context: Any) -> None:
        self._context = context

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None: ...

    async def turn(
        self,
        name: str,
        request: ChatRequest,
        *,
        role: Role = "serving",
        timeout: float | None = None,
        seed: int | None = None,
    ) -> ChatReply:
        raise NotImplementedError

    async def score(
        self,
        name: str,
        texts: Sequence[str],
        *,
        role: Role = "serving",
        timeout: float | None = None,
    ) -> list[float]:
        raise NotImplementedError

    async def classify(
        self,
        name: str,
        texts: Sequence[str],
        *,
        role: Role = "serving",
        timeout: float | None = None,
    ) -> list[dict[str, float]]:
        raise NotImplementedError

    async def complete(
        self,
        name: str,
        prompt: str | Messages,
        *,
        max_tokens: int,
        top_logprobs: int = 0,
        template_arguments: Mapping[str, Any] | None = None,
        role: Role = "serving",
        timeout: float | None = None,
    ) -> Completion:
        raise NotImplementedError

    async def exercise(
        self, name: str, *, role: Role = "serving", timeout: float | None = None
    ) -> None:
        raise NotImplementedError

    async def trial(self, name: str, *, role: Role = "profiler") -> Trial:
        raise NotImplementedError


async def prove(url: str, model: str, *, classifies: bool, timeout: float) -> None:
    raise NotImplementedError
