import asyncio
import json
from collections import Counter
from hashlib import blake2b

import pytest

from tests.simulation.world import open_world
from tests.support.traffic import (
    HELLO,
    complete,
    completions,
    feedback,
    in_production,
    measured,
    named,
    promote,
    start_experiment,
    with_a_canary,
)
from tests.support.virtual import ok, record, refused, virtual
from tiltyard_chassis.errors import PermanentError, TransientError
from tiltyard_gateway.traffic import assignments
from tiltyard_gateway.traffic.arms import arm_of
from tiltyard_schemas import Topic
from tiltyard_schemas.fold.splits import Canary, Experiment

COMPLETION = "chatcmpl-" + "0" * 32


def test_a_growing_share_moves_no_more_users_than_it_must():
    def candidates(share, number=1):
        canary = Canary("prod", number, "old", "new", (share,), 0)
        return {user for user in named(10_000) if arm_of(canary, user)}

    few, half = candidates(0.05), candidates(0.5)
    assert (len(few), len(half)) == (pytest.approx(500, abs=70), pytest.approx(5000, abs=150))
    assert few < half
    assert len(few & candidates(0.05, number=2)) < 50, "the next canary tries other users"


def test_arms_follow_their_weights_and_equal_ones_keep_the_users_of_release_0_1_0():
    weighted = Experiment("x", ("a", "b", "c"), weights=(8, 1.5, 0.5))
    counts = Counter(arm_of(weighted, user) for user in named(10_000))
    assert [counts[arm] for arm in range(3)] == pytest.approx([8000, 1500, 500], abs=120)
    for user in named(50):
        digest = blake2b(f"x\n{user}".encode(), digest_size=8).digest()
        assert arm_of(Experiment("x", ("a", "b", "c")), user) == int.from_bytes(digest) % 3


@virtual
async def test_a_user_gets_one_model_on_every_gateway_and_route(models):
    async with with_a_canary(models) as (world, http), world.gateway() as other:
        ok(await other.get("/aliases"))
        users = named(12)
        writers = [each["model"] for each in await completions(http, "prod", users)]
        assert set(writers) == {"old", "new"}
        for user, writer in zip(users, writers, strict=True):
            assert (await complete(other, "prod", safety_identifier=user))["model"] == writer
            turn = ok(await other.post("/submissions/prod/chat", json={"user": user}))
            assert (turn["model_name"], turn["model_output"]) == (writer, f"I am {writer}.")
            body = {"model": "prod", "messages": HELLO, "user": user, "stream": True}
            lines = (await other.post("/v1/chat/completions", json=body)).text.split("\n\n")[:-2]
            chunks = [json.loads(each.removeprefix("data: ")) for each in lines]
            ((model, completion),) = {(each["model"], each["id"]) for each in chunks}
            assert model == writer
            for each in (completion, turn["completion_id"]):
                await feedback(http, "thumb", True, completion_id=each)
        traffic = (await measured(http, "/aliases/prod/canary"))["traffic"]
        assert traffic["users"] == [writers.count("old"), writers.count("new")]
        assert traffic["metrics"] == ["thumb"]

        unnamed = await completions(http, "prod", [None, ""] * 20)
        assert 10 < sum(each["model"] == "new" for each in unnamed) < 30
        stored = b"".join(e.value + e.key for each in world.log.records.values() for e in each)
        assert b"example.com" not in stored


@virtual
async def test_a_canary_holds_both_models_and_a_rollback_ends_only_the_canary(models):
    async with in_production(models, "older") as (world, http), world.gateway() as other:
        for name in ("older", "old"):
            ok(await promote(http, name))
        assert "no alias" in refused(await promote(http, "new", alias="none", share=0.1), 409)
        assert "already" in refused(await promote(http, "old", share=0.1), 409)
        assert ok(await promote(http, "new", share=0.1))["holds"] == ["canary:prod"]
        assert "canary already" in refused(await promote(http, "older", share=0.1), 409)
        for name in ("old", "new"):
            assert "protected by" in refused(await http.post(f"/submissions/{name}/teardown"), 409)
        page = (await http.get("/console/operations")).text
        assert ("Roll back the canary of new" in page, 'name="to" value="old"' in page) == (1, 1)

        path = "/aliases/prod/rollback"
        both = await asyncio.gather(*(e.post(path, json={"to": "old"}) for e in (http, other)))
        restored = {"name": "prod", "target": "old", "previous": "older", "canary": None}
        assert [ok(each) for each in both] == [restored] * 2
        assert (await record(http, "new"))["holds"] == []
        for share in (0.5, 1):
            assert "--force" in refused(await promote(http, "new", share=share), 409)
        ok(await promote(http, "new", share=0.5, force=True))
        assert ok(await http.post(path)) == restored
        for options in ({"force": True}, {}):
            assert ok(await promote(http, "new", **options))["holds"] == ["alias:prod"]


