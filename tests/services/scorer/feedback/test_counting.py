import asyncio
import json

import pytest

from tests.simulation.outside import _Reader
from tests.support.traffic import (
    chat_and_report,
    complete,
    completions,
    feedback,
    in_production,
    measured,
    named,
    promote,
    with_a_canary,
    with_an_experiment,
)
from tests.support.virtual import ok, record, refused, submit, virtual
from tiltyard_chassis.bus import Outgoing
from tiltyard_chassis.pseudonyms import pseudonym
from tiltyard_gateway.traffic.routing import Router
from tiltyard_schemas import (
    CanaryRollbackRequested,
    DeadLettered,
    FeedbackGiven,
    MetricsMeasured,
    Topic,
    UsersAssigned,
)
from tiltyard_schemas.completion_ids import split_key
from tiltyard_scorer.feedback import counting
from tiltyard_scorer.feedback.ledgers import Ledgers
from tiltyard_scorer.feedback.saved_ledgers import FEEDBACK

CANARY, TRIAL = "/aliases/prod/canary", "/experiments/trial"


def means(report):
    return [(each["users"], each["mean"]) for each in report["arms"]]


async def retries_of_the_candidate(http, users):
    """Only the retries are reported, and only the candidate's users have any."""
    await chat_and_report(http, "prod", users, "retry", {"new": 1}.get)


@virtual
async def test_a_worse_canary_is_rolled_back_once_and_a_better_one_is_not(models):
    async with in_production(models) as (world, http):
        guard = {"metric": "retry", "zero_if_missing": True}
        ok(await promote(http, "new", share=0.4, better="higher", **guard))
        await retries_of_the_candidate(http, named(30))
        early = await measured(http, f"{CANARY}/metrics/retry")
        assert (early["arms"][1]["verdict"], early["arms"][1]["ci_low"]) == ("undecided", None)
        ok(await promote(http, "new", share=0.5))
        await retries_of_the_candidate(http, named(70, 30))
        report = await measured(http, f"{CANARY}/metrics/retry", history=True)
        assert [each["arms"][1]["verdict"] for each in report["history"]][-1] == "better"
        assert report["history"][0]["arms"][1]["verdict"] == "undecided"
        assert ok(await http.get(CANARY))["status"] == "running"
        plain = ok(await http.get(f"{CANARY}/metrics/retry?zero_if_missing=false"))
        assert "--zero-if-missing" in plain["warnings"][0]
        assert "They have retry" in ok(await http.get(f"{CANARY}/metrics/retyr"))["warnings"][0]

        ok(await promote(http, "new", share=0.5, better="lower", **guard))
        canary = await measured(http, CANARY)
        assert (canary["status"], canary["shares"]) == ("rolled_back", [0.4, 0.5])
        assert "Its retry was 1 against 0" in canary["reason"]
        assert len(world.of_type(CanaryRollbackRequested)) == 1
        assert {each["model"] for each in await completions(http, "prod", named(20))} == {"old"}
        assert (await record(http, "new"))["status"] == "deployed"
        assert "was rolled back" in refused(await promote(http, "new"), 409)
        assert ok(await http.get(f"{CANARY}/metrics/retry"))["final"]


@virtual
async def test_a_rejected_candidate_comes_back_only_by_force_and_with_its_guard(models):
    async with in_production(models) as (world, http):
        await submit(world, http, "third")
        for name in ("new", "old"):
            ok(await promote(http, name))
        ok(await promote(http, "new", share=0.1, metric="retry", better="lower"))
        ok(await promote(http, "old"))
        assert "was rolled back" in refused(await http.post("/aliases/prod/rollback"), 409)
        ok(await promote(http, "third", share=0.1))
        assert "was rolled back" in refused(await promote(http, "new"), 409)
        ok(await http.post("/aliases/prod/rollback"))
        assert "was rolled back" in refused(await promote(http, "new", share=0.5), 409)
        ok(await promote(http, "new", share=0.5, force=True))
        assert ok(await http.get(CANARY))["guard"]["metric"] == "retry"
        ok(await promote(http, "new"))


@virtual
async def test_a_candidate_whose_requests_fall_back_is_warned_of(models, monkeypatch):
    async with with_a_canary(models) as (_, http):
        monkeypatch.setattr(Router, "_healthy", lambda _, name: name == "old")
        assert {each["model"] for each in await completions(http, "prod", named(20) * 2)} == {"old"}
        traffic = (await measured(http, CANARY))["traffic"]
        assert f"for {traffic['users'][1]} of its users" in traffic["warnings"][0]


