"""Every service as a process of its own, on Apache Kafka."""

import json
import os
import re
import time
from collections import Counter
from random import Random

import pytest

from tests.support.installation import cloud_event, eventually, installation, on_kafka
from tiltyard_chassis.bus import Outgoing, Partition, partition_for
from tiltyard_chassis.bus.consumer_groups import lags
from tiltyard_chassis.runtime.clock import SystemClock
from tiltyard_schemas import (
    InstallationNamed,
    ProfileLevelMeasured,
    StageInterrupted,
    StageStarted,
    Topic,
)

POLL_INTERVAL = 3


@pytest.fixture(scope="module")
def site(kafka, tmp_path_factory):
    settings = on_kafka(kafka) | {"kafka_poll_interval_seconds": POLL_INTERVAL}
    with installation(tmp_path_factory.mktemp("kafka"), **settings) as started:
        yield started


def lag(site, group):
    return sum(each.lag for each in site.on_bus(lags) if each.group == group)


def test_records_from_apaches_console_producer_run_a_whole_life(site, kafka):
    prefix, spec = site.settings.topic_prefix, site.tiny()
    created = {
        n: cloud_event("SubmissionCreated", n, **spec) for n in ("keyed", "keyless", "stray")
    }
    topic = f"{prefix}submission-created"
    kafka.console_produce(topic, ["x\tnot JSON", f"keyed\t{created['keyed']}"])
    kafka.console_produce(topic, [created["keyless"]], keyed=False)

    async def misplace(bus):
        at = partition_for(bus, Topic.SUBMISSION_CREATED, "stray")
        wrong = Partition(at.topic, (at.number + 1) % 3)
        await bus.append(
            [Outgoing(wrong, b"stray", created["stray"].encode(), SystemClock().now())]
        )

    site.on_bus(misplace)
    for name in created:
        eventually(lambda name=name: site.client.status(name).status == "deployed")
        assert site.client.chat(name, "Hello").model_output
    (letter,) = site.command("dead-letters", "--json")
    assert "not a CloudEvent" in letter["reason"]

    site.stop("reaper")
    site.own_settings["reaper"] = {"grace_seconds": 1}
    site.start("reaper")
    requests = [cloud_event("DeactivationRequested", name) for name in created]
    kafka.console_produce(f"{prefix}control", requests, keyed=False)
    for name in created:
        site.wait(name, "torndown")
    assert not site.engines()
    assert not [path for path in (site.home / "store").rglob("*") if path.is_file()]


def test_a_job_outlasts_the_poll_interval_with_no_rebalance(site, kafka):
    # Reading a pipe blocks the quantizer's thread until the test writes to it.
    pipe, client = site.models / "calibration.txt", site.client
    os.mkfifo(pipe)
    site.stop("quantizer")
    site.own_settings["quantizer"] = {"calibration_file": pipe, "calibration_tokens": 256}
    site.start("quantizer")
    client.submit(site.tiny() | {"profile": "w4a16-calibrated"}, "slow")
    eventually(lambda: client.status("slow").stages[0].state == "running")

    def rebalances():
        group = re.escape(f"{site.settings.topic_prefix}quantizer")
        return len(re.findall(f"Preparing to rebalance group {group} ", kafka.log()))

    before = rebalances()
    time.sleep(3 * POLL_INTERVAL)
    assert lag(site, "quantizer") == 1
    assert rebalances() == before > 0
    pipe.write_text("The herald called the riders to the field.\n\n" * 50)
    site.wait("slow")
    starts = [e.data for e in site.events(Topic.RESULTS) if e.subject == "slow"]
    assert [e.start for e in starts if isinstance(e, StageStarted) and e.stage == "quantize"] == [1]
    eventually(lambda: lag(site, "quantizer") == 0)
    client.teardown("slow")
    site.wait("slow", "torndown")


