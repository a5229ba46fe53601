"""The real reaper on the virtual clock. Only its HTTP transport is replaced."""

import asyncio
import json
from collections import defaultdict
from contextlib import asynccontextmanager
from datetime import datetime
from itertools import pairwise
from urllib.parse import urlsplit

import pytest

from tests.simulation.process import Faults
from tests.simulation.world import open_world
from tests.support.virtual import UNSHARED, ok, submit, virtual
from tests.support.webhook_receiver import SECRET
from tiltyard.operations import rewind
from tiltyard_chassis.inference.endpoints.transport import NoAnswerError, Response
from tiltyard_chassis.settings import Settings
from tiltyard_schemas import (
    CanaryRollbackRequested,
    ShareRequested,
    TeardownRequested,
    TornDown,
    WebhookSettled,
)


class Receivers:
    def __init__(self):
        self.answer = defaultdict(lambda: lambda body: 204)
        """By receiver: given a body, a status, perhaps with headers, or "down" or "hung"."""
        self.attempts, self.taken = defaultdict(list), defaultdict(list)

    @asynccontextmanager
    async def send(self, url, headers, body):
        name, body = urlsplit(url).hostname.removesuffix(".invalid"), json.loads(body)
        self.attempts[name].append(asyncio.get_running_loop().time())
        await asyncio.sleep(0.05)
        if (answer := self.answer[name](body)) == "down":
            raise NoAnswerError("cannot be reached")
        if answer == "hung":
            await asyncio.Event().wait()
        status, more = answer if isinstance(answer, tuple) else (answer, {})
        if status < 300:
            self.taken[name].append(body | {"id": headers["webhook-id"]})
        yield Response(status, more, None)

    async def aclose(self):
        pass

    def got(self, name="ci"):
        return [(e["type"].partition(".")[2], e["data"]["submission_id"]) for e in self.taken[name]]


@pytest.fixture
def receivers(monkeypatch):
    outside = Receivers()
    monkeypatch.setattr("tiltyard_reaper.webhooks.notifier.HttpTransport", lambda: outside)
    return outside


def hooks(*names, **own):
    every = {name: {} for name in names} | own
    return {n: {"url": f"https://{n}.invalid/x", "secret": SECRET} | e for n, e in every.items()}


async def restart_with(world, webhooks):
    await world.stop("reaper")
    parsed = Settings(webhooks=webhooks).webhooks
    world.settings = world.settings.model_copy(update={"webhooks": parsed})
    world.start("reaper")
    await asyncio.sleep(10)


async def promote(http, name, **more):
    ok(await http.post(f"/submissions/{name}/promote", json={"alias": "prod", **more}))


@virtual
async def test_a_life_gives_each_notice_once_and_a_replay_none(models, receivers):
    settings = {"grace_seconds": 300, "webhook_warning_seconds": 100, "console_url": "https://y/"}
    webhooks = hooks("ci", pager={"events": ["failed", "submission.unhealthy"]})
    async with open_world(models, webhooks=webhooks, **settings) as world, world.gateway() as http:
        await asyncio.sleep(5)
        for name in "ab":
            await submit(world, http, name, labels={"run": name})
        await submit(world, http, "bad", model_repo=str(models / "bad"))
        for name in "aab":
            await promote(http, name)
        ok(await http.post("/aliases/prod/rollback"))
        (engine,) = world.engines.values()
        engine.replicas[0].hung = True
        await world.until(lambda: ("recovered", "a") in receivers.got())
        ok(await http.delete("/aliases/prod"))
        ok(await http.post("/submissions/b/deactivate", json={"reason": "Too dull."}))
        await world.until(lambda: world.of_type(TornDown, "b"))
        assert receivers.got() == [
            *(("ready", "a"), ("ready", "b"), ("failed", "bad")),
            *(("promoted", "a"), ("promoted", "b"), ("rolled_back", "a")),
            *(("unhealthy", "a"), ("recovered", "a"), ("retired", "b"), ("expiring", "b")),
        ]
        assert receivers.got("pager") == [("failed", "bad"), ("unhealthy", "a")]
        last = {each["type"].partition(".")[2]: each["data"] for each in receivers.taken["ci"]}
        assert (last["ready"]["labels"], last["promoted"]["previous"]) == ({"run": "b"}, "a")
        assert last["ready"]["url"] == "https://y/console/submissions/b"
        assert last["failed"]["cause"] == world.state.get("bad").failure.cause
        assert last["unhealthy"]["text"].startswith("a, b (serving prod) are unhealthy: ")
        assert last["retired"]["text"] == "b was deactivated. Too dull."
        deleted = world.of_type(TeardownRequested, "b")[0].time
        times = last["expiring"]["deleted_at"], receivers.taken["ci"][-1]["timestamp"]
        before = [(deleted - datetime.fromisoformat(each)).total_seconds() for each in times]
        assert before == pytest.approx([0, 100], abs=1)

        await world.stop()
        bus = http.context.bus
        await rewind.rewind(bus, await rewind.plan(bus, "all", rewind.Start()))
        world.start("quantizer", "deployer", "stress", "scorer", "reaper", "reaper")
        await asyncio.sleep(120)
        assert len(receivers.attempts["ci"]) == 10


