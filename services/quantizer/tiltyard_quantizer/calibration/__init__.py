"""Calibrated 4-bit: rounding that minimizes each layer's error on chat text."""

from typing import NamedTuple

Message = dict[str, str]

DEFAULT_TOKENS = 32_768


class Calibration(NamedTuple):
    name: str
    """Differs whenever the text does."""
    samples: list[str | list[Message]]
    tokens: int
    """The most that are used."""
