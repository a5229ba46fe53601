"""This module picks the next battle's models."""

from collections.abc import Mapping, Sequence
from math import hypot
from random import Random
from statistics import NormalDist

from tiltyard_schemas.events.judged import CombinedRating
from tiltyard_schemas.events.ratings import Rated, Rating

MAX_WEIGHT_RATIO = 20.0
"""No model's weight is more than this many times another's, so that all keep getting battles."""
ALSO_RAN = 0.25
"""A model that cannot be the best has this share of the weight that it would have as the best."""


def next_pair(
    ratings: Mapping[str, Rated | None],
    combined: Mapping[str, CombinedRating],
    random: Random,
    including: str | None = None,
) -> tuple[str, str]:
    """Draws two different models of these, in random order.

    A model that votes have not placed meets one that they have, since no other can place it.
    """
    people = {model: rating and rating.by_people for model, rating in ratings.items()}
    # Simulated votes make nothing certain or connected, unless they are all that there is.
    votes: Mapping[str, Rating | None] = people if any(people.values()) else ratings
    combined = {model: combined[model] for model in votes if model in combined}
    weights = battle_weights(votes, combined)
    first = including or random.choices(list(weights), list(weights.values()))[0]

    placed = [model for model, rating in votes.items() if rating and not rating.flag]
    among = placed if placed and first not in placed else weights
    rivals = [model for model in among if model != first]
    odds = [weights[e] * _closeness(combined.get(first), combined.get(e)) for e in rivals]
    second = random.choices(rivals, odds)[0]
    return (first, second) if random.random() < 0.5 else (second, first)


def battle_weights(
    votes: Mapping[str, Rating | None], combined: Mapping[str, CombinedRating]
) -> dict[str, float]:
    """Weights each model by its rating's variance, and with a judge also by its chance to be best.

    An unrated model and a disconnected one get the highest weight.
    """
    wanted = {model: rating.standard_error**2 for model, rating in votes.items() if rating}
    if combined:
        best = max(combined.values(), key=lambda each: each.combined_rating)
        wanted = {m: e.standard_error**2 * _contention(e, best) for m, e in combined.items()}
    least = max(min(wanted.values(), default=1.0), 1e-4)
    cap = MAX_WEIGHT_RATIO * least
    wanted |= {model: cap for model, each in votes.items() if each and each.flag == "disconnected"}
    return {model: min(max(wanted.get(model, cap), least), cap) for model in votes}


def _contention(model: CombinedRating, best: CombinedRating) -> float:
    error = max(hypot(model.standard_error, best.standard_error), 0.01)
    beats_best = NormalDist(best.combined_rating, error).cdf(model.combined_rating)
    return ALSO_RAN + (1 - ALSO_RAN) * 2 * beats_best


def _closeness(a: CombinedRating | None, b: CombinedRating | None) -> float:
    """Returns how much a vote between them says, as a share of what one between equals does."""
    if a is None or b is None:
        return 1.0
    upset = 1 / (1 + 10 ** min(abs(a.combined_rating - b.combined_rating) / 400, 10))
    return max(4 * upset * (1 - upset), 1 / MAX_WEIGHT_RATIO)


def pick_group(groups: Mapping[str, Sequence[str]], random: Random) -> str:
    """Draws a ranking group, in proportion to its number of models."""
    return random.choices(list(groups), [len(models) for models in groups.values()])[0]