@virtual
async def test_each_step_of_a_canary_and_its_rollback_is_a_notice(models, receivers):
    webhooks = hooks(ci={"events": ["promoted", "rolled_back"]})
    async with open_world(models, webhooks=webhooks) as world, world.gateway() as http:
        await submit(world, http, "a", "b")
        await promote(http, "a")
        request = http.context.request
        for share in (0.05, 0.05, 0.5):
            await request("b", ShareRequested(alias="prod", share=share))
        for seen in (1, 3):
            await request("prod", CanaryRollbackRequested(canary=1, seen=seen, reason="Retries."))
        await request("b", ShareRequested(alias="prod", share=0.5, force=True))
        await promote(http, "b")
        await asyncio.sleep(5)
        got = [each["data"] for each in receivers.taken["ci"][1:]]
        assert [(each["text"], each["share"], each.get("automatic")) for each in got] == [
            ("b gets 5% of the users of prod.", 0.05, None),
            ("b gets 50% of the users of prod.", 0.5, None),
            ("The canary of b on prod was rolled back. Retries.", 1, True),
            ("b gets 50% of the users of prod.", 0.5, None),
            ("b was promoted to prod, in place of a.", 1, None),
        ]


@virtual
async def test_a_receiver_gets_what_happened_while_the_reaper_was_down_and_no_history(
    models, receivers
):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "a", "b")
        await promote(http, "a")
        await restart_with(world, hooks("ci"))
        await world.stop("reaper")
        await promote(http, "b")
        ok(await http.post("/aliases/prod/rollback"))
        await restart_with(world, hooks("ci", "late"))
        assert receivers.got() == [("promoted", "b"), ("rolled_back", "a")]
        for left in (hooks("late"), {}):
            await restart_with(world, left)
            await submit(world, http, f"while-{len(left)}")
            await asyncio.sleep(5)
        await restart_with(world, hooks("ci", "late"))
        await promote(http, "b")
        await asyncio.sleep(5)
        assert receivers.got()[2:] == [("promoted", "b")]
        assert receivers.got("late") == [("ready", "while-1"), ("promoted", "b")]


@virtual
async def test_a_teardown_is_announced_unless_it_is_paused_and_again_after_a_reprieve(
    models, receivers
):
    webhooks = hooks(ci={"events": ["expiring"]})
    async with (
        open_world(models, webhooks=webhooks, grace_seconds=60) as world,
        world.gateway() as http,
    ):
        await submit(world, http, "m")
        for action in ("deactivate", "reactivate"):
            ok(await http.post(f"/submissions/m/{action}"))
            await asyncio.sleep(10)
        ok(await http.post("/pause", json={}))
        ok(await http.post("/submissions/m/deactivate"))
        await asyncio.sleep(120)
        (warning,) = receivers.taken["ci"]
        assert warning["data"]["text"].endswith("To keep it: tiltyard reactivate m")
        ok(await http.post("/resume", json={}))
        await world.until(lambda: world.of_type(TornDown))
        texts = [each["data"]["text"] for each in receivers.taken["ci"][1:]]
        assert texts == ["m is being deleted, since it is inactive."]


@virtual
async def test_a_teardown_that_comes_sooner_than_was_announced_is_announced_again(
    models, receivers
):
    settings = {
        "grace_seconds": 600,
        "short_grace_seconds": 20,
        "webhooks": hooks(ci={"events": ["expiring"]}),
    }
    settings["hardware"] = {"cpu": {"serving_gpus": 1}}
    async with open_world(models, **settings) as world, world.gateway() as http:
        await submit(world, http, "m", dedicated=True)
        ok(await http.post("/submissions/m/deactivate"))
        await asyncio.sleep(60)
        await submit(world, http, "next", dedicated=True)
        first, last = (receivers.taken["ci"][n]["data"]["deleted_at"] for n in (0, -1))
        deleted = world.of_type(TeardownRequested, "m")[0].time
        early = [(datetime.fromisoformat(each) - deleted).total_seconds() for each in (first, last)]
        assert early[0] > 400
        assert early[1] == pytest.approx(0, abs=2)


