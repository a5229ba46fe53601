"""A forgotten user's text leaves every export at once, and then the bus."""

import asyncio
import json
import subprocess
import time
import uuid
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import pytest
from aiokafka.admin import NewTopic

from tests.simulation.endpoints import endpoint_settings
from tests.simulation.world import open_world
from tests.support.chat_fixture import completions, open_chat_fixture, stub_engine
from tests.support.installation import eventually, installation, on_kafka
from tests.support.virtual import ok, refused, virtual
from tiltyard import AsyncClient
from tiltyard.commands.bus_access import in_context
from tiltyard.commands.operate.events import events
from tiltyard.operations.copy import copy
from tiltyard_chassis.bus import Outgoing, Partition, open_bus
from tiltyard_chassis.bus.kafka_topics import admin_client, retention_risks
from tiltyard_chassis.pseudonyms import pseudonym
from tiltyard_chassis.settings import Settings
from tiltyard_schemas import BattleJudged, BattleOpened, Erased, ErasureRequested, Topic

ANN = "ann@example.com"


@asynccontextmanager
async def two_endpoints(models):
    async with (
        open_world(models, endpoints=endpoint_settings("a", "b")) as world,
        world.gateway() as http,
        world.gateway() as other,
    ):
        for name in "ab":
            ok(await http.post("/submissions", json={"submission_id": name, "endpoint": name}))
        await world.until(world.settled)
        yield world, http, other


async def battle(http, user, text):
    body = {"messages": [{"role": "user", "content": text}], "user": user}
    name = ok(await http.post("/battles", json=body))["battle_id"]
    assert ok(await http.post(f"/battles/{name}/vote", json={"winner": "a"}))["counted"]
    return name


async def exported(http, path="/preferences"):
    lines = (await http.get(path, params={"format": "messages"})).text.splitlines()
    return sorted(json.loads(each)["prompt"][-1]["content"] for each in lines)


def tombstones(world):
    partitions = (e for at, e in world.log.records.items() if at.topic is Topic.CONVERSATIONS)
    return {each.key.decode() for records in partitions for each in records if not each.value}


@virtual
async def test_text_is_hidden_with_no_reaper_and_later_text_and_ratings_stay(models):
    async with two_endpoints(models) as (world, http, other):
        first = await battle(http, ANN, "Ann 1")
        await battle(http, "bob", "Bob")
        await battle(http, None, "Nobody")
        assert await exported(other) == ["Ann 1", "Bob", "Nobody"]
        await world.stop("reaper")
        answer = await http.post("/users/forget", json={"users": [ANN]})
        assert (answer.status_code, answer.json()[0]["battles"]) == (202, None)
        for path in ("/preferences", "/submissions/a/preferences"):
            assert await exported(other, path) == ["Bob", "Nobody"]

        second = await battle(other, ANN, "Ann 2")
        world.start("reaper")
        await world.until(lambda: world.of_type(Erased), 30)
        assert (tombstones(world), await exported(http)) == ({first}, ["Ann 2", "Bob", "Nobody"])
        again = ok(await http.post("/users/forget", json={"users": [ANN, "Bob"]}))
        assert [each["battles"] for each in again] == [1, 0]
        assert (tombstones(world), await exported(http)) == ({first, second}, ["Bob", "Nobody"])
        await asyncio.sleep(15)
        assert [each["num_battles"] for each in ok(await http.get("/leaderboard"))] == [4, 4]
        assert not any(ANN.encode() in e.value for some in world.log.records.values() for e in some)
        refused(await http.post("/users/forget", json={"users": [""]}), 422)
        await battle(http, 4711, "A number")
        assert ok(await http.post("/users/forget", json={"users": ["4711"]}))[0]["battles"] == 1


@virtual
async def test_text_in_flight_is_not_kept_and_what_a_stalled_gateway_writes_is_erased(models):
    async with two_endpoints(models) as (world, http, other):
        world.endpoints["a"].seconds = 8
        answering = asyncio.create_task(battle(http, ANN, "In flight"))
        await asyncio.sleep(1)
        assert ok(await other.post("/users/forget", json={"users": [ANN]}))[0]["battles"] == 0
        assert not answering.done()
        await answering
        assert world.of_type(BattleOpened)[-1].data.text is None

        text = {"conversation": {"memory": "Late"}, "reply_a": "A", "reply_b": "B"}
        pair, name = {"model_a": "a", "model_b": "b"}, pseudonym(world.installation, ANN)
        await http.context.publish("late", BattleOpened(**pair, text=text, pseudonym=name))
        await http.context.publish("late", BattleJudged(**pair, winner="model_a"))
        assert await exported(other) == []
        await world.until(lambda: tombstones(world) == {"late"}, 30)


