"""A request runs as a generator that yields the model's next input and is sent the logits."""

from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from tiltyard_engine.generation.choices import ChoiceGenerator, TokenDelta
from tiltyard_engine.generation.sampling import Ranked, ranked_logprobs
from tiltyard_engine.models.base import Adapter, Floats, KVCache, Model, ModelInput
from tiltyard_engine.models.loading import ServedModel
from tiltyard_engine.requests import CompletionBody

Steps = Generator[ModelInput[Any], Floats, None]

_SCORED_CHUNK = 256


def complete(
    served: ServedModel,
    adapter: Adapter | None,
    prompt: list[int],
    body: CompletionBody,
    prompt_logprobs: list[Ranked],
    emit: Callable[[list[TokenDelta]], None],
) -> Steps:
    """Prefills the prompt once, then decodes all its choices as one batch.

    If the request asks, `prompt_logprobs` gains an entry for each token after the prompt's first.
    """
    cache = served.model.new_cache()
    if body.prompt_logprobs is None:
        logits = yield from _prefill(served.model, adapter, cache, prompt)
    else:
        # A chunk's logits have a row for each token, so it must be short.
        size = min(served.model.prefill_chunk, _SCORED_CHUNK)
        for first in range(0, len(prompt), size):
            chunk = np.array([prompt[first : first + size]])
            logits = yield ModelInput(cache, chunk, adapter, every_position=True)
            following = zip(logits, prompt[first + 1 :], strict=False)
            prompt_logprobs += (ranked_logprobs(*each, body.prompt_logprobs) for each in following)
        logits = logits[-1:]
    choices = [ChoiceGenerator(index, prompt, body, served) for index in range(body.n)]
    rows = [0] * body.n
    while True:
        emit([choice.step(logits[row]) for choice, row in zip(choices, rows, strict=True)])
        running = [row for each, row in zip(choices, rows, strict=True) if not each.finish_reason]
        choices = [choice for choice in choices if not choice.finish_reason]
        if not choices:
            return
        if len(running) < len(rows) or len(choices[0].tokens) == 1:
            cache.select(running)
        rows = list(range(len(choices)))
        logits = yield ModelInput(
            cache, np.array([choice.tokens[-1:] for choice in choices]), adapter
        )


def classify(
    served: ServedModel,
    adapter: Adapter | None,
    prompts: list[list[int]],
    emit: Callable[[Floats], None],
) -> Steps:
    for prompt in prompts:
        logits = yield from _prefill(served.model, adapter, served.model.new_cache(), prompt)
        emit(logits[0])


def _prefill(
    model: Model[Any], adapter: Adapter | None, cache: KVCache, prompt: list[int]
) -> Generator[ModelInput[Any], Floats, Floats]:
    for first in range(0, len(prompt), model.prefill_chunk):
        chunk = np.array([prompt[first : first + model.prefill_chunk]])
        logits = yield ModelInput(cache, chunk, adapter)
    return logits
