"""`tiltyard rate` runs the scorer's rating fit on a file of votes, with no bus."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tiltyard.output import JsonFlag, figure, plain, print_json, print_table
from tiltyard_chassis.errors import BadInputError

if TYPE_CHECKING:
    from tiltyard_scorer.ratings.pair_counts import PairCounts

VotesFile = Annotated[
    Path,
    typer.Argument(
        help="CSV, JSON, JSON Lines or Parquet with the columns model_a, model_b, winner; "
        "or in the layout of Chatbot Arena, MT-Bench, AlpacaEval or evalica.",
    ),
]
Anchor = Annotated[
    str | None,
    typer.Option(
        metavar="MODEL=RATING",
        help="Give this model this rating, to keep one scale across files. "
        "By default the mean, weighted by battles, is 1000.",
    ),
]
Judged = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="VERDICTS",
        help="A judge's verdicts, in any layout of votes. They add a combined rating, "
        "with a weight that is learned from the votes. May repeat.",
    ),
]


def rate(
    votes_file: VotesFile, anchor: Anchor = None, as_json: JsonFlag = False, judged: Judged = None
) -> None:
    """Rate the models in a file of votes, with 95% intervals."""
    rows = rate_file(votes_file, anchor, judged or ())
    if as_json:
        print_json(rows)
        return
    headers = ("Rank", "Model", "Rating", "95% interval", "Battles", "Win ratio", "Flag")
    more = ("Judged", "Combined", "95% interval") if judged else ()
    print_table((*headers, *more), map(_cells, rows))
    if judged:
        print("Combined rests on both the votes and the verdicts. The rest is as without a judge.")


def _cells(row: dict[str, Any]) -> list[str]:
    ranks = dict.fromkeys(figure(row[end], "d") for end in ("rank_best", "rank_worst"))
    cells = [
        "-".join(ranks),
        row["model"],
        figure(row["celo_rating"], ".0f"),
        "-" if row["ci_low"] is None else f"{row['ci_low']:.0f} to {row['ci_high']:.0f}",
        f"{row['num_battles']:,}",
        figure(row["win_ratio"], ".3f"),
        row["flag"] or "",
    ]
    if "combined_rating" in row:
        cells += [figure(row[name], ".0f") for name in ("judged_rating", "combined_rating")]
        cells.append(f"{row['combined_low']:.0f} to {row['combined_high']:.0f}")
    return cells


def _read(path: Path, label: str = "") -> "PairCounts":
    from tiltyard_scorer.ratings.vote_files import read_votes

    counts, against_itself, unjudged, weighted_by = read_votes(path)
    if against_itself:
        _note(f"{label}Votes of a model against itself, left out: {against_itself:,}")
    if unjudged:
        _note(f"{label}Rows with no verdict, left out: {unjudged:,}")
    if weighted_by:
        _note(f"{label}Each row counts as many votes as its {weighted_by} says.")
    return counts


def _note(text: str) -> None:
    print(plain(text), file=sys.stderr)


def rate_file(
    path: Path, anchor: str | None = None, judged: Sequence[Path] = ()
) -> list[dict[str, Any]]:
    """Returns a row for each model, best first by the votes."""
    # Read the files before importing SciPy, so that a bad one is refused at once.
    counts, verdicts = _read(path), {each: _read(each, f"{each}: ") for each in judged}
    if len({each.resolve() for each in (path, *judged)}) <= len(judged):
        raise BadInputError(
            "One file is given twice, so its rows would count twice.",
            "Give people's votes first, and each judge's verdicts after --judged.",
        )
    rows = _rated(counts, anchor)
    if verdicts:
        from tiltyard.commands.standalone.rate_judged import with_judges

        rows, judges = with_judges(rows, counts, verdicts)
        for judge in judges:
            _note(judge.summary)
        if unjudged := [row["model"] for row in rows if not row["judge"]]:
            _note(f"Models with no verdict: {len(unjudged):,}, such as {unjudged[0][:80]!r}.")
    return rows


def _rated(counts: "PairCounts", anchor: str | None) -> list[dict[str, Any]]:
    from tiltyard_schemas.api.ranks import rank_ranges
    from tiltyard_schemas.events.ratings import Z_95
    from tiltyard_scorer.ratings.bradley_terry import Fit

    for name in counts.models:
        if (bare := name.strip(".,;:*'\"`")) != name and bare in counts.models:
            print(
                f"{bare!r} and {name!r} are rated as two models. If they are one, rename one.",
                file=sys.stderr,
            )
    fit = Fit(counts)
    if anchor is not None:
        fit.anchor(_parse_anchor(anchor, fit.index))
    margin = Z_95 * fit.errors(fit.models)
    lows, highs = (fit.ratings - margin).tolist(), (fit.ratings + margin).tolist()
    ranks = rank_ranges(lows, highs)
    rows: list[dict[str, Any]] = [
        {
            "model": model,
            "celo_rating": round(float(fit.ratings[position]), 3),
            "ci_low": round(lows[position], 3),
            "ci_high": round(highs[position], 3),
            "rank_best": ranks[position][0],
            "rank_worst": ranks[position][1],
            "num_battles": round(float(fit.battles[position])),
            "num_wins": float(fit.wins[position]),
            "win_ratio": float(fit.wins[position] / fit.battles[position]),
            "flag": fit.flag(model),
        }
        for position, model in enumerate(fit.models)
    ]
    return sorted(rows, key=lambda row: -row["celo_rating"])


def _parse_anchor(anchor: str, models: dict[str, int]) -> dict[str, float]:
    model, _, number = (part.strip() for part in anchor.rpartition("="))
    try:
        rating = float(number)
    except ValueError:
        rating = math.nan
    if not model or not abs(rating) < 1e9:
        raise BadInputError(f"Cannot read --anchor {anchor!r}.", "Write it as MODEL=1000.")
    if model not in models:
        raise BadInputError(f"No vote names {model!r}.", "Anchor a model that is in the file.")
    return {model: rating}
