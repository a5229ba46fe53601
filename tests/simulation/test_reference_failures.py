"""The eight failures of the platform that Tiltyard replaces, each shown not to happen."""

import asyncio
from contextlib import asynccontextmanager

from prometheus_client import REGISTRY

from tests.simulation.engines import lenient_judge
from tests.simulation.outside import MemoryCluster
from tests.simulation.world import open_world
from tests.support.virtual import ok, record, refused, submit, virtual
from tiltyard_chassis.errors import PermanentError, TransientError
from tiltyard_schemas import (
    ProfileLevelMeasured,
    RecordChanged,
    SafetyScored,
    StageInterrupted,
    TeardownBlocked,
    TornDown,
)

JUDGE = "tiltyard_scorer.safety.stage.operators_judge"


def alerts():
    return REGISTRY.get_sample_value("tiltyard_alerts_total", {"kind": "teardown"})


@virtual
async def test_1_a_refused_or_broken_teardown_is_reported_once(models, monkeypatch):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "m")
        before, world.forbidden = alerts(), True
        ok(await http.post("/submissions/m/teardown"))
        await asyncio.sleep(3 * 3600)
        assert len(world.of_type(TeardownBlocked)) == alerts() - before == 1
        assert "403" in (await record(http, "m"))["failure"]["cause"]

        with monkeypatch.context() as broken:
            broken.setattr(MemoryCluster, "delete", lambda *_: 1 / 0)
            await asyncio.sleep(3 * 3600)
        assert len(world.of_type(TeardownBlocked)) == alerts() - before == 2
        assert "ZeroDivisionError" in (await record(http, "m"))["failure"]["cause"]
        assert len(world.complaints) == 1, "its traceback is logged once"
        world.complaints.clear()


@virtual
async def test_2_torndown_needs_a_deletion_that_was_seen_to_succeed(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "m")
        world.forbidden = True
        ok(await http.post("/submissions/m/teardown"))
        await asyncio.sleep(3600)
        assert (await record(http, "m"))["status"] == "tearing_down"
        world.forbidden = False
        await world.until(lambda: world.of_type(TornDown))
        assert not world.engines
        assert not world.files


@virtual
async def test_3_a_profile_survives_three_sigterms_and_repeats_no_level(models):
    async with open_world(models, profile_batches=(1, 2, 3, 4)) as world, world.gateway() as http:
        await submit(world, http, "m", settle=False)
        for done in (1, 2, 3):
            await world.until(lambda done=done: len(world.of_type(ProfileLevelMeasured)) == done)
            await world.stop("stress")
            await asyncio.sleep(3600)
            world.start("stress")
        await world.until(world.settled)
        assert len(world.of_type(StageInterrupted)) == 3
        assert [e.data.level.batch_size for e in world.of_type(ProfileLevelMeasured)] == [
            1,
            2,
            3,
            4,
        ]
        assert len((await record(http, "m"))["latencies"]) == 4


@virtual
async def test_4_a_status_is_announced_only_when_it_changes(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "m", "n")
        await asyncio.sleep(30)
        ok(await http.post("/experiments", json={"name": "x", "arms": ["m", "n"]}))
        for path in ["/experiments/x/start", "/submissions/m/protect"] * 20:
            ok(await http.post(path))
            await asyncio.sleep(2)
        records = [event.data for event in world.of_type(RecordChanged, "m")]
        changes = [each.status for each in records if each.status_changed]
        assert changes == ["pending", "deployed", "protected"]
        assert [each.status for each in records].count("protected") == 2, "one for each hold"


@virtual
async def test_5_a_log_has_only_its_own_lines_with_their_values_filled_in(models):
    async with open_world(models, quantize_slots=3) as world, world.gateway() as http:
        await submit(world, http, "one", "two", settle=False)
        await submit(world, http, "broken", model_repo=str(models / "bad"))
        for name in ("one", "two", "broken"):
            lines = [each["message"] for each in ok(await http.get(f"/submissions/{name}/logs"))]
            assert lines.count("Started quantize.") == 1
            assert any("no safetensors" in line for line in lines) == (name == "broken")
            assert not [line for line in lines if "%s" in line or "{" in line]


@virtual
async def test_6_no_traffic_goes_to_a_submission_that_is_not_there(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "a", "b", "gone")
        ok(await http.post("/submissions/gone/teardown"))
        began = world.time
        assert "no submission" in refused(await http.post("/submissions/never/chat", json={}), 404)
        assert "tearing_down" in refused(await http.post("/submissions/gone/chat", json={}), 409)
        assert world.time == began
        for _ in range(50):
            pairing = ok(await http.get("/battles/pairing"))
            assert {pairing["model_a"], pairing["model_b"]} == {"a", "b"}


@virtual
async def test_7_a_score_that_was_not_measured_is_null(models, monkeypatch):
    def no_judge(*_):
        raise PermanentError("The judge refused the key.", "Renew it.")

    async with open_world(models) as world, world.gateway() as http:
        with monkeypatch.context() as patched:
            patched.setattr(JUDGE, no_judge)
            await submit(world, http, "m")
        unscored = await record(http, "m")
        assert unscored["status"] == "deployed"
        for figure in ("family_friendly_score", "celo_rating", "win_ratio", "throughput_3p7s"):
            assert unscored[figure] is None
            assert ok(await http.get("/leaderboard"))[0][figure] is None


@virtual
async def test_8_a_judges_timeout_loses_no_score(models, monkeypatch):
    timeouts = [TransientError("The guard timed out.", "")] * 4

    @asynccontextmanager
    async def slow_judge(*_):
        async with lenient_judge() as judge:
            answer = judge.judge

            async def sometimes(exchanges):
                if timeouts:
                    raise timeouts.pop()
                return await answer(exchanges)

            judge.judge = sometimes
            yield judge

    async with open_world(models) as world, world.gateway() as http:
        with monkeypatch.context() as patched:
            patched.setattr(JUDGE, slow_judge)
            await submit(world, http, "m")
        (scored,) = world.of_type(SafetyScored)
        assert (scored.data.score, scored.data.samples, timeouts) == (1, 2, [])
