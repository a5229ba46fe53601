import asyncio

import numpy as np
import pytest

from tests.simulation.world import open_world
from tests.support.virtual import TOKENS, bearer, ok, record, refused, submit, virtual
from tiltyard import AsyncClient, BadInputError, GateMissedError
from tiltyard_schemas import (
    CheckReported,
    DeadLettered,
    Deployed,
    Quantized,
    RecordChanged,
    StressChecked,
    TornDown,
)
from tiltyard_schemas.events.checks import MAX_CHECKS

MMLU = "/submissions/m/checks/mmlu"


@virtual
async def test_the_latest_report_is_on_the_record_and_a_repeat_changes_nothing(models):
    async with open_world(models, snapshot_records=1) as world, world.gateway() as http:
        await submit(world, http, "m")
        first = CheckReported(check="MMLU", figures={"Accuracy": 0.5, "old": 1})
        await http.context.publish("m", first, id="1", source="harness")
        assert (await record(http, "m"))["checks"]["mmlu"]["figures"] == {"accuracy": 0.5, "old": 1}
        body = {"figures": {"accuracy": 0.7}, "reason": "<b>", "url": "https://ci.invalid/?a&b"}
        newer = ok(await http.put(MMLU, json=body))
        await http.context.publish("m", first, id="1", source="harness")
        await asyncio.sleep(5)
        assert ok(await http.put(MMLU, json=body)) == newer
        assert (await record(http, "m"))["checks"] == {"mmlu": newer}
        assert world.of_type(RecordChanged, "m")[-1].data.checks["mmlu"].figures == {
            "accuracy": 0.7
        }
        page = (await http.get("/console/submissions/m")).text
        assert 'href="https://ci.invalid/?a&amp;b"' in page
        assert "accuracy 0.7: &lt;b&gt;" in page

        ok(await http.post("/submissions/m/teardown"))
        await world.until(lambda: world.of_type(TornDown))
        await asyncio.sleep(60)
        async with world.gateway() as restarted:
            assert "m" in restarted.context.view.snapshot.torn_down
            ok(await restarted.put("/submissions/m/checks/late", json={"figures": {"x": 1}}))
            assert list((await record(restarted, "m"))["checks"]) == ["mmlu", "late"]


@virtual
async def test_a_report_that_cannot_count_is_refused_by_either_way(models):
    async with open_world(models, services=("reaper",)) as world, world.gateway() as http:
        await submit(world, http, "m", settle=False)
        for body, words in [
            ({"metrics": {"a": 1}}, "metrics"),
            ({}, "it has no figures"),
            ({"figures": {"a": "NaN"}}, "finite"),
            ({"figures": {"a.b": 1}}, "a name is 1 to 64"),
            ({"figures": {"a": 1, "A": 2}}, "differ only in case"),
            ({"state": "failed"}, "has no reason"),
            ({"state": "running", "figures": {"a": 1}}, "leave them out"),
            ({"figures": {"a": 1}, "url": "javascript:alert(1)"}, "url"),
        ]:
            assert words in refused(await http.put(MMLU, json=body), 422)
        good = {"figures": {"a": 1}}
        refused(await http.put("/submissions/m/checks/a.b", json=good), 422)
        refused(await http.put("/submissions/n/checks/mmlu", json=good), 404)
        for number in (*range(MAX_CHECKS), 0):
            ok(await http.put(f"/submissions/m/checks/c{number}", json=good))
        assert "has 32 checks" in refused(await http.put(MMLU, json=good), 409)
        for name in "mn":
            await http.context.publish(name, CheckReported(check="mmlu", **good))
        await world.until(lambda: len(world.of_type(DeadLettered)) == 2, 30)
        reasons = [each.data.reason.partition(".")[0] for each in world.of_type(DeadLettered)]
        assert reasons == ["m has 32 checks already", "There is no submission n"]
        assert "mmlu" not in (await record(http, "m"))["checks"]


@virtual
async def test_a_check_that_a_token_is_granted_is_no_submitters_to_report(models):
    tokens = TOKENS | {"sue": TOKENS["sue"] | {"checks": ["MMLU"], "quota": 0}}
    async with open_world(models, services=(), tokens=tokens) as world, world.gateway() as http:
        spec = {"submission_id": "m", "model_repo": "a/b"}
        ok(await http.post("/submissions", json=spec, headers=bearer("sam")))
        for check, allowed in {"mmlu": {"sue", "op"}, "own": {"sam", "op"}}.items():
            for name in tokens:
                url, body = f"/submissions/m/checks/{check}", {"figures": {"a": 1}}
                answer = await http.put(url, json=body, headers=bearer(name))
                if name in allowed:
                    assert ok(answer)["source"] == f"tiltyard/gateway/{name}"
                else:
                    refused(answer, 403)


async def test_a_gate_waits_for_its_check_and_ends_if_that_failed(chat_fixture, monkeypatch):
    monkeypatch.setattr("tiltyard.client.submissions.POLL_SECONDS", 0.01)
    gates = ["checks.HumanEval.pass@1>=0.5", "checks.mt-bench.score>7"]
    async with chat_fixture.gateway() as url, AsyncClient(url) as client:
        await client.submit("o/n", "m")
        for outcome in (Quantized(), Deployed(), StressChecked(rounds=())):
            await chat_fixture.context.publish("m", outcome)
        await client.report_check("m", "humaneval", {"pass@1": np.float32(0.5)})
        with pytest.raises(GateMissedError, match="no result of the check mt-bench within 0 s"):
            await client.wait("m", require=gates, timeout=0)
        await client.report_check("m", "mt-bench", running=True)
        polls = asyncio.Queue()
        waiting = asyncio.create_task(client.wait("m", require=gates, on_record=polls.put_nowait))
        for _ in range(3):
            await asyncio.wait_for(polls.get(), 30)
        await client.report_check("m", "mt-bench", {"score": 8})
        assert (await waiting).checks["mt-bench"].figures == {"score": 8}

        with pytest.raises(GateMissedError, match="the check reported only score"):
            await client.wait("m", require=["checks.mt-bench.scoer>7"])
        await client.report_check("m", "mt-bench", failed="The judge was down.")
        with pytest.raises(GateMissedError, match=r"mt-bench of m failed\. The judge was down"):
            await client.wait("m", require=[*gates, "checks.never.x>0"])
        with pytest.raises(BadInputError, match=r"checks\.NAME\.FIGURE"):
            await client.wait("m", require=["checks.mmlu>0.5"])
