"""Tokenizes word by word and remembers each, where that gives the tokenizer's own result.

People use the same few thousand words, and looking one up is ten times as fast as tokenizing it.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Self

from tokenizers import Tokenizer

from tiltyard_chassis.chat.seams import SEAM, TRIALS, stays_within_seams

_LEAD = "a"
"""Stands before a later word, so that the tokenizer does not take that for a text's start."""
_REMEMBERED_CHARACTERS = 500_000


class Words:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lead = len(tokenizer.encode(_LEAD, add_special_tokens=False))
        whole = tokenizer.encode(_LEAD)
        start = whole.sequence_ids.index(0)
        self._opening, self._closing = whole.ids[:start], whole.ids[start + self._lead :]
        self._forget()

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self | None:
        """None for a tokenizer that needs to see the whole text."""
        spells = len(tokenizer.encode(_LEAD, add_special_tokens=False)) > 0
        if not (spells and stays_within_seams(tokenizer)):
            return None
        words = cls(tokenizer)
        truth = [each.ids for each in tokenizer.encode_batch_fast(TRIALS)]
        return words if words.encode(TRIALS, framed=True) == truth else None

    def encode(self, texts: Sequence[str], *, framed: bool) -> list[list[int]]:
        if self._characters > _REMEMBERED_CHARACTERS:
            self._forget()
        # Another thread may forget them meanwhile.
        firsts, laters = self._firsts, self._laters
        split = [SEAM.split(text) for text in texts]
        self._learn(firsts, {words[0] for words in split}, "", 0)
        self._learn(laters, {*chain(*(words[1:] for words in split))}, f"{_LEAD} ", self._lead)
        opening, closing = (self._opening, self._closing) if framed else ((), ())
        return [
            [
                *opening,
                *firsts[first],
                *chain.from_iterable(map(laters.__getitem__, rest)),
                *closing,
            ]
            for first, *rest in split
        ]

    def _learn(self, known: dict[str, list[int]], words: set[str], lead: str, skip: int) -> None:
        if new := list(words.difference(known)):
            batch = [lead + word for word in new]
            encoded = self._tokenizer.encode_batch_fast(batch, add_special_tokens=False)
            known.update(zip(new, (each.ids[skip:] for each in encoded), strict=True))
            self._characters += sum(map(len, new))

    def _forget(self) -> None:
        self._firsts: dict[str, list[int]] = {}
        self._laters: dict[str, list[int]] = {}
        self._characters = 0
