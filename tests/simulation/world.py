"""An installation of the real services on a virtual clock, watched for broken guarantees."""

import asyncio
import logging
import traceback
from collections import defaultdict
from contextlib import ExitStack, asynccontextmanager
from functools import lru_cache
from itertools import count
from pathlib import Path
from random import Random
from unittest.mock import patch

import httpx
import structlog

from tests.simulation.endpoints import OutsideServer
from tests.simulation.engines import VirtualLoad, lenient_judge, simulated_original
from tests.simulation.outside import Log
from tests.simulation.process import Faults, Process
from tests.support.adapters import plain_adapter
from tests.support.engines import save_tiny_llama
from tiltyard_chassis.capacity.deployments import wanted_deployments
from tiltyard_chassis.capacity.resource_names import artifact_folder
from tiltyard_chassis.runtime.tasks import cancel
from tiltyard_chassis.runtime.wiring import following
from tiltyard_chassis.settings import Settings
from tiltyard_chassis.state.follower import event_at_home
from tiltyard_gateway.app import open_app
from tiltyard_gateway.state import open_gateway_state
from tiltyard_schemas import DeploymentRemoved, ResourceRemoved, TornDown, decode
from tiltyard_schemas.fold.records import record_of
from tiltyard_schemas.fold.state import State
from tiltyard_scorer.safety.probes import built_in_probes

SERVICES = ("quantizer", "deployer", "stress", "scorer", "reaper")
SETTINGS = {
    "hardware": {"gpu": {"gpu": "Sim", "memory_gb": 80, "price_per_gpu_hour": 2}},
    "quantize_device": "cpu",
    "check_requests": 2,
    "measure_fidelity": False,
    "fidelity_tokens": 256,
    "profile_batches": (1, 2),
    "profile_samples": 2,
    "safety_min_samples": 2,
    "safety_max_samples": 2,
    "rating_interval_seconds": 5,
    "sweep_seconds": 20,
    "shutdown_seconds": 10,
    "requests_per_second": None,
}
SMALLEST = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
_decode, _probes = lru_cache(maxsize=4096)(decode), lru_cache(built_in_probes)
_STAND_INS = {
    "tiltyard_scorer.safety.stage.operators_judge": lenient_judge,
    "tiltyard_quantizer.fidelity.stage.run_original": simulated_original,
    "tiltyard_stress.profiling.stage.EngineLoad": VirtualLoad,
    # These only save time: every process would parse the same bytes again.
    "tiltyard_scorer.safety.stage.built_in_probes": _probes,
    "tiltyard_reaper.projections.gauges.EVERY_SECONDS": 30,
    **{
        f"tiltyard_chassis.{m}.decode": _decode
        for m in ("state.view", "state.follower", "runtime.intake")
    },
}


def save_models(root):
    """`good` and `other` are whole Llamas of a few kilobytes. `bad` has no weights, and `red`
    and `blue` are adapters of `good`."""
    save_tiny_llama(Path(root, "good"), **SMALLEST)
    save_tiny_llama(Path(root, "other"), **SMALLEST | {"intermediate_size": 16})
    for seed, name in enumerate(("red", "blue")):
        plain_adapter(Path(root, "good"), Path(root, name), seed=seed, r=2, targets=["q_proj"])
    Path(root, "bad").mkdir(exist_ok=True)
    return Path(root)


class GuaranteeBrokenError(AssertionError):
    pass


