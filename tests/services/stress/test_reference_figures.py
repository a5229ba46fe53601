"""The reference platform's published figures, from the product's own functions."""

import json

import pytest

from tests.support.latency_curves import CurveServer, run_virtually, search_against, through
from tiltyard_schemas.events.stress import Level
from tiltyard_stress.profiling.curve import throughput_at_budget
from tiltyard_stress.stress_check.rounds import summarize_round


@pytest.fixture(scope="module")
def figures(shared):
    return json.loads((shared / "data" / "reference-figures.json").read_text())


@pytest.fixture(scope="module")
def published(figures):
    return [Level(**level) for level in figures["profile"]["latencies"]]


@pytest.fixture(scope="module")
def curve(published):
    return through([(level.batch_size, level.latency_mean) for level in published])


def test_the_stress_rounds_are_reproduced(figures):
    assert figures["stress_rounds"]
    for theirs in figures["stress_rounds"]:
        ours = summarize_round(theirs["seconds"], theirs["failed"], None)
        assert ours.mean == pytest.approx(theirs["mean"], rel=1e-12)
        assert ours.percentiles == pytest.approx(theirs["percentiles"], rel=1e-12)


def test_throughput_3p7s_is_reproduced(figures, published):
    assert round(throughput_at_budget(published, 3.7), 2) == figures["profile"]["throughput_3p7s"]


def test_the_fixed_search_reproduces_the_published_levels(published, curve):
    batches = [level.batch_size for level in published]
    result = run_virtually(search_against(CurveServer(curve), batches=batches))
    assert round(result.throughput_3p7s, 2) == 1.24
    for ours, theirs in zip(result.latencies, published, strict=True):
        assert (ours.batch_size, ours.requests) == (theirs.batch_size, 200)
        assert ours.latency_mean == pytest.approx(theirs.latency_mean, rel=0.005)
        assert ours.throughput == pytest.approx(theirs.throughput, rel=0.01)


def searched(curve, seed, like=()):
    return run_virtually(search_against(CurveServer(curve, 0.08, seed), like=like))


def tally(label, results, published):
    """Returns the runs within 3%, those whose interval holds the truth, and each run's share of
    the time that the reference's six levels of 200 take."""
    truth = throughput_at_budget(published, 3.7)
    theirs = sum(200 / level.throughput for level in published)
    shares = sorted(sum(level.seconds for level in each.latencies) / theirs for each in results)
    near = sum(abs(each.throughput_3p7s / truth - 1) <= 0.03 for each in results)
    covered = sum(each.ci_low <= truth <= each.ci_high for each in results)
    print(
        f"{label}, {len(results)} runs: {near} within 3%, {covered} covered, in "
        f"{shares[len(shares) // 2]:.1%} of the time, {shares[len(shares) * 19 // 20 - 1]:.1%} for "
        f"19 of 20, and at most {shares[-1]:.1%}"
    )
    return near, covered, shares


@pytest.mark.parametrize("runs", [20, pytest.param(400, marks=pytest.mark.soak)])
def test_the_search_takes_15_percent_of_the_time_or_10_from_a_like_model(published, curve, runs):
    alone = [searched(curve, seed) for seed in range(runs)]
    helped = [searched(curve, runs + seed, like.latencies) for seed, like in enumerate(alone)]
    for label, results, most in (("Alone", alone, 0.15), ("From a like model", helped, 0.1)):
        near, covered, shares = tally(label, results, published)
        assert near >= 0.95 * runs
        assert covered >= 0.9 * runs
        assert shares[runs * 19 // 20 - 1] <= most


@pytest.mark.parametrize("runs", [3, pytest.param(100, marks=pytest.mark.soak)])
@pytest.mark.parametrize("capacity", [0.5, 1.1, 10])
def test_a_misleading_profile_costs_no_accuracy(published, curve, capacity, runs):
    like = searched(lambda n: curve(1 + (n - 1) / capacity), 0).latencies
    results = [searched(curve, seed, like) for seed in range(runs)]
    near, covered, _ = tally(f"From {capacity} times the capacity", results, published)
    assert near >= 0.95 * runs
    assert covered >= int(0.9 * runs)


@pytest.mark.parametrize("crossing", [2, 2.2, 60])
def test_it_is_as_accurate_with_the_curve_stretched(published, curve, crossing):
    stretch = throughput_at_budget(published, 3.7) * 3.7 / crossing
    servers = [CurveServer(lambda n: curve(n * stretch), 0.08, seed) for seed in range(20)]
    found = [run_virtually(search_against(server)).throughput_at_budget for server in servers]
    assert sum(abs(each * 3.7 / crossing - 1) <= 0.03 for each in found) >= 19
