"""Real services, each a process of its own, on any bus, store and cluster."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.support.engines import save_tiny_llama
from tests.support.forking import Forked
from tests.support.kafka import free_ports
from tiltyard import Client, TiltyardError
from tiltyard.services import PORTS
from tiltyard_chassis.bus import open_bus
from tiltyard_chassis.cluster.local import LocalCluster
from tiltyard_chassis.runtime.wiring import store_of
from tiltyard_chassis.settings import load_settings
from tiltyard_chassis.state.follower import event_at_home, scan_all

BRIEF = {
    "preset": "small",
    "check_requests": 2,
    # Each quantizer would import torch for it.
    "measure_fidelity": False,
    "profile_batches": "1",
    "profile_samples": 2,
    "safety_min_samples": 2,
    "safety_max_samples": 2,
    "probe_seconds": 0.5,
    "sweep_seconds": 2,
    "shutdown_seconds": 5,
    "rating_interval_seconds": 0.3,
    "kafka_session_seconds": 4,
    "partitions": 3,
}
LIMITS = {"max_input_tokens": 32, "max_output_tokens": 8, "best_of": 2, "stopping_words": []}
_PYTHONPATH = os.environ.get("PYTHONPATH")
_HTTP = httpx.Client(trust_env=False, timeout=30, headers={"Connection": "close"})


def eventually(look, seconds=120, pause=0.1):
    """What `look` gives, once that is true."""
    give_up, found = time.monotonic() + seconds, None
    while time.monotonic() < give_up:
        with suppress(TiltyardError, httpx.HTTPError):
            if found := look():
                return found
        time.sleep(pause)
    raise AssertionError(f"Not within {seconds} s; it last gave {found!r}.")


def cloud_event(kind, subject, **data):
    fields = {"specversion": "1.0", "id": uuid.uuid4().hex, "source": "trainer", "subject": subject}
    return json.dumps(fields | {"type": f"tiltyard.{kind}.v1", "data": data})


def on_kafka(kafka):
    return {"bus": kafka.url, "topic_prefix": f"t{uuid.uuid4().hex[:8]}."}


class Installation:
    def __init__(self, home, **settings):
        self.home, self.processes, self.ports = Path(home), {}, {}
        self.models = self.home / "models"
        self.models.mkdir(parents=True, exist_ok=True)
        (self.ports["gateway"],) = free_ports(1)
        self.url = f"http://127.0.0.1:{self.ports['gateway']}"
        self.given = BRIEF | {"home": home, "url": self.url, "local_roots": self.models} | settings
        self.given["local_roots"] = str(self.given["local_roots"])
        self.settings = load_settings(**self.given)
        self.client = Client(self.url)
        self.python = [sys.executable]
        self.own_settings = {}
        """By service."""
        self.own_variables = {}
        self.own_keys = {}

    def variables(self, **more):
        texts = {
            f"TILTYARD_{name.upper()}": json.dumps(v) if isinstance(v, dict | list) else str(v)
            for name, v in (self.given | more).items()
        }
        return os.environ | {"NO_COLOR": "1", "OPENBLAS_NUM_THREADS": "1"} | texts

    def start(self, *names, wait=True):
        """A name such as `scorer-2` is another replica."""
        for name in names or PORTS:
            service = name.partition("-")[0]
            port = self.ports.setdefault(name, free_ports(1)[0])
            log = self.home / f"{name}.log"
            variables = self.variables(port=port, **self.own_settings.get(service, {}))
            variables |= self.own_keys.get(service, {})
            self.processes[name] = self._launch(
                ["run", service], variables, log, log, self.own_variables.get(service)
            )
        for name in (names or PORTS) if wait else ():
            eventually(lambda name=name: self._ready(name), pause=0.05)

    def _launch(self, arguments, variables, stdout, stderr, release=None):
        same_python = self.python == [sys.executable] and variables.get("PYTHONPATH") == _PYTHONPATH
        if "PYTEST_VERSION" in os.environ and same_python and not release:
            return Forked(arguments, variables, stdout, stderr)
        with stdout.open("ab") as out, stderr.open("ab") as errors:
            command = [*self.python, "-m", "tiltyard", *map(str, arguments)]
            return subprocess.Popen(
                command, env=variables | (release or {}), stdout=out, stderr=errors
            )

    def all_running(self):
        for name, process in self.processes.items():
            assert process.poll() is None, self.log(name)[-3000:]

    def _ready(self, name):
        assert self.processes[name].poll() is None, self.log(name)
        return self.get(name, "/readyz").is_success

    def get(self, name, path):
        return _HTTP.get(f"http://127.0.0.1:{self.ports[name]}{path}")

    def metric(self, name, series):
        lines = self.get(name, "/metrics").text.splitlines()
        return next(
            (float(e.rpartition(" ")[2]) for e in lines if e.startswith(f"{series} ")), None
        )

    def log(self, name):
        return (self.home / f"{name}.log").read_text(errors="replace")

    def stop(self, *names, how=signal.SIGTERM):
        """Gives their exit codes."""
        leaving = [self.processes.pop(name) for name in names or list(self.processes)]
        for process in leaving:
            process.send_signal(how)
        return [process.wait(60) for process in leaving]

    def kill(self, *names):
        self.stop(*names, how=signal.SIGKILL)

    def command(self, *arguments, code=0, **settings):
        with tempfile.TemporaryDirectory() as folder:
            files = Path(folder, "stdout"), Path(folder, "stderr")
            ended = self._launch(arguments, self.variables(**settings), *files).wait(300)
            stdout, stderr = (file.read_text() for file in files)
        assert ended == code, stdout + stderr
        assert "Traceback" not in stderr
        return json.loads(stdout) if "--json" in arguments else stdout + stderr

    def background(self, *arguments):
        """Starts a command, and returns its process."""
        files = self.home / "command.out", self.home / "command.err"
        return self._launch(arguments, self.variables(), *files)

    def tiny(self, name="tiny", **options):
        """The spec of a tiny model under this installation's root."""
        folder = self.models / name
        if not folder.exists():
            save_tiny_llama(folder, **options)
        return {"model_repo": str(folder), "generation_params": LIMITS}

    def deploy(self, *names, until="measured"):
        for seed, name in enumerate(names):
            self.client.submit(self.tiny(name, seed=seed), name)
        return [self.wait(name, until) for name in names]

    def wait(self, name, until="measured"):
        return self.client.wait(name, until, timeout=240, on_record=lambda _: self.all_running())

    def on_bus(self, work):
        async def run():
            async with open_bus(self.settings) as bus:
                return await work(bus)

        return asyncio.run(run())

    def events(self, *topics):
        async def read(bus):
            found = [each async for batch in scan_all(bus, topics) for each in batch]
            return [event for each in found if (event := event_at_home(bus, each))]

        return self.on_bus(read)

    def engines(self):
        """The processes that serve a model from under this home, by deployment."""
        found = {}
        for process in psutil.process_iter(["cmdline"]):
            words = process.info["cmdline"] or []
            if "--served-model-name" in words and any(str(self.home) in each for each in words):
                found.setdefault(words[words.index("--served-model-name") + 1], []).append(process)
        return found


@contextmanager
def installation(home, start=True, **settings):
    site = Installation(home, **settings)
    try:
        if start:
            site.start()
        yield site
    except BaseException:
        for log in sorted(site.home.glob("*.log")):
            print(f"--- {log.name}\n{log.read_text(errors='replace')[-2500:]}")
        raise
    finally:
        if site.processes:
            site.kill()
        site.client.close()
        if site.settings.cluster == "local":
            LocalCluster(site.settings, store_of(site.settings)).stop_all()