class World:
    def __init__(self, models, seed, settings):
        self.models, self.random = models, Random(seed)
        self.settings = Settings(**SETTINGS | {"local_roots": [models]} | settings)
        self.log, self.files, self.engines = Log(), {}, {}
        self.log.on_append = self._appended
        self.endpoints = defaultdict(OutsideServer)
        self.state = State()
        """Folded at the moment of each append, so it is never behind."""
        self.events, self.complaints, self.processes = [], [], []
        self.faults, self.forbidden, self.stale_workers = Faults(), False, False
        self.changes = 0
        """Counts what is created or deleted in the store and the cluster."""
        self.each_step = lambda: None
        self.machine, self.replica_numbers = lambda: None, count()
        self.load_seconds = lambda allocation: 3
        """How long a redeploy's replica takes to answer. If that is infinite, it crashes."""
        self.refuses = lambda adapter: False
        self.drift = lambda submission_id: 0
        """How far an engine's likeliest token has fallen from the original's, in logits."""
        self.scored = []
        """The model of each request for prompt_logprobs."""
        self._accepted, self._released, self._claimed = {}, {}, {}
        self._loop = asyncio.get_running_loop()

    @property
    def time(self):
        return self._loop.time()

    @property
    def installation(self):
        return self.state.control.installation

    def complain(self, text, error=None):
        trace = "".join(traceback.format_exception(error)) if error else ""
        self.complaints.append(f"At {self.time:.2f} s, {text}\n{trace}".strip())

    def check(self):
        if self.complaints:
            raise GuaranteeBrokenError(self.complaints[0])

    def start(self, *services):
        self.processes += [Process(self, service).start() for service in services]

    async def stop(self, *services):
        """As SIGTERM. With no service named, all."""
        leaving = [each for each in self.processes if each.service in (services or SERVICES)]
        self.processes = [each for each in self.processes if each not in leaving]
        await cancel([each.task for each in leaving])

    def on_death(self, process):
        def replace():
            if process in self.processes:
                self.processes.remove(process)
                self.start(process.service)

        self._loop.call_later(self.random.uniform(0.1, 6), replace)

    async def until(self, condition, seconds=600):
        give_up = self.time + seconds
        while not condition():
            self.check()
            if self.time > give_up:
                statuses = {each.id: record_of(each).stages[-1:] for each in self.state.live()}
                raise GuaranteeBrokenError(f"Still waiting after {seconds} s: {statuses}")
            await asyncio.sleep(1)
        self.check()

    def settled(self):
        return all(record_of(each).settled for each in self.state.live())

    def of_type(self, kind, subject=None):
        return [e for e in self.events if isinstance(e.data, kind) and subject in (None, e.subject)]

    def _appended(self, message):
        if (event := event_at_home(self.log, message)) is None:
            return
        self.events.append(event)
        removed = isinstance(event.data, DeploymentRemoved) and event.data.deployment
        if removed and removed in wanted_deployments(self.state):
            self.complain(f"{removed} is reported removed, but is wanted")
        for name in self.state.apply(event):
            if self.state.control.controls[name].teardown:
                self._accepted.setdefault(name, self.time)
        if isinstance(event.data, TornDown):
            self._check_gone(event.subject)
        if resource := self.state.claims.get(event.subject):
            for user, _ in resource.claims:
                self._claimed.setdefault((resource.id, user), self.time)
            if resource.released:
                self._released.setdefault(event.subject, self.time)
        if isinstance(event.data, ResourceRemoved):
            self._check_removed(event.subject)
        self.each_step()

    def _check_removed(self, name):
        made = [self.files[key][1] for key in self.under(name)]
        made += [self.engines[name].created] if name in self.engines else []
        if any(time <= self._released[name] for time in made) and not self.stale_workers:
            self.complain(f"{name} is reported removed, and its resources are still there")

    def _check_gone(self, name):
        """What a lagging worker makes or claims after the teardown was accepted is swept later."""
        made = [each.created for each in self.engines.values() if each.submission_id == name]
        made += [self.files[key][1] for key in self.under(artifact_folder(self.installation, name))]
        for each in self.state.claims.resources():
            made += [self._claimed[each.id, user] for user, _ in each.claims if user == name]
        if any(time <= self._accepted[name] for time in made):
            self.complain(f"{name} is torndown, and its resources are still there")

    def under(self, folder):
        return sorted(key for key in self.files if key.startswith(f"{folder}/"))

    def put_file(self, key, data):
        self.files[key] = (bytes(data), self.time)
        self.changes += not key.startswith("snapshots/")

    def delete_files(self, process, folder):
        keys, claims = self.under(folder), self.state.claims
        owners = [e for e in self.state if artifact_folder(self.installation, e.id) == folder]
        free = folder in claims.removed or (
            folder in claims.artifacts and claims.get(folder).released
        )
        if process.service == "reaper" and not (free or (owners and owners[0].controls.teardown)):
            self.complain(f"the reaper deleted {folder}, whose teardown was not accepted")
        for each in self.state.live() if keys else ():
            if (
                each.artifact
                and not each.ended
                and folder in (p.folder for p in each.artifact.parts)
            ):
                self.complain(f"the {process.service} deleted the artifact of {each.id}")
        # A slow call can make an engine again after its release, which is left to the sweep.
        runs = any(
            each.folder == folder and each.created <= self._released.get(name, self.time)
            for name, each in self.engines.items()
        )
        if keys and runs and not self.stale_workers:
            self.complain(f"the {process.service} deleted {folder}, on which an engine runs")
        for key in keys:
            del self.files[key]
            self.changes += 1

    def answers(self, name):
        replicas = self.engines[name].replicas if name in self.engines else ()
        return bool(replicas) and all(self.replica(e.url) and not e.hung for e in replicas)

    def replica(self, url):
        """The replica that listens there, if one does."""
        engine = self.engines.get(url.partition("#")[0])
        replicas = engine.replicas if engine and not (engine.dead or engine.deleting) else ()
        return next((e for e in replicas if e.url == url and self.time >= e.ready_at), None)

    def unload(self, name, adapters):
        wanted = wanted_deployments(self.state).get(name)
        for each in wanted.submissions if wanted and not self.stale_workers else ():
            if each.artifact.name in adapters and each.deployed(wanted.role):
                self.complain(f"the adapter of {each.id} was unloaded, though it is wanted")

    def put_engine(self, name, engine):
        self.engines[name] = engine
        self.changes += 1
        self.each_step()

    def delete_engine(self, name):
        engine = self.engines.get(name)
        if engine is None or engine.deleting:
            return
        known = self.state.get(engine.submission_id or "") or self.state.claims.is_taken(name)
        if not known or name in wanted_deployments(self.state):
            self.complain(f"the deployment {name} was deleted, though it is wanted or unknown")
        engine.deleting = True
        self.changes += 1
        self._loop.call_later(self.random.uniform(0, 4), self.engines.pop, name)

    @asynccontextmanager
    async def gateway_state(self):
        context = Process(self, "gateway").context
        async with following(context), open_gateway_state(context) as gateway:
            yield gateway

    @asynccontextmanager
    async def gateway(self, token=None):
        """An HTTP client of a new replica of the real gateway. `context` is that replica's."""
        context = Process(self, "gateway").context
        async with following(context), open_app(context) as app:
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            transport = httpx.ASGITransport(app)
            async with httpx.AsyncClient(
                transport=transport, base_url="http://localhost", headers=headers
            ) as http:
                http.context, http.app = context, app
                yield http


class _OrderedTask(asyncio.Task):
    """Sets of tasks must iterate alike in every run of a seed."""

    def __init__(self, number, coroutine, **options):
        self.number = number
        super().__init__(coroutine, **options)

    def __hash__(self):
        return self.number


@asynccontextmanager
async def open_world(models, seed=0, services=SERVICES, **settings):
    """To be entered on the virtual loop."""
    numbers, loop = count(), asyncio.get_running_loop()
    loop.set_task_factory(lambda loop, coro, **o: _OrderedTask(next(numbers), coro, loop=loop, **o))
    world = World(models, seed, settings)
    _decode.cache_clear()

    def report_bugs(_, __, line):
        if line.get("exc_info"):
            world.complain(f"{line['event']}\n{traceback.format_exc()}")
        raise structlog.DropEvent

    with ExitStack() as stack:
        for target, stand_in in _STAND_INS.items():
            stack.enter_context(patch(target, stand_in))
        stack.callback(structlog.configure, **structlog.get_config())
        errors_only = structlog.make_filtering_bound_logger(logging.ERROR)
        structlog.configure(processors=[report_bugs], wrapper_class=errors_only)
        world.start(*services)
        try:
            yield world
            world.check()
        finally:
            world.faults = Faults()
            await world.stop()
