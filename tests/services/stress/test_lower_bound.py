"""A model that never reaches the latency budget is judged by what it did serve."""

from types import SimpleNamespace

import pytest

from tests.simulation.world import open_world
from tests.support.virtual import ok, record, submit, virtual
from tiltyard.client.gates import parse_gate
from tiltyard_gateway.arena.ranking import pareto_front
from tiltyard_schemas import Profiled, SubmissionRecord


def stored_by_0_1_0(*levels):
    latencies = [
        {"batch_size": size, "throughput": size / mean, "cost_per_thousand_requests": mean / size}
        | dict.fromkeys(("latency_mean", "latency_p50", "latency_p90"), mean)
        for size, mean in levels
    ]
    return Profiled(latencies=latencies, hardware="gpu", budget_seconds=3.7)


@pytest.mark.parametrize(
    ("gate", "passes"),
    [
        ("throughput_3p7s>=1.2", True),
        ("throughput_3p7s!=2", True),
        ("throughput_at_budget>5.2", True),
        ("cost_per_thousand_requests<=0.2", True),
        ("throughput_3p7s>=6", False),
        ("throughput_3p7s<=100", False),
        ("throughput_3p7s!=7", False),
        ("cost_per_thousand_requests>=0.1", False),
    ],
)
def test_a_gate_passes_only_if_every_value_within_the_bound_would(gate, passes):
    fast = SimpleNamespace(checks={}, performance=stored_by_0_1_0((1, 0.4), (4, 0.76)))
    miss = parse_gate(f"performance.{gate}").miss(fast)
    assert miss is None if passes else "(it is at " in miss


def test_a_model_that_is_too_slow_has_no_bound():
    slow = SimpleNamespace(checks={}, performance=stored_by_0_1_0((1, 5)))
    assert "not measured" in parse_gate("performance.throughput_3p7s>=0.1").miss(slow)


def test_a_bound_can_put_a_model_on_the_pareto_front():
    same = {"family_friendly_score": 1, "hardware": "gpu", "cost_per_thousand_requests": None}
    good = same | {"celo_rating": 1100, "throughput_at_budget": 1.2}
    fast = same | {"celo_rating": 1000, "throughput_at_budget": None, "throughput_at_least": 5.3}
    assert pareto_front([good, fast]) == [good, fast]


@virtual
async def test_the_record_and_the_leaderboard_have_the_bound(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "a-skipped", skip=["profile"])
        await submit(world, http, "fast")
        found = SubmissionRecord(**await record(http, "fast"))
        assert (found.throughput_3p7s, found.throughput_3p7s_at_least) == (None, pytest.approx(4))
        assert parse_gate("throughput_3p7s>=1.2").miss(found) is None
        board = ok(await http.get("/leaderboard", params={"sort": "throughput_at_budget"}))
        assert [row["submission_id"] for row in board] == ["fast", "a-skipped"]
        assert "≥ 4" in (await http.get("/")).text
        assert "At least 4" in (await http.get("/console/submissions/fast")).text
