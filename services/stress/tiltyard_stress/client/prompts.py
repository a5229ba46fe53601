"""These prompts have an exact length and distinct starts, so a prefix cache cannot help."""

from collections.abc import Sequence
from itertools import count
from random import Random

# Each is one token in the usual tokenizers, with a space before it.
WORDS = """
about above across after again against air all almost alone along also always among animal answer
area around ask away back bad base bear beauty bed before begin behind best better big bird black
blue board boat body book both box boy bring build busy call came car care carry case cause center
change check child city class clear close cold color come common cook country course cover cross
cry cut dark day deep dog door down draw dream drive dry during each early earth east eat end enough
even ever every eye face fact fall family far farm fast father feel few field fill final find fine
fire first fish five fly follow food foot force form four free friend front full game girl give gold
good great green ground group grow half hand happy hard head hear heat heavy help high hill hold
home horse hot hour house idea island just keep kind king know land large last late laugh lead learn
leave letter life light line list listen little live long look love low main make man map mark mean
mind money moon more morning mother move music name near need never new next night north note number
ocean often old open order other page paper part pass people picture piece place plan plant play
point power press pull question quick rain reach read ready real red rest ride right river road rock
room round rule run same school sea second ship short show side simple sing sleep slow small snow
song sound south space stand star start stay step stone stop story street strong study sun table
talk tell test think time town travel tree true turn under voice wait walk warm watch water week
west white wind window winter wood word work world write year young
""".split()  # noqa: SIM905

# A prime, so that a first token and the run after it all but never come round together.
_STARTS = 65_521
_SHUFFLED = 8


class Prompts:
    """A prompt is a run of token ids. No first one repeats until all have been first."""

    def __init__(self, pieces: Sequence[bytes], length: int, random: Random) -> None:
        self._firsts = random.sample(pieces, len(pieces))
        self._pool = random.choices(pieces, k=_STARTS + length)
        self._length = length
        self._numbers = count()

    def next(self) -> list[bytes]:
        number = next(self._numbers)
        # Slicing a pool takes microseconds; drawing each token would cost more than the request.
        start = number * self._length % _STARTS
        first = self._firsts[number % len(self._firsts)]
        return [first, *self._pool[start : start + self._length - 1]]


class WordPrompts:
    """Every prompt is the same words in another order, so that any tokenizer counts them alike."""

    def __init__(self, words: Sequence[bytes], random: Random) -> None:
        self._words, self._random = list(words), random

    def next(self) -> list[bytes]:
        words = self._words
        if len(words) < _SHUFFLED:
            return [word.encode() for word in self._random.choices(WORDS, k=len(words))]
        for place in range(_SHUFFLED):
            other = self._random.randrange(place, len(words))
            words[place], words[other] = words[other], words[place]
        return words.copy()
