"""Sampling follows vLLM's order: penalties, temperature, min_p, top_k, top_p."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from tiltyard_engine.models.base import Floats, Tokens
from tiltyard_engine.requests import CompletionBody

Ranked = dict[int, tuple[float, int]]


def distribution(
    logits: Floats,
    body: CompletionBody,
    prompt: Sequence[int],
    generated: Sequence[int],
    banned: Collection[int] = (),
) -> tuple[Tokens, NDArray[np.float64]]:
    """Returns the candidate tokens and their probabilities.

    The repetition penalty counts the prompt's tokens too, and the other two do not.
    """
    scores = logits.astype(np.float64)
    scores[[token for token in banned if 0 <= token < len(scores)]] = -np.inf
    if (penalty := body.repetition_penalty) != 1:
        seen = np.unique([*prompt, *generated])
        scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
    if generated and (body.presence_penalty or body.frequency_penalty):
        seen, counts = np.unique(generated, return_counts=True)
        scores[seen] -= body.presence_penalty + body.frequency_penalty * counts
    if body.temperature == 0:
        return np.array([scores.argmax()]), np.ones(1)

    tokens = top_tokens(scores, body.top_k) if body.top_k > 0 else np.arange(len(scores))
    weights = np.exp((scores[tokens] - scores.max()) / body.temperature)
    weights[weights < body.min_p] = 0
    if body.top_p < 1:
        order = np.argsort(-weights)
        reached = np.cumsum(weights[order])
        weights[order[np.searchsorted(reached, body.top_p * reached[-1]) + 1 :]] = 0
    return tokens, weights / weights.sum()


def top_tokens(scores: NDArray[np.floating], count: int) -> Tokens:
    """Returns the tokens with the highest scores, highest first."""
    count = min(count, len(scores))
    tokens = np.argpartition(scores, -count)[-count:]
    return tokens[np.argsort(-scores[tokens])]


def ranked_logprobs(logits: Floats, token: int, count: int) -> Ranked:
    """Returns the log-probability and rank of `token`, and of the `count` likeliest tokens."""
    logprobs = np.maximum(log_softmax(logits), -9999.0)
    ranks = {token: int((logprobs >= logprobs[token]).sum())}
    if count:
        ranks |= {each: n + 1 for n, each in enumerate(top_tokens(logprobs, count).tolist())}
    return {each: (float(logprobs[each]), rank) for each, rank in ranks.items()}


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max()
    result: Floats = shifted - np.log(np.exp(shifted).sum())
    return result
