"""`tiltyard rate --judged` adds judges' ratings, and the combined ones, to a file's rows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tiltyard_chassis.errors import BadInputError
from tiltyard_schemas.events.judged import JudgeRecord
from tiltyard_schemas.events.ratings import Z_95
from tiltyard_scorer.ratings.judged.combination import Combination
from tiltyard_scorer.ratings.judged.judges import judge_of_verdicts
from tiltyard_scorer.ratings.pair_counts import PairCounts
from tiltyard_scorer.ratings.vote_files import refuse_two_spellings

MAX_MODELS = 2000
"""The combined fit is dense, so its time grows with the cube of this."""

Row = dict[str, Any]


def with_judges(
    rows: Sequence[Row], votes: PairCounts, verdicts: Mapping[Path, PairCounts]
) -> tuple[list[Row], Sequence[JudgeRecord]]:
    """Extends the rows, and appends one for each model that only a judge has rated."""
    models = _models(votes, verdicts)
    judges = [judge_of_verdicts(str(path), counts) for path, counts in verdicts.items()]
    fit = Combination(votes.among(models), judges)
    placed = [row for row in rows if not row["flag"]] or rows
    fit.align({row["model"]: row["celo_rating"] for row in placed})

    def judged(model: str) -> Row:
        rating, margin = fit.ratings[fit.index[model]], Z_95 * fit.errors[fit.index[model]]
        found = (e for e in zip(judges, fit.judges, strict=True) if model in e[0].ratings)
        judge, record = next(found, (None, None))
        return {
            "judge": judge and judge.name,
            "judged_rating": judge and round(judge.ratings[model], 3),
            "judge_agreement": record and record.agreement,
            "judge_weight": record and record.weight,
            "combined_rating": round(float(rating), 3),
            "combined_low": round(float(rating - margin), 3),
            "combined_high": round(float(rating + margin), 3),
        }

    blank = dict.fromkeys(rows[0]) | {"num_battles": 0, "num_wins": 0.0}
    unvoted = sorted(set(models) - set(votes.models), key=lambda e: -fit.ratings[fit.index[e]])
    every = [*rows, *(blank | {"model": model} for model in unvoted)]
    return [row | judged(row["model"]) for row in every], fit.judges


def _models(votes: PairCounts, verdicts: Mapping[Path, PairCounts]) -> list[str]:
    models = sorted(set(votes.models).union(*(each.models for each in verdicts.values())))
    refuse_two_spellings(models, "The files name")
    for path, counts in verdicts.items():
        if set(counts.models).isdisjoint(votes.models):
            raise BadInputError(
                f"{path} and the votes have no model in common: it names "
                f"{counts.models[0][:80]!r}, and they name {votes.models[0][:80]!r}.",
                "Give the models the same names in both files.",
            )
    if len(models) > MAX_MODELS:
        raise BadInputError(
            f"The files name {len(models):,} models, and --judged takes {MAX_MODELS:,}.",
            "Keep the rows of the models that matter now.",
        )
    return models
