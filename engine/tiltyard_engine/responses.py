"""These functions build response bodies in vLLM's JSON shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tiltyard_engine.generation.choices import TokenDelta
from tiltyard_engine.generation.sampling import Ranked, log_softmax
from tiltyard_engine.models.base import Floats
from tiltyard_engine.models.loading import ServedModel
from tiltyard_engine.requests import CompletionBody


def choice(
    deltas: Sequence[TokenDelta], body: CompletionBody, served: ServedModel
) -> dict[str, Any]:
    """Builds one entry of `choices`, for a whole response or for one chunk of a stream."""

    def name(token: int) -> str:
        if body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return str(served.tokenizer.decode([token], skip_special_tokens=False))

    def by_name(logprobs: dict[int, float]) -> dict[str, float]:
        # Where two tokens read the same, the likelier one comes last, and stays.
        return {
            name(token): logprobs[token] for token in sorted(logprobs, key=logprobs.__getitem__)
        }

    logprobs = None
    if body.logprobs is not None:
        logprobs = {
            "tokens": [name(delta.token) for delta in deltas],
            "token_logprobs": [delta.logprobs[delta.token] for delta in deltas],
            "top_logprobs": [by_name(delta.logprobs) for delta in deltas],
        }
    return {
        "index": deltas[0].index,
        "text": "".join(delta.text for delta in deltas),
        "logprobs": logprobs,
        "finish_reason": deltas[-1].finish_reason,
    }


def prompt_logprobs(positions: Sequence[Ranked], served: ServedModel) -> list[Any]:
    """The prompt's first token has none, since nothing predicts it."""

    def entry(token: int, logprob: float, rank: int) -> dict[str, Any]:
        text = served.tokenizer.decode([token], skip_special_tokens=False)
        return {"logprob": logprob, "rank": rank, "decoded_token": text}

    return [None, *({t: entry(t, *found) for t, found in each.items()} for each in positions)]


def usage(prompt_tokens: int, completion_tokens: int) -> dict[str, int]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def classification(
    index: int, logits: Floats, served: ServedModel, *, activate: bool
) -> dict[str, Any]:
    problem = served.config.get("problem_type")
    if not activate or problem == "regression":
        values = logits
    elif len(logits) == 1 or problem == "multi_label_classification":
        values = np.exp(-np.logaddexp(0, -logits))
    else:
        values = np.exp(log_softmax(logits))
    best = int(values.argmax())
    return {
        "index": index,
        "label": served.config.get("id2label", {}).get(str(best), f"LABEL_{best}"),
        "probs": values.tolist(),
        "num_classes": len(values),
    }


def error(message: str, status: int) -> dict[str, Any]:
    return {"error": {"message": message, "code": status}}
