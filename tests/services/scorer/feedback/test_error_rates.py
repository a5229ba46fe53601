import numpy as np
import pytest
from scipy import stats

from benchmarks.canary import EQUAL_ARMS, a_few_send_most, called_different, detection
from tiltyard_scorer.feedback import statistics
from tiltyard_scorer.feedback.statistics import Sample, boundary, compare, mismatched

RUNS = [20, pytest.param(1000, marks=pytest.mark.soak)]


@pytest.mark.parametrize("runs", RUNS)
@pytest.mark.parametrize("case", EQUAL_ARMS)
def test_equal_arms_are_seldom_called_different(case, runs):
    assert called_different(EQUAL_ARMS[case], runs) <= 0.05 * runs


@pytest.mark.parametrize("runs", RUNS)
def test_a_worse_canary_is_found_in_time(runs):
    assert detection(0.5, runs).in_time >= 0.9 * runs


def test_an_ordinary_interval_would_fail_the_same_check(monkeypatch):
    monkeypatch.setattr(statistics, "boundary", lambda *_: 1.96)
    assert called_different(a_few_send_most, 20) > 2


def sample(*columns):
    return Sample(*map(np.concatenate, columns))


def test_the_standard_error_is_welchs_and_a_user_seen_twice_adds_nothing():
    random = np.random.default_rng(0)
    a, b = random.normal(0, 1, 900), random.normal(0.1, 5, 100)
    user, arm = np.arange(1000), np.repeat([0, 1], [900, 100])
    _, once = compare(sample([user], [0 * arm], [arm], [a, b]), 1, 2)
    error = (once.ci_high - once.difference) / boundary(90, 0.05)
    assert once.difference / error == pytest.approx(stats.ttest_ind(b, a, equal_var=False)[0])
    _, twice = compare(sample([user] * 2, [0 * arm, 0 * arm + 1], [arm] * 2, [a, b] * 2), 2, 2)
    assert (twice.ci_high - twice.difference) / boundary(180, 0.05) == pytest.approx(error)
    assert twice.users == 100


def test_arms_of_the_right_sizes_are_not_called_mismatched():
    for seed in range(100):
        drawn = np.cumsum(np.random.default_rng(seed).binomial(100, 0.05, 100))
        counts = [(100 * (look + 1) - each, each) for look, each in enumerate(drawn)]
        assert not any(mismatched([each], [(0.95, 0.05)]) for each in counts)
    assert mismatched([(9620, 380)], [(0.95, 0.05)])
