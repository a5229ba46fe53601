"""The reference and fidelity stages, with the real services on the simulation's clock."""

import asyncio
import shutil

import msgspec
import pytest

from tests.simulation.engines import VirtualEngines, simulated_original
from tests.simulation.world import SERVICES, open_world
from tests.support.virtual import ok, record, refused, submit, virtual
from tiltyard.client.gates import parse_gate
from tiltyard_chassis.inference.errors import EngineError
from tiltyard_schemas import Profiled, StageStarted, StressChecked, SubmissionRecord

ON = {"measure_fidelity": True}


def references(world):
    return [key for key in world.files if "tiltyard-reference" in key]


def count_passes(monkeypatch, world):
    passes = []

    def run(checkpoint, *more):
        assert not any(each.due("profile") or each.due("check") for each in world.state.live())
        passes.append(checkpoint.source.name.rpartition("/")[2])
        return simulated_original(checkpoint, *more)

    monkeypatch.setattr("tiltyard_quantizer.fidelity.stage.run_original", run)
    return passes


async def rerun(world, http, name):
    ok(await http.post(f"/submissions/{name}/rerun", json={"stage": "fidelity"}))
    await world.until(world.settled)
    return await record(http, name)


@virtual
async def test_the_same_weights_are_run_once_and_their_reference_goes_with_the_last(models):
    async with open_world(models, services=SERVICES * 2, **ON) as world, world.gateway() as http:
        with pytest.MonkeyPatch.context() as patch:
            passes = count_passes(patch, world)
            await submit(world, http, "a", "b", "c", settle=False)
            await submit(world, http, "own", dedicated=True, profile="none", settle=False)
            await submit(world, http, "red", model_repo=str(models / "red"))
        shown = {
            name: (await record(http, name))["fidelity"] for name in ("a", "b", "c", "own", "red")
        }
        assert sorted(passes) == ["good", "red"]
        assert sum(not shown[name]["reused_from"] for name in "abc") == 1
        assert len(world.scored) == 3 * shown["a"]["conversations"]
        assert (shown["a"]["base_kl"], shown["red"]["base_kl"] is None) == (None, False)
        assert len(references(world)) == 3

        for name, left in (("a", 3), ("own", 2), ("red", 1), ("b", 1), ("c", 0)):
            ok(await http.post(f"/submissions/{name}/teardown"))
            await world.until(lambda name=name: world.state.get(name).torn_down)
            assert len(references(world)) == left


@pytest.mark.parametrize("cluster", ["local", "kserve"])
@virtual
async def test_it_starts_after_deployed_and_on_one_machine_after_the_profile(models, cluster):
    settings = ON | {"cluster": cluster, "profile_samples": 60}
    async with open_world(models, **settings) as world, world.gateway() as http:
        await submit(world, http, "m")
        starts = {each.data.stage: each.time for each in world.of_type(StageStarted)}
        assert world.of_type(StressChecked)[0].time <= starts["reference"]
        assert (world.of_type(Profiled)[0].time <= starts["fidelity"]) == (cluster == "local")


@virtual
async def test_the_threshold_keeps_a_damaged_model_and_its_blend_out_of_battles(models):
    async with open_world(models, fidelity_max_kl=0.05, **ON) as world, world.gateway() as http:
        world.drift = lambda name: 2 * (name == "bad")
        await submit(world, http, "good", settle=False)
        await world.until(lambda: (each := world.state.get("good")) and each.serving)
        assert (await record(http, "good"))["ineligible_reason"] == "its fidelity is being measured"
        await submit(world, http, "bad", dedicated=True)
        await submit(world, http, "sly", skip=["fidelity"])
        await submit(world, http, "mix", submission_type="blend", members=["good", "bad"])
        good, bad, sly, mix = [await record(http, each) for each in ("good", "bad", "sly", "mix")]
        assert (good["ineligible_reason"], good["fidelity"]["flag"]) == (None, None)
        assert (bad["status"], bad["fidelity"]["flag"]) == ("protected", "damaged")
        assert bad["ineligible_reason"].endswith("from the original, 0.434, is over 0.05")
        assert "was skipped" in sly["ineligible_reason"]
        assert "its member bad" in mix["ineligible_reason"]
        assert (mix["fidelity"], "A blend has no weights" in mix["fidelity_reason"]) == (None, True)
        again = await http.post("/submissions/mix/rerun", json={"stage": "fidelity"})
        assert "no fidelity stage" in refused(again, 409)
        battle = await http.post("/battles", json={"messages": [{"role": "user", "content": "Hi"}]})
        assert "No two models" in battle.text

        world.drift = lambda name: 0
        for name in ("bad", "sly", "mix"):
            shown = await (record(http, name) if name == "mix" else rerun(world, http, name))
            assert shown["ineligible_reason"] is None


@virtual
async def test_a_rerun_measures_what_was_deployed_unmeasured_and_mends_its_reference(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "m")
        shown = await record(http, "m")
        assert (shown["fidelity"], references(world)) == (None, [])
        assert "earlier release, or while measure_fidelity was off" in shown["fidelity_reason"]
        first = await rerun(world, http, "m")
        assert (first["fidelity"]["kl"] < 1e-5, first["fidelity_reason"]) == (True, None)
        world.put_file(*references(world), b"damaged")
        world.drift = lambda name: 0.5
        assert (await rerun(world, http, "m"))["fidelity"]["kl"] > 0.01


@pytest.mark.parametrize("lack", ["torch", "ignored", "refused"])
@virtual
async def test_where_it_cannot_run_there_is_a_reason_and_no_failure(models, monkeypatch, lack):
    complete = VirtualEngines.complete

    async def without_prompt_logprobs(engines, url, body, name):
        if lack == "refused" and body.get("prompt_logprobs"):
            said = "Requested prompt logprobs of 20, which is greater than max allowed: 5"
            raise EngineError(f"The engine of {name} answered 400: {said}.", "")
        answer = await complete(engines, url, body, name)
        answer.choices[0].raw_prompt_logprobs = msgspec.Raw(b"null")
        return answer

    monkeypatch.setattr(VirtualEngines, "complete", without_prompt_logprobs)
    if lack == "torch":
        monkeypatch.setattr("tiltyard_chassis.errors.find_spec", lambda name: None)
    async with open_world(models, fidelity_max_kl=0.05, **ON) as world, world.gateway() as http:
        await submit(world, http, "m")
        for shown in (await record(http, "m"), await rerun(world, http, "m")):
            assert {each["state"] for each in shown["stages"]} == {"done"}
            assert (shown["fidelity"], shown["ineligible_reason"]) == (None, None)
            said = "needs torch" if lack == "torch" else "does not report prompt_logprobs"
            assert said in shown["fidelity_reason"]
            assert said in parse_gate("fidelity.kl<=1").miss(SubmissionRecord(**shown))


@virtual
async def test_an_original_that_has_changed_is_not_compared_with(models, tmp_path):
    folder = shutil.copytree(models / "good", tmp_path / "good")
    async with open_world(tmp_path, fidelity_max_kl=0.05) as world, world.gateway() as http:
        await submit(world, http, "m")
        await asyncio.sleep(1)
        shutil.copytree(models / "other", folder, dirs_exist_ok=True)
        shown = await rerun(world, http, "m")
        assert (shown["status"], shown["fidelity"]) == ("deployed", None)
        assert "have changed since it was quantized" in shown["fidelity_reason"]
        assert "its fidelity stage failed" in shown["ineligible_reason"]