@virtual
async def test_an_unhealthy_notice_names_the_alias_whose_canary_it_is(models, receivers):
    webhooks = hooks(ci={"events": ["unhealthy"]})
    async with open_world(models, webhooks=webhooks) as world, world.gateway() as http:
        await submit(world, http, "a", "b", dedicated=True)
        await promote(http, "a")
        await promote(http, "b", share=0.05)
        world.engines[ok(await http.get("/submissions/b"))["deployment"]].replicas[0].hung = True
        await world.until(receivers.got)
        assert receivers.taken["ci"][0]["data"]["aliases"] == ["prod"]


@virtual
async def test_a_failing_receiver_delays_no_other_and_is_tried_less_and_less(models, receivers):
    slow_down = iter([(429, {"retry-after": "40"})])
    receivers.answer |= {
        "hung": lambda _: "hung",
        "down": lambda _: "down",
        "picky": lambda body: 400 if body["data"]["submission_id"] == "a" else 204,
        "busy": lambda _: next(slow_down, 204),
    }
    webhooks = hooks("hung", "down", "picky", "busy", "ci")
    async with open_world(models, webhooks=webhooks) as world, world.gateway() as http:
        await asyncio.sleep(5)
        await submit(world, http, "a")
        assert receivers.got() == [("ready", "a")]
        await asyncio.sleep(400)
        pauses = [later - earlier for earlier, later in pairwise(receivers.attempts["down"])]
        assert all(2**n / 2 <= pause <= 2**n + 1 for n, pause in enumerate(pauses, 1))
        assert len(pauses) >= 6
        first, second = receivers.attempts["busy"]
        assert second - first >= 40

        del receivers.answer["down"]
        await submit(world, http, "b")
        assert receivers.got("picky") == [("ready", "b")]
        assert sorted(receivers.got("down")) == receivers.got() == [("ready", e) for e in "ab"]


@virtual
async def test_a_notice_is_dropped_when_it_is_too_old_or_its_receiver_is_gone(models, receivers):
    receivers.answer |= {"gone": lambda _: 410, "down": lambda _: "down"}
    settings = {"webhooks": hooks("gone", "down"), "webhook_retry_seconds": 60}
    async with open_world(models, **settings) as world, world.gateway() as http:
        await asyncio.sleep(5)
        await submit(world, http, "a")
        await asyncio.sleep(400)
        assert [each.data.delivered for each in world.of_type(WebhookSettled)] == [False] * 2
        assert len(receivers.attempts["gone"]) == 1
        assert 60 <= receivers.attempts["down"][-1] - receivers.attempts["down"][0] < 130


@virtual
async def test_slack_gets_a_users_text_as_text(models, receivers):
    webhooks = hooks(chat={"format": "slack", "secret": None, "events": ["retired"]})
    settings = {"webhooks": webhooks, "console_url": "https://y"}
    async with open_world(models, **settings) as world, world.gateway() as http:
        await submit(world, http, "m")
        reason = "<!channel> R&D says <https://evil.invalid|click>"
        ok(await http.post("/submissions/m/deactivate", json={"reason": reason}))
        await asyncio.sleep(5)
        (body,) = receivers.taken["chat"]
        assert body["text"] == (
            "m was deactivated. &lt;!channel&gt; R&amp;D says &lt;https://evil.invalid|click&gt;\n"
            "https://y/console/submissions/m"
        )
        assert body["mrkdwn"] is False


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.soak) for n in range(1, 20))]
)
@virtual
async def test_through_crashes_of_two_reapers_each_notice_arrives_under_one_id(
    models, receivers, seed
):
    settings = {"webhooks": hooks("ci"), "grace_seconds": 30, **UNSHARED}
    async with open_world(models, seed, **settings) as world, world.gateway() as http:
        world.start("reaper")
        await asyncio.sleep(5)
        await submit(world, http, "a", "b", "c")
        await world.stop("quantizer", "deployer", "stress", "scorer")
        receivers.answer["ci"] = lambda _: world.random.choice([204, 204, 503, "down"])
        world.faults = Faults(crash=0.08, freeze=0.02, error=0.1, duplicate=0.1, delay=0.1)
        reapers = set(world.processes)
        for name in "ab" * 6:
            await promote(http, name)
            await asyncio.sleep(7)
        ok(await http.post("/submissions/c/deactivate"))
        await asyncio.sleep(60)
        assert any(each.dead for each in reapers)
        world.faults = Faults()
        del receivers.answer["ci"]
        await asyncio.sleep(300)
    ids = [each["id"] for each in receivers.taken["ci"]]
    assert sorted(dict(zip(ids, receivers.got(), strict=True)).values()) == [
        ("expiring", "c"),
        *(("promoted", name) for name in sorted("ab" * 6)),
        *(("ready", name) for name in "abc"),
        ("retired", "c"),
    ]
