import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.latency_curves import CurveServer, run_virtually, search_against
from tiltyard_chassis.errors import TransientError


def search(server, finished=(), **chosen):
    return run_virtually(search_against(server, finished, **chosen))


def sizes(result):
    return [level.batch_size for level in result.latencies]


@pytest.mark.parametrize(
    ("curve", "crossing"),
    [
        pytest.param(lambda n: 1.7 + n, 2, id="straight, at 2"),
        pytest.param(lambda n: 1.9 + 0.03 * n, 60, id="straight, at 60"),
        pytest.param(lambda n: max(2, n * 3.7 / 60), 60, id="flat until it queues"),
        pytest.param(lambda n: 1 + 2.7 * (n / 60) ** 2, 60, id="ever steeper"),
    ],
)
def test_the_figure_is_within_3_percent_and_inside_its_interval(curve, crossing):
    truth = crossing / 3.7
    results = [search(CurveServer(curve, 0.08, seed)) for seed in range(20)]
    assert sum(abs(each.throughput_at_budget / truth - 1) <= 0.03 for each in results) >= 19
    assert sum(each.ci_low <= truth <= each.ci_high for each in results) >= 16
    assert max(each.ci_high - each.ci_low for each in results) < 0.1 * truth


def test_the_interval_allows_for_luck_that_requests_in_flight_share():
    class Lockstep(CurveServer):
        def seconds(self, number):
            now = asyncio.get_running_loop().time()
            if now not in self.luck:
                self.luck[now] = self.random.gauss(1, 0.08)
            return self.curve(self.in_flight) * self.luck[now]

    covered = 0
    for seed in range(20):
        server = Lockstep(lambda n: 0.7 + 0.3 * n, seed=seed)
        server.luck = {}
        result = search(server, precision=0.04)
        covered += result.ci_low <= 10 / 3.7 <= result.ci_high
    assert covered >= 16


def test_one_request_over_the_budget_gives_no_figure_and_says_why():
    result = search(CurveServer(lambda n: 5.0 * n, 0.08))
    assert sizes(result) == [1]
    assert (result.throughput_at_budget, result.throughput_3p7s, result.ci_low) == (None,) * 3
    assert result.reason.startswith("One request alone takes")


def test_a_curve_that_never_reaches_the_budget_is_not_extrapolated():
    server = CurveServer(lambda n: 1 + n / 1000, 0.08)
    result = search(server, max_batch_size=100)
    assert server.most_in_flight == sizes(result)[-1] == 100
    assert result.throughput_at_budget is None
    assert "with 100 in flight" in result.reason


def test_a_fixed_search_measures_what_it_is_given_and_no_more():
    result = search(CurveServer(lambda n: 3.0 + n), batches="5, 2,2", samples=7)
    assert [(level.batch_size, level.requests) for level in result.latencies] == [(2, 7), (5, 7)]
    assert result.throughput_at_budget is None


def test_a_resumed_search_repeats_no_level():
    whole = search(CurveServer(line))
    resumed = search(CurveServer(line), whole.latencies[:2])
    assert sizes(resumed) == sizes(whole)
    idle = CurveServer(line)
    assert search(idle, whole.latencies).latencies == whole.latencies
    assert idle.sent == 0


def test_a_server_that_sheds_load_is_credited_only_with_what_it_serves():
    class Shedding(CurveServer):
        async def send(self, prompt, **rest):
            if self.in_flight >= 20:
                await asyncio.sleep(0.001)
                raise TransientError("It is full.", "")
            await super().send(prompt, **rest)

    result = search(Shedding(lambda n: 3.0, 0.02))
    assert 17 / 3.7 <= result.throughput_at_budget <= 21 / 3.7
    assert any("It is full." in warning for warning in result.warnings)


def test_an_outage_ends_the_search_and_is_no_level():
    class Dying(CurveServer):
        def seconds(self, number):
            if number > 12:
                raise TransientError("It is down.", "")
            return 1.0

    with pytest.raises(TransientError, match="It is down"):
        search(Dying(None))