@virtual
async def test_a_failing_candidates_users_get_the_incumbent_and_are_told(models):
    async with with_a_canary(models, 0.99) as (world, http):
        assert (await complete(http, "prod", "ann"))["model"] == "new"
        engine = world.engines[world.state.get("new").deployed().deployment]
        (replica,) = engine.replicas
        replica.hung = True
        await world.until(lambda: http.context.view.state.get("new").unhealthy)
        began = world.time
        known = await complete(http, "prod", "ann")
        assert world.time - began < 2, "it does not wait for an engine that is known to hang"
        await world.until(lambda: not http.context.view.state.get("new").unhealthy)
        assert (await complete(http, "prod", "ann"))["model"] == "new"

        world.engines[world.state.get("new").deployed().deployment].dead = True
        for answer in (known, await complete(http, "prod", "ann")):
            assert answer["model"] == "old"
            assert answer["warnings"][-1]["code"] == "fell_back"


@virtual
async def test_an_experiments_name_is_a_model_that_nothing_else_captures(models):
    async with in_production(models) as (_, http):
        plan = {"name": "trial", "arms": ["old", "new"]}
        refused(await http.post("/experiments", json=plan | {"weights": [1, 2, 3]}), 422)
        refused(await http.post("/experiments", json=plan | {"weights": [1, 0]}), 422)
        refused(
            await http.post("/experiments", json=plan | {"name": "prod", "weights": [1, 2]}), 409
        )
        await start_experiment(http, "trial", ["old", "new"], weights=[1, 3])
        other = await http.post("/experiments", json=plan | {"weights": [1, 1]})
        assert "other weights" in refused(other, 409)
        taken = {"model_repo": "owner/name", "submission_id": "trial"}
        assert "is an experiment" in refused(await http.post("/submissions", json=taken), 409)
        assert "trial" in [each["id"] for each in ok(await http.get("/v1/models"))["data"]]

        users = named(40)
        writers = [each["model"] for each in await completions(http, "trial", users)]
        arms = [ok(await http.get("/experiments/trial/arm", params={"user": e})) for e in users]
        assert writers == [each["submission_id"] for each in arms]
        assert 24 < writers.count("new") < 37

        ok(await http.post("/experiments/trial/end"))
        late = await complete(http, "trial", users[writers.index("new")])
        assert (late["model"], late["warnings"][-1]["code"]) == ("old", "not_running")


@pytest.mark.parametrize("error", [TransientError, PermanentError])
@virtual
async def test_chat_never_waits_for_the_bus_and_what_waits_is_bounded(models, monkeypatch, error):
    async def down(_):
        await asyncio.sleep(20)
        raise error("The broker refuses.", "Wait.")

    monkeypatch.setattr(assignments, "MAX_WAITING", 10)
    async with with_a_canary(models) as (world, http):
        with monkeypatch.context() as outage:
            outage.setattr(http.context.bus, "append", down)
            began = world.time
            await completions(http, "prod", named(15))
            assert world.time - began < 2
            await asyncio.sleep(30)
        await asyncio.sleep(60)
        assert sum((await measured(http, "/aliases/prod/canary"))["traffic"]["users"]) == 10
        await completions(http, "prod", named(15))
        assert sum((await measured(http, "/aliases/prod/canary"))["traffic"]["users"]) == 15


@virtual
async def test_feedback_that_cannot_count_is_refused_with_its_reason(models):
    async with open_world(models, services=()) as world, world.gateway() as http:
        for body, words in [
            ('"value": NaN, "user": "u"', "finite"),
            ('"value": 1e300, "user": "u"', "value"),
            ('"value": "good", "user": "u"', "number"),
            ('"value": 1', "either completion_id or user"),
            ('"value": 1, "user": ""', "either completion_id or user"),
            (f'"value": 1, "user": "u", "completion_id": "{COMPLETION}"', "either"),
            (f'"value": 1, "completion_id": "{COMPLETION[:-1]}"', "whole `id`"),
            ('"value": 1, "user": "u", "comment": "So rude!"', "unknown field"),
            ('"value": 1, "user": "u", "metric": "It called me names"', "metric"),
        ]:
            content, headers = f'{{"metric": "m", {body}}}', {"Content-Type": "application/json"}
            answer = await http.post("/feedback", content=content, headers=headers)
            assert words in refused(answer, 422)
        assert not [each for each in world.events if each.data.topic is Topic.FEEDBACK]
        receipts = [await feedback(http, "m", 1, user=user) for user in (7, "7")]
        assert receipts[0] == receipts[1]
