"""How often the test of an app's metric errs, and how soon it finds a worse canary. All simulated.

The scorer's own comparison runs after every batch of feedback, on each user's mean so far.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tiltyard_schemas.events.feedback import ArmFigures
from tiltyard_scorer.feedback.ledger import MAX_VALUES
from tiltyard_scorer.feedback.statistics import Sample, compare

VALUES, BATCH, USERS_OF_EACH_ARM = 6000, 50, 3000
Stream = Callable[[np.random.Generator], Sample]
"""A stream draws one run's feedback: a row for each value, in the order of arrival."""


def _stream(random: np.random.Generator, user: np.ndarray, *shares: float) -> Sample:
    """Assigns users as a canary does, whose share changes at even intervals."""
    step = np.arange(len(user)) * len(shares) // len(user)
    arm = random.random(user.max() + 1)[user] < np.array(shares)[step]
    return Sample(user, step, arm.astype(np.int64), np.zeros(len(user)))


def _retries(random: np.random.Generator, stream: Sample, rate: np.ndarray | float) -> Sample:
    return stream._replace(value=(random.random(len(stream.user)) < rate).astype(float))


def _habits(random: np.random.Generator, user: np.ndarray) -> np.ndarray:
    """Gives each user a rate of their own. The mean is 10%, and most seldom retry."""
    return random.beta(0.3, 2.7, user.max() + 1)[user]


def one_value_each(random: np.random.Generator) -> Sample:
    return _retries(random, _stream(random, np.arange(VALUES), 0.5), 0.1)


def a_few_send_most(random: np.random.Generator) -> Sample:
    """Ten of 5,000 users send 58% of the values."""
    odds = np.arange(1, 5001) ** -1.25
    user = random.choice(len(odds), VALUES, p=odds / odds.sum())
    return _retries(random, _stream(random, user, 0.5), _habits(random, user))


def the_same_users_return(random: np.random.Generator) -> Sample:
    user = random.integers(1000, size=VALUES)
    return _retries(random, _stream(random, user, 0.5), _habits(random, user))


def session_lengths(random: np.random.Generator) -> Sample:
    stream = _stream(random, np.arange(VALUES), 0.05)
    return stream._replace(value=random.lognormal(5, 1.5, VALUES))


def a_rare_event(random: np.random.Generator) -> Sample:
    return _retries(random, _stream(random, np.arange(VALUES), 0.05), 0.01)


def a_growing_share(random: np.random.Generator) -> Sample:
    """Users return and move, while everyone's rate of retries triples."""
    user = random.integers(1500, size=VALUES)
    rate = _habits(random, user) * np.linspace(0.5, 1.5, VALUES)
    return _retries(random, _stream(random, user, 0.05, 0.25, 0.5), rate)


EQUAL_ARMS: dict[str, Stream] = {
    "One value from each user": one_value_each,
    "Ten users send most of it": a_few_send_most,
    "The same 1,000 users return": the_same_users_return,
    "Log-normal session lengths, at 5%": session_lengths,
    "An event that 1% have, at 5%": a_rare_event,
    "5%, 25%, 50%, while retries triple": a_growing_share,
}


def worse_canary(share: float) -> Stream:
    """The candidate's users retry 15% of the time, and the incumbent's 10%."""

    def draw(random: np.random.Generator) -> Sample:
        stream = _stream(random, np.arange(round(1.2 * USERS_OF_EACH_ARM / share)), share)
        return _retries(random, stream, 0.1 + 0.05 * stream.arm)

    return draw


def looks(stream: Sample) -> Iterator[tuple[ArmFigures, ...]]:
    """Yields the figures after each batch."""
    steps = int(stream.step.max()) + 1
    _, first, row = np.unique(
        stream.user * steps + stream.step, return_index=True, return_inverse=True
    )
    rows = Sample(*(column[first] for column in stream))
    order = np.argsort(row, kind="stable")
    rank = np.empty_like(row)
    rank[order] = np.arange(len(row)) - np.searchsorted(row[order], row[order])
    totals, counts = np.zeros((2, len(first)))
    for start in range(0, len(row), BATCH):
        batch = start + np.flatnonzero(rank[start : start + BATCH] < MAX_VALUES)
        np.add.at(totals, row[batch], stream.value[batch])
        np.add.at(counts, row[batch], 1)
        means = rows._replace(value=totals / np.maximum(counts, 1))
        yield compare(means.where(counts > 0), steps, 2)


def called_different(draw: Stream, runs: int) -> int:
    streams = (draw(np.random.default_rng(seed)) for seed in range(runs))
    return sum(any(candidate.direction for _, candidate in looks(each)) for each in streams)


class Detection(NamedTuple):
    in_time: int
    median_users: float


def detection(share: float, runs: int) -> Detection:
    """Counts the candidate's users at the rollback. At an even share, the larger arm's."""
    needed = []
    for seed in range(runs):
        every = looks(worse_canary(share)(np.random.default_rng(seed)))
        arms = next((each for each in every if each[1].direction == "higher"), ())
        counted = arms if share == 0.5 else arms[1:]
        needed.append(max((each.users for each in counted), default=np.inf))
    return Detection(sum(each <= USERS_OF_EACH_ARM for each in needed), float(np.median(needed)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    runs, missed = parser.parse_args().runs, False
    print(f"Equal arms called different at any of {VALUES // BATCH} looks (target: at most 5%)")
    for name, draw in EQUAL_ARMS.items():
        wrong = called_different(draw, runs)
        missed |= wrong > 0.05 * runs
        print(f"  {name}: {wrong} of {runs:,}", flush=True)
    print(f"15% against 10%, rolled back within {USERS_OF_EACH_ARM:,} users (target: 90%)")
    for share in (0.5, 0.05):
        found, median = detection(share, runs)
        missed |= found < 0.9 * runs
        print(f"  At {share:.0%}: {found} of {runs:,}, after a median of {median:,.0f}", flush=True)
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
