"""Real faults, at random, while real services work on Kafka, S3 and an API server."""

import os
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import psutil
import pytest

from benchmarks.history import vote
from tests.life.test_on_kubernetes import GPUS, charted
from tests.support.adapters import plain_adapter
from tests.support.installation import eventually, installation
from tests.support.kafka import on_java
from tests.support.kserve_controller import kserve_controller
from tests.support.kubernetes import api_server
from tests.support.s3 import seaweedfs
from tiltyard.services import PORTS
from tiltyard_chassis.bus.consumer_groups import lags
from tiltyard_schemas import Topic

pytestmark = pytest.mark.soak
SUBMISSIONS, VOTES, FAULTS, AT_ONCE = 200, 20_000, 100, 8
PATIENCE = 900
CONVERSATIONS = [f"Tell me story {number}." for number in range(8)]
STANDING = ("live", "judge")


class Storm:
    def __init__(self, site, controller, servers):
        self.site, self.controller, self.servers = site, controller, servers
        self.random, self.begun, self.ended = Random(0), [], Counter()
        self.over, self.evaluations, self.canaries = threading.Event(), Counter(), Counter()
        base, other = site.tiny(), site.tiny("other", seed=1)
        adapter = plain_adapter(base["model_repo"], site.models / "adapter")
        self.specs = (base, base | {"model_repo": str(adapter)}, other, other | {"dedicated": True})

    def deploy_the_standing(self):
        judge = self.site.tiny("judge", labels=("reward",)) | {"submission_type": "reward"}
        for name, spec in zip(STANDING, (self.specs[0], judge), strict=True):
            self.site.client.submit(spec | {"skip": ["profile"]}, name)
        for name in STANDING:
            self.site.wait(name)

    def live(self, number):
        """Every call is repeated until it is acknowledged, as a careful client's is."""
        client, name = self.site.client, f"m{number}"
        spec = self.specs[number % len(self.specs)]
        eventually(lambda: client.submit(spec, name), PATIENCE)
        self.begun.append(name)
        record = eventually(lambda: (r := client.status(name)).settled and r, PATIENCE, pause=1)
        problems = [stage.failure.cause for stage in record.stages if stage.failure]
        self.ended[record.status, *problems] += 1
        if record.status == "deployed" and number % 10 == 1:
            self.evaluate(name)
        if record.status == "deployed" and number % 20 == 6:
            self.try_as_a_worse_canary(name)
        self.tear_down(name)

    def tear_down(self, name):
        """A hold that outlived its evaluation or canary would refuse this."""
        client = self.site.client
        eventually(lambda: client.teardown(name), PATIENCE)
        eventually(lambda: client.status(name).status == "torndown", PATIENCE, pause=1)

    def evaluate(self, name):
        client, options = self.site.client, {"stop_early": False, "evaluation_id": f"of-{name}"}
        ask = partial(client.evaluate, CONVERSATIONS, [name, "live"], judge="judge", **options)
        record = eventually(lambda: (r := ask()).ended and r, PATIENCE, pause=1)
        verdicts = record.result and record.result.ratings[0].num_verdicts
        self.evaluations[record.failure.cause if record.failure else verdicts] += 1

    def try_as_a_worse_canary(self, name):
        """Each of its users retries, and none of the incumbent's does."""
        client, alias = self.site.client, f"app-{name}"
        eventually(lambda: client.promote("live", alias), PATIENCE)
        guarded = {"share": 0.5, "metric": "retry", "better": "lower"}
        eventually(lambda: client.promote(name, alias, **guarded), PATIENCE)
        for user in map(str, range(1000)):
            reply = eventually(partial(client.chat, alias, "Hi", user=user), PATIENCE)
            retried, about = int(reply.model_name == name), {"completion_id": reply.completion_id}
            eventually(partial(client.feedback, "retry", retried, **about), PATIENCE)
            if (canary := eventually(partial(client.canary, alias), PATIENCE)).status != "running":
                break
            time.sleep(0.1)
        self.canaries[canary.status, "Its retry" in (canary.reason or "")] += 1
        assert eventually(partial(client.chat, alias, "Hi"), PATIENCE).model_name == "live"

        def is_removed():
            return alias not in {each.name for each in client.aliases()}

        eventually(lambda: is_removed() or client.remove_alias(alias), PATIENCE)

    def cast_votes(self):
        random, fought = Random(1), Counter()
        for batch in range(100):
            eventually(
                lambda batch=batch: (
                    len(self.begun) > batch * SUBMISSIONS // 100 + 1 or self.over.is_set()
                ),
                PATIENCE,
            )
            pairs = [random.sample(self.begun[-10:], 2) for _ in range(VOTES // 100)]
            fought.update(name for pair in pairs for name in pair)

            async def append(bus, batch=batch, pairs=pairs):
                votes = [vote(bus, f"{batch}-{n}", *pair, random) for n, pair in enumerate(pairs)]
                await bus.append(votes + votes[:10])
                return True

            eventually(lambda append=append: self.site.on_bus(append), PATIENCE, pause=1)
        return fought

    def strike(self):
        kinds = [*self.servers] * 2 + ["engine"] * 15 + ["SIGSTOP"] * 20
        kinds += ["SIGKILL"] * (FAULTS - len(kinds))
        self.random.shuffle(kinds)
        for number, kind in enumerate(kinds):
            due = number * (SUBMISSIONS - AT_ONCE) // FAULTS
            eventually(lambda due=due: len(self.begun) > due or self.over.is_set(), PATIENCE)
            name = self.random.choice(sorted(self.site.processes))
            if kind in self.servers:
                self.servers[kind].restart()
                time.sleep(2)
            elif kind == "engine":
                self.kill_an_engine()
            elif kind == "SIGSTOP":
                self.site.processes[name].send_signal(signal.SIGSTOP)
                time.sleep(self.site.settings.kafka_session_seconds + self.random.uniform(1, 3))
                self.site.processes[name].send_signal(signal.SIGCONT)
            else:
                self.site.kill(name)
                self.site.start(name, wait=False)
            self.revive()
        return Counter(kinds)

    def revive(self):
        """A service that finds no Kafka as it starts says so and ends, and its pod starts again."""
        for name, process in list(self.site.processes.items()):
            if process.poll() is not None:
                assert "did not answer" in self.site.log(name)[-500:], self.site.log(name)[-3000:]
                self.site.start(name, wait=False)

    def kill_an_engine(self):
        pods = eventually(
            lambda: [pod for pod in self.controller.pods if pod.ready] or self.over.is_set(),
            PATIENCE,
        )
        if pods is not True:
            self.random.choice(pods).engine.kill()


@pytest.mark.timeout(3600)
def test_200_submissions_and_20_000_votes_through_100_faults(shared, tmp_path):
    with ExitStack() as stack:
        # A broker that was killed cannot register again until its old session has run out.
        kafka = stack.enter_context(on_java(tmp_path, None, {"broker.session.timeout.ms": 9000}))
        s3 = stack.enter_context(seaweedfs(Path(stack.enter_context(TemporaryDirectory()))))
        api = stack.enter_context(api_server(tmp_path, shared / "crds"))
        namespace, store = api.new_namespace(), s3.new_folder()
        controller = stack.enter_context(kserve_controller(api, namespace, s3, tmp_path))
        hardware = {"l40s": None, "pretend": GPUS | {"serving_gpus": 5}}
        place = (tmp_path / "home", kafka, s3, api, namespace, store)
        site = stack.enter_context(charted(*place, hardware=hardware))
        site.given |= {
            "retirement_policy": "off",
            "retry_seconds": 600,
            "kafka_request_seconds": 10,
        }
        site.start(*PORTS, "quantizer-2", "deployer-2", "scorer-2", "reaper-2")
        storm = Storm(site, controller, {"Kafka": kafka, "S3": s3, "API server": api})
        storm.deploy_the_standing()
        with ThreadPoolExecutor(2) as weather, ThreadPoolExecutor(AT_ONCE) as people:
            faults, votes = weather.submit(storm.strike), weather.submit(storm.cast_votes)
            for future in (faults, votes):
                future.add_done_callback(lambda done: done.exception() and print(done.exception()))
            try:
                list(people.map(storm.live, range(SUBMISSIONS)))
            finally:
                storm.over.set()
        print(f"Faults: {dict(faults.result())}\nEnds: {dict(storm.ended)}")
        print(f"Evaluations: {dict(storm.evaluations)}\nCanaries: {dict(storm.canaries)}")
        for name in STANDING:
            storm.tear_down(name)

        def counted():
            return {each.submission_id: each.num_battles for each in site.client.leaderboard()}

        eventually(lambda: not any(each.lag for each in site.on_bus(lags)), PATIENCE, pause=2)
        eventually(lambda: counted() == votes.result(), 120, pause=2)
        assert sum(counted().values()) == 2 * VOTES
        assert Counter(each.status for each in site.client.submissions()) == {
            "torndown": SUBMISSIONS + len(STANDING)
        }
        eventually(
            lambda: not (api.services(namespace) or controller.pods or s3.keys(f"{store}/t"))
        )
        assert not s3.client().list_multipart_uploads(Bucket=store.split("/")[2]).get("Uploads")
        assert not [
            e for e in psutil.Process().children(recursive=True) if "tiltyard_engine" in e.cmdline()
        ]
        assert not site.events(Topic.DEAD_LETTERS)
        assert storm.ended["deployed",] >= 0.95 * SUBMISSIONS
        assert not [end for end in storm.ended if "bug" in repr(end)]
        assert storm.evaluations[len(CONVERSATIONS)] == storm.evaluations.total() >= 18
        assert storm.canaries["rolled_back", True] == storm.canaries.total() >= 9
        site.all_running()


def test_a_full_disk_fails_one_submission_and_leaves_nothing(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]).returncode:
        pytest.skip("needs the right to mount a small tmpfs")
    try:
        with installation(tmp_path / "home", store=str(disk)) as site:
            with suppress(OSError):
                (disk / "filler").write_bytes(os.urandom(3 << 20))
            site.client.submit(site.tiny(), "m")
            assert "disk space" in eventually(lambda: site.client.status("m").failure).remedy
            (disk / "filler").unlink()
            assert not [path for path in disk.rglob("*") if path.is_file()]
            site.client.retry("m")
            assert site.wait("m").attempt == 2
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
