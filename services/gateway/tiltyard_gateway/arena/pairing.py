"""Who meets in the next battle, and which arm of an experiment a user gets."""

from collections.abc import Mapping, Sequence
from hashlib import blake2b
from random import Random

from tiltyard_schemas.events.ratings import Rated

MOST_FAVOURED = 20.0
"""No model's weight is more than this many times another's, so that all keep meeting."""


def weights(ratings: Mapping[str, Rated | None]) -> dict[str, float]:
    """Each model's claim on a battle: the variance of its rating. No rating is the most claim."""
    variances = {
        model: max(rating.standard_error, 0.01) ** 2 for model, rating in ratings.items() if rating
    }
    most = MOST_FAVOURED * min(variances.values(), default=1.0)
    return {model: min(variances.get(model, most), most) for model in ratings}


def pick_pair(
    claims: Mapping[str, float], random: Random, including: str | None = None
) -> tuple[str, str]:
    """Two different models, in random order."""
    first = including or random.choices(list(claims), list(claims.values()))[0]
    others = [model for model in claims if model != first]
    second = random.choices(others, [claims[model] for model in others])[0]
    return (first, second) if random.random() < 0.5 else (second, first)


def pick_group(groups: Mapping[str, Sequence[str]], random: Random) -> str:
    """A group gets battles in proportion to its models."""
    return random.choices(list(groups), [len(models) for models in groups.values()])[0]


def arm_of(experiment: str, arms: Sequence[str], user: str) -> str:
    """The same on every gateway and at any time, and independent from experiment to experiment."""
    digest = blake2b(f"{experiment}\n{user}".encode(errors="replace"), digest_size=8).digest()
    return arms[int.from_bytes(digest) % len(arms)]
