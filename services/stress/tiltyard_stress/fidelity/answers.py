"""This module asks an engine what it predicts at each position of a prompt."""

from typing import Any

import msgspec
import numpy as np

from tiltyard_chassis.fidelity import ENGINE_TOP, UnmeasurableError
from tiltyard_chassis.fidelity.predictions import Predictions
from tiltyard_chassis.inference.completions import Choice
from tiltyard_chassis.inference.engine_client import unreadable

Position = list[tuple[int, float]]
"""These are the likeliest tokens with their log-probabilities, the likeliest first."""


class _Entry(msgspec.Struct, gc=False):
    logprob: float


def request(sequence: list[int]) -> dict[str, Any]:
    return {
        "prompt": sequence,
        "prompt_logprobs": ENGINE_TOP,
        **{"n": 1, "max_tokens": 1, "temperature": 0},
    }


def positions(choice: Choice, sequence: list[int], name: str) -> list[Position]:
    """Returns an entry for each token after the first."""
    try:
        given = msgspec.json.decode(
            choice.raw_prompt_logprobs, type=list[dict[int, _Entry] | None] | None
        )
        if given is None:
            raise no_prompt_logprobs("it ignored the field")
        if len(given) != len(sequence):
            raise ValueError(f"it scored {len(given)} of {len(sequence)} tokens")
        if any(len(each or ()) < ENGINE_TOP for each in given[1:]):
            raise no_prompt_logprobs(f"it gave fewer than {ENGINE_TOP} for a token")
    except ValueError as error:
        raise unreadable(name, error) from error
    # The prompt's own token is listed too, even if it is not among the likeliest.
    pairs = ([(token, entry.logprob) for token, entry in each.items()] for each in given if each)
    return [sorted(each, key=lambda pair: (-pair[1], pair[0]))[:ENGINE_TOP] for each in pairs]


def predictions(sequences: list[list[int]], every: list[Position]) -> Predictions:
    table = np.array(every)
    return Predictions(sequences, table[..., 0].astype(np.int32), table[..., 1].astype(np.float32))


def no_prompt_logprobs(detail: str) -> UnmeasurableError:
    return UnmeasurableError(
        f"Its engine does not report prompt_logprobs ({detail}).",
        f"Redeploy it on an engine that allows {ENGINE_TOP}, and rerun the fidelity stage.",
    )
