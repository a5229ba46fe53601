"""Predictions are a model's likeliest next tokens at each position of some conversations."""

from io import BytesIO
from itertools import accumulate, pairwise
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from tiltyard_chassis.store import Store


class Predictions(NamedTuple):
    sequences: list[list[int]]
    tokens: NDArray[np.int32]
    """There is a row for each token of each sequence but its last. The likeliest comes first."""
    logprobs: NDArray[np.float32]

    def cut(self, length: int) -> "Predictions":
        """Keeps each sequence's first tokens, whose predictions do not depend on the rest."""
        kept = np.concatenate([np.arange(1, len(each)) < length for each in self.sequences])
        sequences = [each[:length] for each in self.sequences]
        return Predictions(sequences, self.tokens[kept], self.logprobs[kept])

    def to_bytes(self) -> bytes:
        lengths, text = list(map(len, self.sequences)), np.concatenate(self.sequences)
        file = BytesIO()
        np.savez(file, lengths=lengths, text=text, tokens=self.tokens, logprobs=self.logprobs)
        return file.getvalue()


def stored_predictions(store: Store, key: str) -> Predictions | None:
    """Returns None if the file is missing, or does not match its own checksums."""
    try:
        with np.load(BytesIO(store.read(key) or b""), allow_pickle=False) as file:
            text, edges = file["text"].tolist(), accumulate(file["lengths"].tolist(), initial=0)
            sequences = [text[start:stop] for start, stop in pairwise(edges)]
            return Predictions(sequences, file["tokens"], file["logprobs"])
    except (BadZipFile, EOFError, KeyError, ValueError):
        return None


def repeated_tokens(sequence: list[int], earlier: list[list[int]]) -> int:
    """Counts the first tokens that an earlier sequence also begins with, such as a system turn."""

    def shared(other: list[int]) -> int:
        differing = (
            n for n, pair in enumerate(zip(sequence, other, strict=False)) if pair[0] != pair[1]
        )
        return next(differing, min(len(sequence), len(other)))

    return max(map(shared, earlier), default=0)