@virtual
async def test_an_automatic_rollback_is_void_if_an_operator_acted_in_between(models, monkeypatch):
    guard = counting.FeedbackCounter._guard

    async def overtaken(counter, canary, figures):
        if counting.rollback_for(canary, figures):
            ok(await promote(http, "new", share=0.5, metric="thumb", better="higher"))
        await guard(counter, canary, figures)

    monkeypatch.setattr(counting.FeedbackCounter, "_guard", overtaken)
    async with in_production(models) as (world, http):
        retry = {"metric": "retry", "better": "lower", "zero_if_missing": True}
        ok(await promote(http, "new", share=0.5, **retry))
        await retries_of_the_candidate(http, named(80))
        assert (await measured(http, CANARY))["status"] == "running"
        (request,) = world.of_type(CanaryRollbackRequested)
        assert "in between" in world.state.why_void(request)


@virtual
async def test_feedback_counts_once_whenever_and_wherever_it_arrives(models):
    async with with_an_experiment(models) as (world, http), world.gateway() as other:
        await feedback(other, "minutes", 1000, user="ann")
        await feedback(other, "minutes", 1000, user="a stranger")
        await asyncio.sleep(60)
        await feedback(other, "minutes", 10, user="ann", id="session-1")
        first, second = await completions(http, "trial", ["ann", "ann"])
        for gateway, value in ((other, 1), (http, 1), (http, 0)):
            await feedback(gateway, "thumb", value, completion_id=first["id"])
            await feedback(gateway, "minutes", 10, user="ann", id="session-1")
        await http.context.publish(second["id"], FeedbackGiven(metric="thumb", value=0))
        ann = pseudonym(world.installation, "ann")
        event = http.context.event(ann, FeedbackGiven(metric="minutes", value=20), source="app")
        await http.context.publish_all([event, event])
        elsewhere = await complete(http, "prod", "ann")
        await feedback(http, "thumb", 100, completion_id=elsewhere["id"])

        arm = ["old", "new"].index(first["model"])
        for metric, mean in (("thumb", 0.5), ("minutes", 15)):
            found = means(await measured(http, f"{TRIAL}/metrics/{metric}"))
            assert (found[arm], found[1 - arm]) == ((1, mean), (0, None))


@virtual
async def test_an_experiment_counts_only_the_feedback_given_while_it_ran(models):
    async with in_production(models) as (world, http):

        async def rate(value):
            await feedback(http, "stars", value, user="ann")
            await feedback(http, "stars", value, completion_id=ids.pop())
            return max(means(await measured(http, f"{TRIAL}/metrics/stars")))

        ok(await http.post("/experiments", json={"name": "trial", "arms": ["old", "new"]}))
        ids = [(await complete(http, "trial", "ann"))["id"]]
        assert await rate(100) == (0, None)
        ok(await http.post(f"{TRIAL}/start"))
        ids = [each["id"] for each in await completions(http, "trial", ["ann"] * 5)]
        assert await rate(2) == (1, 2)
        for step, value, mean in (("freeze", 100, 2), ("start", 4, 3), ("end", 100, 3)):
            ok(await http.post(f"{TRIAL}/{step}"))
            assert await rate(value) == (1, mean)

        published = len(world.of_type(MetricsMeasured))
        backdated = http.context.event(ids.pop(), FeedbackGiven(metric="stars", value=100))
        began = world.of_type(UsersAssigned)[0].time
        world.log.append([Outgoing(FEEDBACK, None, backdated.encode(), began)])
        await world.stop("scorer")
        world.start("scorer")
        report = await measured(http, f"{TRIAL}/metrics/stars")
        assert (max(means(report)), report["final"]) == ((1, 3), True)
        assert len(world.of_type(MetricsMeasured)) == published


