"""One seed's story: people submit, vote and give orders through a storm, then all is checked."""

import asyncio
import json
import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import count
from unittest.mock import patch

from tests.simulation.canaries import CanaryTrial
from tests.simulation.endpoints import endpoint_settings
from tests.simulation.evaluations import JUDGE, EvaluationTrial
from tests.simulation.outside import Engine
from tests.simulation.process import Faults
from tests.simulation.world import SERVICES, GuaranteeBrokenError, open_world
from tiltyard_chassis.bus import Outgoing, partition_for, partitions_of
from tiltyard_chassis.bus.consumer_groups import consumer_groups, lags
from tiltyard_chassis.capacity.deployments import held_deployments, wanted_deployments
from tiltyard_chassis.errors import TiltyardError
from tiltyard_chassis.runtime.tasks import task_group
from tiltyard_gateway.actions import OPTIONS, act, ask
from tiltyard_gateway.arena import experiments
from tiltyard_gateway.http.auth import Caller
from tiltyard_gateway.usage import usage
from tiltyard_quantizer.sources.folder import FolderSource
from tiltyard_schemas import (
    Allocated,
    BattleJudged,
    ClaimEnded,
    DeactivationRequested,
    DeadLettered,
    DeploymentRemoved,
    FidelityMeasured,
    Paused,
    Placed,
    ReactivationRequested,
    RecordChanged,
    ResourceRemoved,
    Resumed,
    SubmissionCreated,
    SubmissionSpec,
    TeardownRequested,
    Topic,
    TornDown,
)
from tiltyard_schemas.api.arena import ExperimentPlan
from tiltyard_schemas.fold.claims import Claims
from tiltyard_schemas.fold.records import record_of

STORM_SECONDS = 45
SERVING_GPUS = 3
OPERATOR = Caller(None, "operator")
SHORT = {"max_input_tokens": 32, "max_output_tokens": 4, "best_of": 1}
REPOS = ["good", "good", "red", "red", "blue", "other"]
IMPOSSIBLE_TIMES = [datetime.max.replace(tzinfo=UTC), datetime.min.replace(tzinfo=UTC)]
ORDERS = [
    ("deactivate", {}),
    ("reactivate", {}),
    ("teardown", {}),
    ("teardown", {}),
    ("rerun", {"stage": "profile"}),
    ("rerun", {"stage": "safety"}),
    ("rerun", {"stage": "fidelity"}),
    ("scale", {"min_replicas": 1, "max_replicas": 2}),
    ("scale", {"min_replicas": 2, "max_replicas": 2}),
    ("promote", {"alias": "best"}),
    ("redeploy", {}),
]
FAIR_FAILURES = ("no safetensors", "worker died", "It needs", "It names", "It cannot hold")


def require(condition, complaint):
    if not condition:
        raise GuaranteeBrokenError(complaint)


def gpu_hours(events, now):
    """Sums the deployments' own time, with no regard to who shared them."""
    held, shared_since, seen, hours, claims = {}, {}, set(), 0, Claims()

    def end(name, time):
        nonlocal hours
        if name in held:
            _, since, gpus = held.pop(name)
            hours += max((time - since).total_seconds(), 0) / 3600 * gpus

    for event in events:
        data, first = event.data, event.digest not in seen
        seen.add(event.digest)
        # An allocation that comes after its engine's release starts nothing.
        if data.topic is Topic.CLAIMS and claims.apply(event) is None:
            continue
        if isinstance(data, Placed | ClaimEnded):
            shared_since[event.subject] = max(
                event.time, shared_since.get(event.subject, event.time)
            )
        elif isinstance(data, Allocated) and first and event.subject not in seen:
            # An allocation that was slow to be published starts when its sharers last changed.
            start = max(event.time, shared_since.get(event.subject, event.time))
            end(data.deployment, start)
            gpus = data.gpus * (data.min_replicas + data.spare_replicas)
            held[data.deployment] = (event.subject, start, gpus)
        elif isinstance(data, DeploymentRemoved) and first:
            end(data.deployment, event.time)
        elif isinstance(data, ResourceRemoved | TornDown):
            seen.add(event.subject)
            for name in [name for name, (owner, *_) in held.items() if owner == event.subject]:
                end(name, event.time)
    for name in list(held):
        end(name, now)
    return hours


