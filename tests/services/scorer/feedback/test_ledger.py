from datetime import UTC, datetime, timedelta
from math import inf

import numpy as np
import pytest

from benchmarks import canary as simulated
from tiltyard_schemas import Event, GuardMetric, MetricTraced
from tiltyard_schemas.envelope import MAX_EVENT_BYTES
from tiltyard_schemas.events.feedback import ArmFigures, MetricFigures
from tiltyard_schemas.fold.splits import Canary
from tiltyard_scorer.feedback.ledger import MAX_METRICS, Ledger, Value
from tiltyard_scorer.feedback.traces import extended


def canary(*shares, **more):
    return Canary("prod", 1, "old", "new", shares, 0, **more)


def value(number, serial, metric="m"):
    return Value(metric, number, serial.to_bytes(4))


@pytest.mark.parametrize("draw", [simulated.a_few_send_most, simulated.a_growing_share])
def test_a_ledger_gives_the_figures_that_the_simulation_rests_on(draw):
    stream = draw(np.random.default_rng(0))
    split, ledger = canary(*[0.5] * (stream.step.max() + 1)), Ledger(10_000)
    for serial, (user, step, arm, number) in enumerate(zip(*stream, strict=True)):
        ledger.add_for_completion(split, str(user), step, arm, value(number, serial))
    *_, expected = simulated.looks(stream)
    for found, wanted in zip(ledger.measure(split).metrics["m"].reporters, expected, strict=True):
        assert dict(found) == pytest.approx(dict(wanted))


def test_a_user_who_moves_counts_in_each_arm_for_the_time_in_it():
    split, ledger = canary(0.05, 0.5), Ledger(10)
    ledger.assign(split, "ann", 0, 0)
    ledger.assign(split, "bo", 0, 0)
    ledger.add_for_user(split, "ann", value(1, 1), time=0)
    ledger.assign(split, "cy", 1, 0)
    ledger.add_for_user(split, "bo", value(3, 2), time=100)
    ledger.add_for_user(split, "ann", value(8, 3), time=100)
    ledger.assign(split, "ann", 1, 1)
    ledger.add_for_user(split, "ann", value(1, 1), time=101)
    ledger.settle(split, inf)
    assert [(e.users, e.mean) for e in ledger.measure(split).metrics["m"].reporters] == [
        (2, 2),
        (1, 8),
    ]


def test_a_ledger_stops_growing_but_keeps_the_guards_metric():
    split = canary(0.5, guard=GuardMetric(metric="retry", better="lower"))
    ledger = Ledger(max_users=5)
    for serial in range(100):
        ledger.add_for_completion(split, f"u{serial}", 0, serial % 2, value(1, serial))
        ledger.add_for_completion(split, "u0", 0, 0, value(1, serial, f"m{serial}"))
    ledger.add_for_completion(split, "u0", 0, 0, value(1, 0, "retry"))
    found = ledger.measure(split)
    assert (found.users, found.full, found.too_many_metrics) == (((3, 2),), True, True)
    assert (len(found.metrics), "retry" in found.metrics) == (MAX_METRICS + 1, True)


def test_values_that_differ_only_by_rounding_show_nothing():
    split, ledger = canary(0.5), Ledger(1000)
    for user in range(400):
        for serial in range(1 + 2 * (user % 2)):
            ledger.add_for_completion(split, str(user), 0, user % 2, value(0.1, serial))
    assert ledger.measure(split).metrics["m"].reporters[1].direction is None


@pytest.mark.parametrize(("arms", "most"), [(2, 100), (64, 31)])
def test_a_trace_spans_a_month_evenly_and_fits_in_an_event(arms, most):
    trace, start = MetricTraced(), datetime(2026, 1, 1, tzinfo=UTC)
    for hour in range(720):
        long = -1 / (hour + 7e5)
        each = ArmFigures(users=10**5, mean=long, difference=long, ci_low=long, ci_high=long)
        figures = MetricFigures(reporters=(each,) * arms, everyone=(each,) * arms)
        trace = extended(trace, start + timedelta(hours=hour), figures) or trace
    hours = [(time - start) / timedelta(hours=1) for time, _ in trace.points]
    assert (len(hours), hours[0]) == (most, 0)
    assert max(np.diff([*hours, 720])) < 3 * 720 / most
    assert len(Event("id", "source", "subject", trace, start).encode()) < MAX_EVENT_BYTES