def test_a_search_keeps_to_its_time_however_noisy_the_server():
    result = search(CurveServer(lambda n: 3.3 + 0.02 * n, 0.25), max_seconds=300)
    assert sum(level.seconds for level in result.latencies) < 330


@settings(max_examples=25)
@given(
    alone=st.floats(0.5, 6),
    slope=st.floats(0, 2),
    bend=st.floats(0.5, 2),
    noise=st.floats(0, 0.15),
)
def test_any_rising_curve_ends_in_a_figure_or_a_reason(alone, slope, bend, noise):
    server = CurveServer(lambda n: alone + slope * (n - 1) ** bend, noise)
    result = search(server, max_batch_size=40, max_seconds=400)
    assert len(set(sizes(result))) == len(sizes(result)) <= 15
    assert (result.throughput_at_budget is None) == (result.reason is not None)
    if result.throughput_at_budget:
        assert 1 <= result.throughput_at_budget * 3.7 <= max(sizes(result)) + 1e-9


def line(n):
    return 1.5 + 0.2 * n


@pytest.mark.parametrize(
    ("budgets", "limit", "latency"),
    [
        # With 8% noise the 90th percentile is 1.1025 means, and the first token takes a quarter.
        ({"budget_on": "p90"}, "p90 latency", 3.7 / 1.1025),
        ({"ttft_budget_seconds": 0.75}, "mean time to first token", 3),
        ({"ttft_budget_seconds": 5}, "mean latency", 3.7),
        (
            {"ttft_budget_seconds": 0.9, "tpot_budget_seconds": 0.04, "tpot_budget_on": "P90"},
            "p90 time per output token",
            0.04 * 63 / 0.75 / 1.1025,
        ),
    ],
)
def test_the_figure_is_the_highest_rate_that_meets_every_budget(budgets, limit, latency):
    truth = (latency - 1.5) / 0.2 / latency
    results = [search(CurveServer(line, 0.08, seed), **budgets) for seed in range(5)]
    assert {each.limited_by for each in results} == {limit}
    assert [each.throughput_at_budget for each in results] == pytest.approx([truth] * 5, rel=0.04)
    assert sum(each.ci_low <= truth <= each.ci_high for each in results) >= 4


def test_a_percentile_does_not_hide_the_requests_that_fail():
    class Shedding(CurveServer):
        def seconds(self, number):
            if self.in_flight > 10 and number % 4 == 0:
                raise TransientError("It is full.", "")
            return 1.0

    assert search(Shedding(None), budget_on="p50").throughput_at_budget == pytest.approx(10)


def test_a_level_that_was_measured_too_briefly_is_visited_again():
    result = search(CurveServer(lambda n: 2.7 * n, 0.08))
    assert result.latencies[0].visits > 1
    assert result.throughput_at_budget == pytest.approx(1 / 2.7, rel=0.03)


def test_a_like_models_profile_skips_the_climb():
    def roomy(n):
        return 0.5 + 0.04 * n

    alone = search(CurveServer(roomy, 0.08))
    helped = search(CurveServer(roomy, 0.08, 1), like=alone.latencies)
    assert len(sizes(helped)) == 3 < len(sizes(alone))
    assert helped.throughput_at_budget == pytest.approx(80 / 3.7, rel=0.03)


@pytest.mark.parametrize("failing", [12, 30, 60, 150])
def test_one_failure_does_not_end_a_percentiles_search(failing):
    class Faltering(CurveServer):
        async def send(self, prompt, **rest):
            if prompt == failing:
                await asyncio.sleep(0.5)
                raise TransientError("It faltered.", "")
            await super().send(prompt, **rest)

    clean, once = (
        search(kind(lambda n: 1.9 + 0.03 * n, 0.02), budget_on="p90").throughput_at_budget
        for kind in (CurveServer, Faltering)
    )
    assert once == pytest.approx(clean, rel=0.06)
