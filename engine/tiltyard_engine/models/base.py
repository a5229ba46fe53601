"""The scheduler runs any model that has this interface."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Tokens = NDArray[np.int64]
Shapes = Mapping[str, tuple[int, int]]
"""These are the outputs and inputs of linear layers, by their names in the checkpoint."""


class LowRank(NamedTuple):
    """An adapter adds `x @ a.T @ b.T` to a linear layer's output. Its scale is part of `b`."""

    a: Floats
    b: Floats


@dataclass(frozen=True, eq=False)
class Adapter:
    layers: Mapping[str, LowRank]


class KVCache(Protocol):
    """A KV cache holds one request: first its prompt, then a row for each choice."""

    def select(self, rows: Sequence[int]) -> None:
        """Keeps only these rows. After the prefill there is one, and `[0] * n` forks it into n."""


CacheT = TypeVar("CacheT", bound=KVCache)


class ModelInput(NamedTuple, Generic[CacheT]):
    cache: CacheT
    tokens: Tokens
    """The shape is `[1, length]` for a prefill chunk, and `[rows, 1]` for a decode step."""
    adapter: Adapter | None = None
    """It is the same for all inputs of one cache."""
    every_position: bool = False
    """A prefill chunk then gives a row of logits for each of its tokens."""


class Model(Protocol[CacheT]):
    prefill_chunk: int
    """One input holds at most this many tokens of a prompt."""
    vocab_size: int
    linear_shapes: Shapes
    """An adapter may change any of these layers."""

    def new_cache(self) -> CacheT: ...

    def forward(self, inputs: Sequence[ModelInput[CacheT]]) -> list[Floats]:
        """Returns `[rows, outputs]` logits for each input: of the next token, or of each class."""
