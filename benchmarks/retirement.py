"""How many battles the retirement policy needs beside the fixed rule, and what it gets wrong.

The gateway's pairing, the scorer's fit and the reaper's policy run on simulated votes. Each
retirement admits the next of 100 models, ten battle at a time, and five are left in the end.
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass
from random import Random
from statistics import mean, stdev

from tiltyard_chassis.settings.ratings import RetirementSettings
from tiltyard_gateway.arena.pairing import next_pair
from tiltyard_reaper.retirement_policy import retirements
from tiltyard_scorer.ratings.group_ratings import Group, rate_group

LIVE = 10
SPREAD = 25
PILOT_LIMIT = 600
DEFAULT = RetirementSettings()
FIXED = RetirementSettings(retirement_policy="fixed")


@dataclass
class Season:
    battles: int
    retired: int
    wrongly: int
    """Retired while truly more than the margin above the model that was the bar."""
    left: float
    """The mean true rating of those that are left."""
    best: float
    """That of the truly best, for scale."""


def season(policy, seed, models=100, look_every=50, even_pairing=False):
    draw = Random(seed)
    truth = {f"m{number:03}": draw.gauss(0, SPREAD) for number in range(models)}
    names, random = list(truth), Random(f"votes {seed}")
    live, waiting = names[:LIVE], names[LIVE:]
    pairs = defaultdict(lambda: [0, 0, 0, 0])
    ratings, battles, retired, wrongly = {}, 0, 0, 0
    while len(live) > policy.retirement_keep_top:
        known = {model: None if even_pairing else ratings.get(model) for model in live}
        for _ in range(look_every):
            a, b = sorted(next_pair(known, {}, random))
            a_wins = random.random() < 1 / (1 + 10 ** ((truth[b] - truth[a]) / 400))
            pairs[a, b][0 if a_wins else 1] += 1
        battles += look_every
        gone = set(ratings) - set(live)
        ratings = rate_group(Group(pairs, names, set(live), LIVE, torn_down=gone), ratings)
        for verdict in retirements({m: ratings[m] for m in live if m in ratings}, policy):
            lead = truth[verdict.submission_id] - truth[verdict.evidence["bar_submission"]]
            retired += 1
            wrongly += lead > policy.retirement_margin
            live.remove(verdict.submission_id)
            live += [waiting.pop(0)] if waiting else []
    best = sorted(truth.values())[-len(live) :]
    return Season(battles, retired, wrongly, mean(truth[model] for model in live), mean(best))


def fixed_season(seed, models=100):
    """The reference platform's way: every model gets battles alike, up to 5,000."""
    return season(FIXED, seed, models, look_every=250, even_pairing=True)


def at_equal_battles(battles, seeds, even_pairing):
    """The fixed rule's seasons, with its limit lowered until they take `battles` on average."""

    def seasons(limit, seeds):
        policy = FIXED.model_copy(update={"retirement_max_battles": limit})
        return [season(policy, seed, even_pairing=even_pairing) for seed in seeds]

    pilot = mean(each.battles for each in seasons(PILOT_LIMIT, seeds[:5]))
    limit = round(PILOT_LIMIT * battles / pilot)
    return f"fixed at {limit:,}", seasons(limit, seeds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    seeds = range(parser.parse_args().seeds)
    ours = [season(DEFAULT, seed) for seed in seeds]
    battles = mean(each.battles for each in ours)
    print(
        f"{'':34}{'battles':>9}{'wrongly retired':>17}{'five left':>11}{'the default leads by':>22}"
    )

    def report(name, seasons):
        wrong = sum(each.wrongly for each in seasons) / sum(each.retired for each in seasons)
        battles, left = mean(each.battles for each in seasons), mean(each.left for each in seasons)
        gains = [one.left - other.left for one, other in zip(ours, seasons, strict=True)]
        lead = f"{mean(gains):.1f} ± {stdev(gains) / len(gains) ** 0.5:.1f}"
        print(f"{name:34}{battles:9,.0f}{wrong:17.2%}{left:+11.1f}{lead:>22}", flush=True)

    report("default", ours)
    report("fixed at 5,000, even pairing", [fixed_season(seed) for seed in seeds])
    for pairing, even in (("even", True), ("gateway's", False)):
        name, seasons = at_equal_battles(battles, seeds, even)
        report(f"{name}, {pairing} pairing", seasons)
    print(f"{'the truly best five':60}{mean(each.best for each in ours):+11.1f}")


if __name__ == "__main__":
    main()