def test_killing_any_service_ends_in_the_same_status_and_artifact(site):
    client = site.client
    (calm,) = site.deploy("calm")
    manifest = "tiltyard-manifest.json"
    files = json.loads((site.home / "store" / calm.artifact.folder / manifest).read_text())["files"]
    for service, stage in [
        ("quantizer", "quantize"),
        ("deployer", "deploy"),
        ("stress", "check"),
        ("scorer", "safety"),
        ("gateway", "quantize"),
        ("reaper", "profile"),
    ]:
        name = f"no-{service}"
        client.submit(site.tiny(name, seed=0), name)

        def begun(name=name, stage=stage):
            return any(each.stage == stage and each.started for each in client.status(name).stages)

        eventually(begun, pause=0.005)
        site.kill(service)
        site.start(service)
        record = site.wait(name)
        assert record.status == calm.status == "deployed"
        folder = site.home / "store" / record.artifact.folder
        assert json.loads((folder / manifest).read_text())["files"] == files
        assert {path.name for path in folder.iterdir()} == {*files, manifest}
        ours = [record.deployment, calm.deployment]
        eventually(lambda ours=ours: sorted(site.engines()) == sorted(ours))
        assert [len(each) for each in site.engines().values()] == [1, 1]
        client.teardown(name)
    client.teardown("calm")


def test_a_profile_that_gets_sigterm_three_times_finishes_and_repeats_no_level(site):
    site.stop("stress")
    site.own_settings["stress"] = {"profile_batches": "1,2,3,4,5", "profile_samples": 40}
    site.start("stress")
    spec = site.tiny()
    site.client.submit(spec | {"generation_params": {"max_input_tokens": 32, "best_of": 2}}, "p")

    def levels():
        return sum("in flight:" in line.message for line in site.client.logs("p"))

    for _ in range(3):
        eventually(lambda done=levels(): levels() > done, pause=0.02)  # noqa: B008
        assert site.stop("stress") == [0]
        site.start("stress")
    record = site.wait("p")
    results = [event.data for event in site.events(Topic.RESULTS) if event.subject == "p"]
    measured = [each.level for each in results if isinstance(each, ProfileLevelMeasured)]
    assert [level.batch_size for level in measured] == [1, 2, 3, 4, 5]
    assert [e.latency_mean for e in record.latencies] == [e.latency_mean for e in measured]
    assert sum(isinstance(each, StageInterrupted) for each in results) == 3


@pytest.mark.parametrize("count", [20_000, pytest.param(100_000, marks=pytest.mark.soak)])
def test_votes_through_two_killed_faust_workers_are_tallied_exactly(kafka, tmp_path, count):
    random, names = Random(0), [f"m{number}" for number in range(12)]
    votes, battles, wins = [], Counter(), Counter()
    for number in range(count * 9 // 10):
        a, b = random.sample(names, 2)
        winner = random.choice(["model_a", "model_b", "tie"])
        battles.update((a, b))
        wins.update({"model_a": (a, a), "model_b": (b, b), "tie": (a, b)}[winner])
        votes.append((f"b{number}", {"model_a": a, "model_b": b, "winner": winner}))
        if number % 9 == 0:
            battle, earlier = random.choice(votes)
            votes.append((battle, earlier | {"winner": "model_b"}))
    assert len(votes) == count
    first, second = count // 5, count * 3 // 5

    def publish(kind, topic, some):
        async def append(bus):
            now = SystemClock().now()
            values = ((name, cloud_event(kind, name, **data).encode()) for name, data in some)
            await bus.append(
                [Outgoing(partition_for(bus, topic, n), n.encode(), v, now) for n, v in values]
            )

        site.on_bus(append)

    def counted():
        standings = site.client.leaderboard()
        return {each.submission_id: (each.num_battles, 2 * each.num_wins) for each in standings}

    with installation(tmp_path, start=False, **on_kafka(kafka), retirement_policy="off") as site:
        site.start("gateway", "scorer", "scorer-2")
        publish(
            "SubmissionCreated",
            Topic.SUBMISSION_CREATED,
            [(n, {"model_repo": "o/n"}) for n in names],
        )
        publish("BattleJudged", Topic.BATTLES, votes[:first])
        for worker, some in (("scorer", votes[first:second]), ("scorer-2", votes[second:])):
            eventually(lambda worker=worker: site.metric(worker, "tiltyard_votes_total"))
            publish("BattleJudged", Topic.BATTLES, some)
            site.kill(worker)
            site.start(worker)
        expected = {name: (battles[name], wins[name]) for name in names}
        eventually(lambda: counted() == expected, 180, pause=1)
        eventually(lambda: lag(site, "scorer-ratings") == 0, pause=1)
        assert counted() == expected
        named = [e for e in site.events(Topic.CONTROL) if isinstance(e.data, InstallationNamed)]
        assert site.client.overview().installation == named[0].subject