class Story:
    def __init__(self, world, gateway):
        self.world, self.gateway, self.context = world, gateway, gateway.context
        self.random = world.random
        self.submitted, self.held, self.votes = {}, {}, {}
        """What was acknowledged: the truth that the installation is held to."""
        self.deactivated_at, self.struck = {}, Counter()
        self.garbage, self.numbers = 0, count()
        self.canary = CanaryTrial(self, OPERATOR)
        self.evaluation = EvaluationTrial(self, OPERATOR)
        world.each_step = self.check_step

    async def storm(self):
        world, draw = self.world, self.random
        harsh = draw.choice([0.3, 1, 1, 3])
        world.faults = Faults(
            crash=0.004 * harsh,
            freeze=draw.choice([0, 0.006]) * harsh,
            error=0.01 * harsh,
            duplicate=0.05,
            delay=draw.choice([0.1, 0.4]),
        )
        deeds = [self.submit] * draw.randint(2, 4) + [self.order] * 7 + [self.vote] * 6
        deeds += [self.producers_order] * 2 + [self.replace_all] * draw.randint(0, 1)
        deeds += [self.protect, self.experiment, self.brake, self.litter, self.retry]
        deeds += [self.canary.run, self.evaluation.run]
        deeds += [self.kill_engine, self.hang_replica, self.redeploy_service, self.forbid]
        deeds += [self.redeploy] * 3 * (world.settings.cluster == "kserve")
        async with task_group() as tasks:
            for deed in deeds:
                latest = STORM_SECONDS / 4 if deed == self.submit else STORM_SECONDS
                tasks.create_task(self._after(draw.uniform(0, latest), deed))
        if draw.random() < 0.25:
            await self._after(0, self.race_a_release)
        world.faults = Faults()

    async def _after(self, seconds, deed):
        await asyncio.sleep(seconds)
        with suppress(TiltyardError):
            await deed()

    def someone(self):
        known = [each for each in self.context.view.state if each.id in self.submitted]
        if not known:
            raise TiltyardError("Nobody is there yet.", "")
        return self.random.choice(known)

    def produce(self, subject, data, **how):
        """As a producer whose partitioner may be another's, and whose clock may be wrong."""
        event = self.context.event(subject, data, source="trainer", **how)
        hours_off = event.time + timedelta(hours=self.random.choice([-8, 8]))
        stamp = self.random.choice([event.time, hours_off])
        stated = [stamp, stamp, hours_off.replace(tzinfo=None), *IMPOSSIBLE_TIMES]
        event = replace(event, time=self.random.choice(stated), release=None)
        partition = self.random.choice(partitions_of(self.world.log, [data.topic]))
        self.world.log.append([Outgoing(partition, None, event.encode(), stamp)])

    async def submit(self):
        name, kind = f"m{next(self.numbers)}", self.random.random()
        draw = self.random
        spec = SubmissionSpec(
            model_repo=str(self.world.models / ("bad" if kind < 0.1 else draw.choice(REPOS))),
            generation_params=SHORT | {"max_output_tokens": draw.choice([4, 4, 5])},
            dedicated=draw.random() < 0.25,
            skip=draw.choice([(), (), ("profile", "safety", "fidelity")]),
        )
        chats = [each for each, old in self.submitted.items() if not old.members]
        if kind > 0.7 and len(chats) > 1:
            spec = SubmissionSpec(submission_type="blend", members=chats[:2])
        if self.random.random() < 0.5:
            await self.gateway.admission.submit(OPERATOR, spec, name)
        else:
            self.produce(name, SubmissionCreated.of(spec))
        self.submitted[name] = spec

    async def replace_all(self):
        """A new submission's claims race the release of what the others used."""
        for each in self.context.view.state.live():
            if each.id in self.submitted and not each.controls.holds:
                self.produce(each.id, TeardownRequested())
        await asyncio.sleep(self.random.choice([0, 0.1, 0.5, 3]) * self.random.random())
        await self.submit()

    async def race_a_release(self):
        """A model is submitted again just as the last claim on its engine or artifact ends."""
        state, spec = self.world.state, self.someone().spec
        for each in state.live():
            if each.id in self.submitted and not each.controls.holds:
                self.produce(each.id, TeardownRequested())
        for _ in range(100):
            if all(each.claims for each in self.world.state.claims.resources()):
                await asyncio.sleep(0.2)
        if not spec.members:
            self.produce(name := f"m{next(self.numbers)}", SubmissionCreated.of(spec))
            self.submitted[name] = spec

    async def order(self):
        action, options = self.random.choice(ORDERS)
        await act(self.context, OPERATOR, self.someone(), action, OPTIONS[action](**options))

    async def redeploy(self):
        await act(self.context, OPERATOR, self.someone(), "redeploy", OPTIONS["redeploy"]())

    async def producers_order(self):
        request = self.random.choice([DeactivationRequested] * 2 + [ReactivationRequested])
        self.produce(self.someone().id, request())

    async def protect(self):
        submission = self.someone()
        await act(self.context, OPERATOR, submission, "protect", OPTIONS["protect"]())
        self.held[submission.id] = self.world.state.get(submission.id).controls.deactivation
        await asyncio.sleep(self.random.uniform(0, STORM_SECONDS))
        del self.held[submission.id]
        await act(self.context, OPERATOR, submission, "release", OPTIONS["release"]())

    async def experiment(self):
        plan = ExperimentPlan(name="trial", arms=(self.someone().id, self.someone().id))
        await experiments.create(self.context, OPERATOR, plan)
        await experiments.advance(self.context, OPERATOR, "trial", "start")
        await asyncio.sleep(self.random.uniform(0, 10))
        await experiments.advance(self.context, OPERATOR, "trial", "end")

    async def vote(self):
        a, b = self.someone(), self.someone()
        if a is not b and a.spec.group == b.spec.group:
            for _ in range(3):
                battle = f"b{next(self.numbers)}"
                for _ in range(self.random.randint(1, 2)):
                    winner = self.random.choice(["model_a", "model_a", "model_b", "tie"])
                    self.produce(battle, BattleJudged(model_a=a.id, model_b=b.id, winner=winner))
                self.votes[battle] = (a.id, b.id)

    async def brake(self):
        await ask(self.context, OPERATOR, "installation", Paused(), "")
        await asyncio.sleep(self.random.uniform(0, 8))
        await ask(self.context, OPERATOR, "installation", Resumed(), "")

    async def litter(self):
        topic = self.random.choice(
            [topic for topics in consumer_groups().values() for topic in topics]
        )
        partition, now = partition_for(self.world.log, topic, "x"), self.context.clock.now()
        self.world.log.append([Outgoing(partition, b"x", b"\xff not JSON", now)])
        self.garbage += 1

    async def retry(self):
        await self.gateway.admission.retry(OPERATOR, self.someone())

    async def kill_engine(self):
        if ours := [each for each in self.world.engines.values() if each.submission_id != "nobody"]:
            (engine := self.random.choice(ours)).dead = True
            self.struck[engine.terms.deployment] += 1

    async def hang_replica(self):
        replicas = [each for engine in self.world.engines.values() for each in engine.replicas]
        if replicas and self.random.random() < 0.5:
            (replica := self.random.choice(replicas)).hung = True
            self.struck[replica.url.partition("#")[0]] += 1

    async def redeploy_service(self):
        service = self.random.choice(SERVICES)
        replicas = sum(each.service == service for each in self.world.processes)
        await self.world.stop(service)
        self.world.start(*[service] * max(replicas, 1))

    async def forbid(self):
        self.world.forbidden = self.random.random() < 0.3
        await asyncio.sleep(self.random.uniform(0, 15))
        self.world.forbidden = False

    def check_step(self):
        world = self.world
        for name, deactivation in self.held.items():
            controls = world.state.get(name).controls
            retired = controls.deactivation not in (None, deactivation)
            if controls.teardown or (retired and controls.deactivation.data.seen is not None):
                world.complain(f"{name} was retired or torn down while it was protected")
        for name, controls in world.state.control.controls.items():
            if controls.deactivation:
                since = self.deactivated_at.setdefault(controls.deactivation.identity, world.time)
                reason = controls.teardown and controls.teardown.data.reason
                early = world.time - since < world.settings.short_grace_seconds
                if early and "inactive" in (reason or ""):
                    world.complain(f"{name} was torn down before its grace was over")
        for experiment in world.state.control.experiments.values():
            arms = map(world.state.get, experiment.arms)
            if experiment.status == "running" and any(arm.controls.teardown for arm in arms):
                world.complain("a running experiment lost an arm")
        self.canary.check_step()
        self.evaluation.check_step()
        engines = [each for each in world.engines.values() if each.submission_id != "nobody"]
        serving = sum(each.gpus for each in engines if each.terms.role == "serving")
        if serving > SERVING_GPUS and not world.stale_workers:
            world.complain(f"{serving} GPUs serve, and the budget is {SERVING_GPUS}")

    def at_rest(self):
        """One that waits for a GPU that others keep is at rest too, and so is whoever needs it."""
        state = self.world.state
        if any(state.get(name) is None for name in self.submitted):
            return False

        def waits(each):
            if each.due("deploy") and each.facts("deploy").queued and not each.serving_allocation:
                return True
            return each.due("deploy") and any(waits(state.get(name)) for name in each.needs)

        live = state.live()
        busy = any(not (record_of(each).settled or waits(each)) for each in live)
        expiring = any(each.idle_since or each.failure or each.unhealthy for each in live)
        hung = any(each.hung for engine in self.world.engines.values() for each in engine.replicas)
        return self.evaluation.at_rest and not (busy or expiring or hung)

    async def rest(self):
        world = self.world
        while True:
            await world.until(self.at_rest, 900)
            before = (world.log.ends(), world.changes)
            thawed = max(each.frozen_until for each in world.processes) - world.time
            await asyncio.sleep(max(thawed, 0) + world.settings.sweep_seconds + 8)
            if (world.log.ends(), world.changes) == before:
                return
            require(world.time < 3000, "It never comes to rest.")

    async def check_rest(self):
        world, view = self.world, self.context.view
        await view.catch_up()
        # A new engine is started twice, so it takes a kill and a hang to fail it.
        fair = FAIR_FAILURES + ("Its engine",) * (max(self.struck.values(), default=0) > 1)
        for name, spec in self.submitted.items():
            submission = world.state.get(name)
            require(submission.spec == spec, f"{name} has another spec")
            for _, facts in submission.every_run():
                cause = getattr(facts.outcome and facts.outcome.data, "cause", FAIR_FAILURES[0])
                require(any(each in cause for each in fair), f"{name} failed: {cause}")
            published = world.of_type(RecordChanged, name)[-1].data
            record = view.record(view.state.get(name))
            require(dict(record).items() <= dict(published).items(), f"{name}'s record is stale")
            if isinstance(measured := submission.outcome("fidelity"), FidelityMeasured):
                require(measured.fidelity or measured.reason, f"{name} has no figure and no reason")
                require(not record.fidelity or record.fidelity.kl < 1e-4, f"{name} has diverged")
        live = world.state.live()
        free = SERVING_GPUS - sum(each.allocation.places for each in held_deployments(world.state))
        waiting = [each.id for each in live if each.status == "pending"]
        require(not waiting or free <= 0, f"{waiting} wait, and {free} GPUs are free")
        wanted = {each.deployed().deployment for each in live if each.serving and each.artifact}
        require(set(world.engines) == wanted | {"stranger"}, f"{set(world.engines)} != {wanted}")
        require(all(map(world.answers, wanted)), "a serving engine does not answer")
        folders = {key.rpartition("/")[0] for key in world.files} - {
            f"{world.installation}/who",
            f"snapshots/{world.installation}",
        }
        kept = {part.folder for each in live if each.artifact for part in each.artifact.parts}
        require(folders == kept, f"the store has {folders}, and should have {kept}")
        require(f"{world.installation}/who/knows" in world.files, "an unknown folder was deleted")
        self.check_sharing(wanted, kept)
        await self.canary.check_rest()
        self.evaluation.check_rest()
        battles = Counter(name for pair in self.votes.values() for name in pair)
        counted = {name: rating.num_battles for name, rating in view.ratings.items()}
        require(counted == battles, f"{counted} battles are counted, and {battles} were fought")
        letters = {event.id for event in world.of_type(DeadLettered)}
        require(len(letters) == self.garbage, f"{letters} for {self.garbage} bad records")
        behind = [each for each in await lags(self.context.bus) if each.lag]
        require(not behind, f"at rest, {behind}")

    def check_sharing(self, running, kept):
        world, claims = self.world, self.context.view.state.claims
        waiting = {each.placement for each in world.state.live() if each.status == "pending"}
        left = {each.id for each in claims.resources()} - running - kept - waiting
        require(not left, f"{left} are still claimed")
        for name, wanted in wanted_deployments(world.state).items():
            adapters = {
                e.artifact.name for e in wanted.submissions if e.artifact and e.artifact.base
            }
            for replica in world.engines[name].replicas if name in running else ():
                require(replica.adapters == adapters, f"{name} has {replica.adapters}")
        now = self.context.clock.now()
        reported = sum(row.gpu_hours for row in usage(self.context.view.state, "stage", None, now))
        real = gpu_hours(world.events, now)
        require(abs(reported - real) < 0.001, f"usage has {reported} GPU-hours of {real}")

    async def check_replay(self):
        world = self.world
        await world.stop()
        before = (world.log.ends(), world.changes)
        world.log.offsets.clear()
        world.start(*SERVICES)
        await asyncio.sleep(world.settings.sweep_seconds + 8)
        grown = [each for each, end in world.log.ends().items() if end != before[0][each]]
        new = [json.loads(world.log.records[each][-1].value)["type"] for each in grown]
        require(not new and world.changes == before[1], f"a replay had effects: {new}")
        behind = [each for each in await lags(self.context.bus) if each.lag]
        require(not behind, f"a replay never ended: {behind}")


