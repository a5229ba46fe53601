"""The readiness probe sends a real request: an engine can report healthy, then die on its first."""

from tiltyard_chassis.inference.engine_client import EngineClient, deadline, unreadable
from tiltyard_chassis.inference.errors import SEE_LOG, EngineError

READINESS_SECONDS = 120
"""A first request may have kernels to compile."""
MISSES = 3
"""An engine that misses this many health probes in a row is replaced."""
LONGEST_PAUSE = 600


def repair_pause(probe_seconds: float, repairs: int) -> float:
    """Returns the backoff after this many repairs that have not worked."""
    return min(probe_seconds * (1 << min(repairs, 10)), LONGEST_PAUSE)


async def probe_readiness(engines: EngineClient, url: str, model: str, *, classifies: bool) -> None:
    """Returns once the model has answered. A TransientError means that it may yet do so."""
    async with deadline(READINESS_SECONDS, model):
        if classifies:
            answered = bool(await engines.classify(url, {"model": model, "input": ["A"]}, model))
        else:
            # One token fits the smallest window. Its log-probability shows weights that give NaN.
            body = {"model": model, "prompt": [1], "max_tokens": 1, "logprobs": 0}
            choices = (await engines.complete(url, body, model)).choices or ()
            try:
                answered = any(choice.logprobs().token_logprobs for choice in choices)
            except ValueError as error:
                raise unreadable(model, error) from error
    if not answered:
        raise EngineError(f"The engine of {model} gave an empty answer.", SEE_LOG)
