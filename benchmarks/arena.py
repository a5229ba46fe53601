"""2 million simulated votes among 200 models: from a CSV file to ratings, beside evalica."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from tests.support.environments import environment
from tiltyard_scorer.ratings.group_ratings import Group, rate_group

MODELS, VOTES, ROUNDS = 200, 2_000_000, 5
MOST_REFIT_SECONDS = 0.05
# evalica's own command reads with pandas, and this is the quickest way that its API offers.
EVALICA = """
import json, sys
import evalica, pandas
votes = pandas.read_csv(sys.argv[1], dtype=str)
kinds = {"model_a": evalica.Winner.X, "model_b": evalica.Winner.Y, "tie": evalica.Winner.Draw}
result = evalica.bradley_terry(votes.model_a, votes.model_b, votes.winner.map(kinds).tolist())
print(json.dumps(result.scores.to_dict()))
"""


def simulate(random, truth, count):
    a = random.integers(MODELS, size=count)
    b = (a + random.integers(1, MODELS, size=count)) % MODELS
    loses = random.random(count) > 1 / (1 + 10 ** ((truth[b] - truth[a]) / 400))
    return a, b, np.where(random.random(count) < 0.1, 2, loses.astype(int))


def whole_processes(path):
    python = environment("evalica", ["evalica==0.4.2"])
    commands = {
        "tiltyard rate, with intervals": [sys.executable, "-m", "tiltyard", "rate", path, "--json"],
        "evalica, without": [python, "-c", EVALICA, path],
    }
    times, outputs = {name: [] for name in commands}, {}
    for _ in range(ROUNDS + 1):
        for name, command in commands.items():
            began = time.perf_counter()
            outputs[name] = json.loads(subprocess.check_output(command))
            times[name].append(time.perf_counter() - began)
    ours, theirs = outputs.values()
    gaps = [each["celo_rating"] - 400 * np.log10(theirs[each["model"]]) for each in ours]
    print(f"The two agree on every pair to {np.ptp(gaps):.3f} points.")
    return {name: median(some[1:]) for name, some in times.items()}


def refit_seconds(random, truth, votes, names):
    """What the scorer does with the tallies: every rating, interval and difference."""
    pairs, ratings, times = {}, {}, []
    for batch in (votes, *(simulate(random, truth, 1000) for _ in range(21))):
        kinds, counts = np.unique(batch, axis=1, return_counts=True)
        for (a, b, outcome), count in zip(kinds.T, counts, strict=True):
            outcome = outcome if a > b or outcome == 2 else 1 - outcome
            pairs.setdefault((names[max(a, b)], names[min(a, b)]), [0] * 4)[outcome] += int(count)
        began = time.perf_counter()
        ratings = rate_group(Group(pairs, names, set(names), leaders=20), ratings)
        times.append(time.perf_counter() - began)
    return median(times[1:])


def main():
    random, names = np.random.default_rng(0), [f"model-{number:03}" for number in range(MODELS)]
    truth = random.normal(0, 100, MODELS)
    votes, labels = simulate(random, truth, VOTES), ("model_a", "model_b", "tie")
    with tempfile.TemporaryDirectory() as folder:
        rows = zip(*(column.tolist() for column in votes), strict=True)
        lines = "".join(f"{names[a]},{names[b]},{labels[outcome]}\n" for a, b, outcome in rows)
        (path := Path(folder, "votes.csv")).write_text(f"model_a,model_b,winner\n{lines}")
        times = whole_processes(path)
    for name, took in times.items():
        print(f"{name:32}{took:6.2f} s")
    refit = refit_seconds(random, truth, votes, names)
    print(f"{'a refit after 1,000 new votes':32}{refit * 1000:6.1f} ms")
    ours, theirs = times.values()
    if ours >= theirs or refit > MOST_REFIT_SECONDS:
        sys.exit("Missed: faster than evalica, and a refit under 50 ms.")


if __name__ == "__main__":
    main()