@virtual
async def test_a_restart_reads_only_what_came_after_the_saved_count(models, monkeypatch):
    async with in_production(models, snapshot_records=10) as (world, http):
        ok(await promote(http, "new", share=0.5))
        answers = await completions(http, "prod", named(20))
        for each in answers:
            await feedback(http, "thumb", 1, completion_id=each["id"])
        await asyncio.sleep(60)
        await world.stop("scorer")
        await feedback(http, "thumb", 0, completion_id=answers[0]["id"])
        await feedback(http, "thumb", 1, completion_id=(await complete(http, "prod", "bo"))["id"])
        applied, apply = [], Ledgers.apply
        monkeypatch.setattr(Ledgers, "apply", lambda *given: applied.append(apply(*given)))
        world.start("scorer", "scorer")
        found = means(await measured(http, f"{CANARY}/metrics/thumb"))
        assert (sum(users for users, _ in found), {mean for _, mean in found}) == (21, {1})
        assert len(applied) == 3


@virtual
async def test_a_lagging_scorer_that_takes_over_keeps_the_saved_count(models, monkeypatch):
    async with in_production(models, snapshot_records=10) as (world, http):
        (first,) = (each for each in world.processes if each.service == "scorer")
        world.start("scorer")
        await asyncio.sleep(5)
        standby, deliver, awake = world.processes[-1], _Reader.deliver, asyncio.Event()

        async def lagging(reader):
            if reader.process is standby and Topic.SUBMISSION_CREATED in reader.topics:
                await awake.wait()
            return await deliver(reader)

        monkeypatch.setattr(_Reader, "deliver", lagging)
        ok(await promote(http, "new", share=0.5))
        for each in await completions(http, "prod", named(20)):
            await feedback(http, "thumb", 1, completion_id=each["id"])
        await asyncio.sleep(40)
        first.kill()
        await asyncio.sleep(15)
        awake.set()
        await feedback(http, "thumb", 1, completion_id=(await complete(http, "prod", "bo"))["id"])
        found = means(await measured(http, f"{CANARY}/metrics/thumb"))
        assert sum(users for users, _ in found) == 21


@virtual
async def test_a_scorer_that_has_not_seen_a_canary_end_leaves_its_final_figures(models):
    async with with_a_canary(models) as (world, http):
        await chat_and_report(http, "prod", named(20), "thumb", lambda _: 1)
        await measured(http, f"{CANARY}/metrics/thumb")
        last = world.of_type(MetricsMeasured)[-1]
        # Another scorer has concluded it, and this one's view is behind.
        await http.context.publish(last.subject, last.data.model_copy(update={"final": True}))
        await asyncio.sleep(30)
        assert world.of_type(MetricsMeasured)[-1].data.final


@pytest.mark.parametrize("by_its_successor", [False, True])
@virtual
async def test_final_figures_that_a_stale_scorer_overwrites_are_restored(models, by_its_successor):
    async with with_a_canary(models) as (world, http):
        path, answers = f"{CANARY}/metrics/thumb", await completions(http, "prod", named(20))
        for some in (answers[:10], answers[10:]):
            for each in some:
                await feedback(http, "thumb", 1, completion_id=each["id"])
            await measured(http, path)
        ok(await promote(http, "new"))
        final, stale = await measured(http, path), world.of_type(MetricsMeasured)[0]
        assert (final["final"], stale.data.final) == (True, False)
        if by_its_successor:
            await world.stop("scorer")
            world.start("scorer")
            await asyncio.sleep(20)
        await http.context.publish(stale.subject, stale.data)
        assert await measured(http, path) == final


@virtual
async def test_a_producers_mistakes_are_dead_letters_and_lopsided_arms_a_warning(models):
    async with with_an_experiment(models) as (world, http):
        good = http.context.event("0" * 32, FeedbackGiven(metric="m", value=1)).as_json()
        for change in ({"subject": "ann"}, {"data": {"metric": "m", "value": float("nan")}}):
            value = json.dumps(good | change).encode()
            world.log.append([Outgoing(FEEDBACK, None, value, http.context.clock.now())])

        async def assign(arm, numbers):
            users = UsersAssigned(step=0, arm=arm, units=[f"{each:016x}" for each in numbers])
            await http.context.publish(split_key("experiment:trial"), users)
            return (await measured(http, TRIAL))["traffic"]["warnings"]

        await assign(0, range(1000))
        assert not await assign(1, range(1000, 1950))
        assert "do not match their weights" in (await assign(0, range(2000, 2200)))[0]
        reasons = [each.data.reason for each in world.of_type(DeadLettered)]
        assert ["pseudonym" in reasons[0], "finite" in reasons[1], len(reasons)] == [True, True, 2]