def test_the_events_command_and_a_backup_leave_out_text_that_is_not_yet_erased(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("TILTYARD_HOME", str(tmp_path))
    monkeypatch.setattr("tiltyard.commands.bus_access.configure_logs", lambda *_: None)
    (tmp_path / "log.sqlite").touch()

    async def write(context):
        for name in ("ann", "bob"):
            text = {"conversation": {"memory": f"{name}'s words"}, "reply_a": "A", "reply_b": "B"}
            await context.publish(
                name, BattleOpened(model_a="a", model_b="b", text=text, pseudonym=name)
            )
        await context.publish("ann", ErasureRequested())

    async def back_up(context):
        target = Settings(home=tmp_path, bus=f"sqlite:///{tmp_path}/backup.sqlite")
        await copy(context, target, adopt=True, dry_run=False)

    in_context(write)
    in_context(back_up)
    kept = b"".join(file.read_bytes() for file in tmp_path.glob("backup.sqlite*"))
    assert (b"bob's words" in kept, b"ann's words" in kept) == (True, False)
    events(topic=[Topic.CONVERSATIONS], as_json=True)
    assert [each["subject"] for each in json.loads(capsys.readouterr().out)] == ["bob"]


def read_by_another_client(kafka, topic):
    """Returns every value in a topic of one partition, as librdkafka reads it."""
    from confluent_kafka import Consumer, TopicPartition

    options = {"bootstrap.servers": kafka.address, "group.id": uuid.uuid4().hex}
    consumer, values = Consumer(options | {"enable.partition.eof": True}), []
    try:
        consumer.assign([TopicPartition(topic, 0, 0)])
        while not (message := consumer.poll(60)).error():
            values.append(message.value() or b"")
    finally:
        consumer.close()
    return b"".join(values)


async def as_0_1_0_made_it(settings, retention):
    """Creates `conversations`, and then starts as a service of this release does."""
    name, milliseconds = (
        f"{settings.topic_prefix}conversations",
        retention // timedelta(milliseconds=1),
    )
    config = {"cleanup.policy": "delete", "retention.ms": str(milliseconds)}
    async with admin_client(settings) as admin:
        await admin.create_topics([NewTopic(name, 1, 1, topic_configs=config)])
        async with open_bus(settings, service=True):
            (risk,) = await retention_risks(admin, settings)
    assert risk.wrong == {"retention.ms": str(milliseconds)}, "only how long it keeps is left"
    return name


@pytest.mark.parametrize("bus", ["embedded", pytest.param("kafka", marks=pytest.mark.soak)])
async def test_after_forget_the_text_is_nowhere_on_the_bus(bus, tmp_path, tiny_llama, request):
    given = {"partitions": 1, "erasure_lag_seconds": 2}
    if bus == "kafka":
        given |= on_kafka(kafka := request.getfixturevalue("kafka"))
        topic = await as_0_1_0_made_it(Settings(**given), timedelta(days=90))

    def stored(home=tmp_path):
        if bus == "kafka":
            return read_by_another_client(kafka, topic)
        # Closing one of those files in this process would drop SQLite's locks on it.
        return subprocess.check_output(["cat", *home.glob("log.sqlite*")])

    async def echo(_, body):
        return completions(f"{body['model']} heard {said}")

    async with (
        open_chat_fixture(tmp_path, **given) as fixture,
        stub_engine(echo, "a") as a,
        stub_engine(echo, "b") as b,
        fixture.gateway() as url,
        AsyncClient(url) as client,
    ):
        for engine in (a, b):
            await fixture.add(engine.model, tiny_llama, engine, generation_params={"best_of": 1})
        for number in range(24):
            user = (ANN, "bob")[number % 2]
            said = f"<{user[:3]}'s words> " * (1 + number**2)
            await client.vote((await client.battle(said, user=user)).battle_id, "a")
        assert b"ann's words" in stored()

        with installation(tmp_path, start=False, url=url, **given) as site:
            await asyncio.to_thread(site.start, "reaper")
            shown = await asyncio.to_thread(site.command, "forget", "--user", ANN)
            assert f"{ANN}: found the text of 12 battles." in shown
            left = [pair.chosen async for pair in client.preferences(None)]
            assert (len(left), any("ann's" in each for each in left)) == (12, False)
            if bus == "kafka":
                began = time.monotonic()
                await asyncio.to_thread(eventually, lambda: b"ann's words" not in stored(), 120, 1)
                print(f"Compacted after {time.monotonic() - began:.0f} s.")
            assert (b"ann's words" in stored(), b"bob's words" in stored()) == (False, True)
            if bus == "kafka":
                return
            (tmp_path / "copy").mkdir()
            copy = ("replay", "all", "--to", f"sqlite:///{tmp_path}/copy/log.sqlite")
            await asyncio.to_thread(site.command, *copy, "--to-store", tmp_path / "copy/store")

    # A copy has another name, and so other pseudonyms.
    with installation(tmp_path / "copy", start=False) as copied:
        await asyncio.to_thread(copied.start, "reaper", "gateway")
        assert b"bob's words" in stored(copied.home)
        assert copied.client.forget("bob")[0].battles == 12
        assert b"bob's words" not in stored(copied.home)


@pytest.mark.soak
async def test_on_kafka_text_expires_although_compaction_merges_it_with_newer_text(kafka):
    settings = Settings(partitions=1, erasure_lag_seconds=1, **on_kafka(kafka))
    topic, now = await as_0_1_0_made_it(settings, timedelta(days=90)), datetime.now(UTC)
    async with open_bus(settings) as bus:
        for days in (91, 60, 0):
            text, at = b"<%d days>" % days, Partition(Topic.CONVERSATIONS, 0)
            await bus.append([Outgoing(at, text, text, now - timedelta(days=days))])
        async with asyncio.timeout(120):
            while b"<91 days>" in (left := read_by_another_client(kafka, topic)):
                await bus.compact(Topic.CONVERSATIONS)
                await asyncio.sleep(1.5)
    assert left == b"<60 days><0 days>", "the topic's own period wins over the setting's 30 days"