async def tell(models, seed):
    """Raises GuaranteeBrokenError. Returns what happened, which the seed alone decides."""
    read = FolderSource.__init__

    def timeless(source, folder, roots=None):
        """Where and when the models were saved would reach every shared resource's name."""
        read(source, folder, roots)
        source.name, source.version = f"/models/{folder.name}", folder.name

    with patch.object(FolderSource, "__init__", timeless):
        return await _tell(models, seed)


async def _tell(models, seed):
    gpu = {"gpu": "Sim", "memory_gb": 80, "serving_gpus": SERVING_GPUS, "profiling_gpus": 1}
    settings = {
        "hardware": {"gpu": gpu},
        "snapshot_records": 10 if seed % 2 else None,
        "measure_fidelity": True,
        "endpoints": endpoint_settings(JUDGE),
        "evaluation_deadline_seconds": 200,
        "grace_seconds": 12,
        "short_grace_seconds": 3,
        "failed_seconds": 25,
        "retirement_keep_top": 1,
        "retirement_min_battles": 3,
        "retirement_max_battles": 6,
        "retirement_reprieve_seconds": 5,
    }
    if seed % 4 == 3:
        settings |= {"cluster": "kserve", "kserve_sidecar_image": "tiltyard"}
    async with open_world(models, seed, **settings) as world, world.gateway_state() as gateway:
        # On KServe a redeploy is rolled out, and every other one fails.
        world.load_seconds = lambda each: math.inf if (each.generation * seed) % 8 == 3 else 3
        world.start(*world.random.sample(SERVICES, 2))
        terms = Allocated(deployment="stranger", hardware_class="gpu", context_length=1)
        world.engines["stranger"] = Engine(world.installation, "nobody", terms, 0, 0)
        world.put_file(f"{world.installation}/who/knows", b"")
        story = Story(world, gateway)
        await story.storm()
        await story.rest()
        await story.check_rest()
        if seed % 3 == 0:
            await story.check_replay()
    told = (event for event in world.events if event.data.topic is not Topic.PROGRESS)
    return [(event.time, event.subject, event.data.event_type) for event in told]
