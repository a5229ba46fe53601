"""A bus, a store and a cluster in memory. Every call passes through its process's faults."""

import asyncio
import math
from collections import defaultdict
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from io import BytesIO

from tiltyard_chassis.bus import Message, partitions_of
from tiltyard_chassis.cluster import LoadedAdapters, Observed, ObservedReplica
from tiltyard_chassis.errors import BadInputError, PermanentError
from tiltyard_chassis.store import StoredFile
from tiltyard_schemas.topics import TRAITS, Topic

PARTITIONS = 2
IDLE_POLL_SECONDS = 4


class Log:
    """The broker. A group's partitions are dealt out in turn to its members."""

    def __init__(self):
        self.records = {partition: [] for partition in partitions_of(self, Topic)}
        self.offsets = defaultdict(dict)
        self.members = defaultdict(list)
        self.generations = defaultdict(int)
        self.waiting = defaultdict(list)
        self.on_append = lambda message: None

    def partitions(self, topic):
        return 1 if TRAITS[topic].single_partition else PARTITIONS

    def append(self, outgoing):
        for partition, key, value, timestamp in outgoing:
            records = self.records[partition]
            records.append(Message(partition, len(records), key, value, timestamp))
            self.on_append(records[-1])
            self.wake(partition.topic)

    def wake(self, what):
        for future in self.waiting.pop(what, ()):
            if not future.done():
                future.set_result(None)

    async def wait(self, whats, timeout=None):
        future = asyncio.get_running_loop().create_future()
        for what in whats:
            self.waiting[what].append(future)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await future

    def join(self, member):
        if member not in self.members[member.group]:
            self.members[member.group].append(member)
            self.rebalance(member.group)

    def leave(self, member):
        if member in self.members[member.group]:
            self.members[member.group].remove(member)
            self.rebalance(member.group)

    def rebalance(self, group):
        self.generations[group] += 1
        self.wake(group)

    def evict(self, process):
        for member in [m for group in self.members.values() for m in group if m.process is process]:
            self.leave(member)

    def ends(self):
        return {partition: len(records) for partition, records in self.records.items()}


class MemoryBus:
    def __init__(self, log, process):
        self.log, self.process = log, process
        self.partitions = log.partitions

    async def append(self, records):
        await self.process.effect(lambda: self.log.append(records), repeatable=True)

    async def end_offsets(self, topics, stable=False):
        await self.process.look()
        records = self.log.records
        return {each: len(records[each]) for topic in topics for each in _OF[topic]}

    @asynccontextmanager
    async def reader(self, start):
        yield _Reader(self, start)

    @asynccontextmanager
    async def subscribe(self, group, topics):
        member = _Member(self, group, topics)
        try:
            yield member
        finally:
            if not self.process.dead:
                self.log.leave(member)

    async def committed(self, group, topics):
        return {each: self.log.offsets[group].get(each, 0) for each in partitions_of(self, topics)}

    async def rewind(self, group, offsets):
        if self.log.members[group]:
            raise BadInputError(f"The {group} is running.", "Stop it first.")
        self.log.offsets[group].update(offsets)

    async def compact(self, topic):
        """As Kafka before its cleaner has run, it erases nothing."""


_OF = {topic: [p for p in Log().records if p.topic is topic] for topic in Topic}


class _Reader:
    def __init__(self, bus, start):
        self.log, self.process, self.positions = bus.log, bus.process, dict(start)
        self.topics = list(dict.fromkeys(partition.topic for partition in start))

    def behind(self):
        return [each for each, at in self.positions.items() if at < len(self.log.records[each])]

    async def poll(self, timeout):
        # Nobody acts on a reader's timeout, and waking for each would take most of a run's time.
        while not self.behind():
            await self.log.wait(self.topics)
        return await self.deliver()

    async def deliver(self):
        await self.process.delay()
        messages = []
        for partition in self.process.some_of(self.behind()):
            batch = self.log.records[partition][self.positions[partition] :]
            self.positions[partition] += len(batch)
            messages += batch
        return messages


class _Member:
    def __init__(self, bus, group, topics):
        self.bus, self.log, self.process = bus, bus.log, bus.process
        self.group, self.topics = group, topics
        self.assignment, self.generation, self.reader = frozenset(), 0, None

    @property
    def positions(self):
        return self.reader.positions

    async def poll(self, timeout):
        await self.process.look()
        self.log.join(self)
        if self.generation != self.log.generations[self.group]:
            members, offsets = self.log.members[self.group], self.log.offsets[self.group]
            mine = partitions_of(self.bus, self.topics)[members.index(self) :: len(members)]
            self.reader = _Reader(self.bus, {each: offsets.get(each, 0) for each in mine})
            self.assignment, self.generation = frozenset(mine), self.log.generations[self.group]
        elif not self.reader.behind():
            await self.log.wait([self.group, *self.topics], IDLE_POLL_SECONDS)
        return await self.reader.deliver() if self.reader.behind() else []

    async def commit(self, offsets):
        def commit():
            current = self.generation == self.log.generations[self.group]
            if current:
                self.log.offsets[self.group].update(offsets)
            return current

        return await self.process.effect(commit, fallible=False)


class MemoryStore:
    def __init__(self, world, process):
        self.world, self.held, self.process = world, world.files, process

    def read(self, key):
        return self.process.call(lambda: self.held.get(key, (None,))[0])

    def blocks(self, key):
        if key not in self.held:
            raise FileNotFoundError(key)
        yield self.held[key][0]

    def write(self, key, data):
        self.process.call(lambda: self.world.put_file(key, data))

    @contextmanager
    def upload(self, key, size):
        yield (file := BytesIO())
        self.write(key, file.getvalue())

    def abort_uploads(self, folder):
        pass

    def copy(self, source, key):
        if (data := self.read(source)) is None:
            raise FileNotFoundError(source)
        self.write(key, data)

    def files(self, folder):
        return self.process.call(
            lambda: [StoredFile(key, len(self.held[key][0])) for key in self.world.under(folder)]
        )

    def folders(self, folder):
        return sorted({"/".join(file.key.split("/")[:2]) for file in self.files(folder)})

    def delete(self, folder):
        self.process.call(lambda: self.world.delete_files(self.process, folder))

    def free_bytes(self):
        return None


@dataclass
class Replica:
    url: str
    ready_at: float
    state: str = "starting"
    hung: bool = False
    """It takes requests and probes, and answers none."""
    requests: int = 0
    adapters: set[str] = field(default_factory=set)
    generation: int = 0


@dataclass
class Engine:
    installation: str
    submission_id: str
    terms: object
    created: float
    ready_at: float
    dead: bool = False
    deleting: bool = False
    replicas: list[Replica] = field(default_factory=list)
    folder: str | None = None
    adapters: set[str] = field(default_factory=set)
    """A rollout's replicas load these before they answer, as KServe's sidecar has them do."""
    rolls: bool = False

    @property
    def gpus(self):
        """What it may take at any moment. A spare counts only while a replica runs on it."""
        return self.terms.gpus * max(self.terms.replicas[1], len(self.replicas))


def outdated(engine):
    return [each for each in engine.replicas if each.generation != engine.terms.generation]


def roll(world, engine, *, again=False):
    """Replaces replicas as a Deployment's rolling update does, with a step each second."""
    if engine.deleting or world.engines.get(engine.terms.deployment) is not engine:
        return
    if engine.rolls and not again:
        return
    terms, old = engine.terms, outdated(engine)
    new = [each for each in engine.replicas if each not in old]
    ready = [each for each in engine.replicas if world.time >= each.ready_at]
    removable = max(len(ready) - terms.min_replicas + (not terms.spare_replicas), 0)
    leaving = [e for e in old if e not in ready] + [e for e in old if e in ready][:removable]
    engine.replicas = [e for e in engine.replicas if e not in leaving + new[terms.min_replicas :]]
    room = terms.min_replicas + terms.spare_replicas - len(engine.replicas)
    for _ in range(min(room, terms.min_replicas - len(new))):
        url = f"{terms.deployment}#{next(world.replica_numbers)}"
        ready_at = world.time + world.load_seconds(terms)
        started = Replica(url, ready_at, "ready", generation=terms.generation)
        started.adapters = set(engine.adapters)
        engine.replicas.append(started)
    engine.rolls = bool(outdated(engine)) or any(world.time < e.ready_at for e in engine.replicas)
    if engine.rolls:
        asyncio.get_running_loop().call_later(1, partial(roll, world, engine, again=True))
    world.each_step()


def rollout_phase(world, engine):
    new = [each for each in engine.replicas if each not in outdated(engine)]
    if any(each.ready_at == math.inf for each in new):
        return "failed"
    answers = any(world.time >= each.ready_at for each in new)
    return "running" if answers and not outdated(engine) else "starting"


class MemoryCluster:
    """As on KServe, an engine takes time to start, and a deleted one lingers. As on one machine,
    each replica has an address."""

    def __init__(self, world, process):
        self.world, self.engines, self.process = world, world.engines, process

    async def apply(self, deployment):
        await self.process.effect(lambda: self._start(deployment, anew=False))

    async def restart(self, deployment):
        await self.process.effect(lambda: self._start(deployment, anew=True))

    def _start(self, deployment, anew):
        old, now = self.engines.get(deployment.name), self.world.time
        if old and (old.deleting or not (anew or old.dead)):
            old.terms = old.terms if old.deleting else deployment.allocation
            if self.world.settings.cluster == "kserve" and (old.rolls or outdated(old)):
                roll(self.world, old)
            else:
                self._fill(old, now + 3)
            return
        ready_at = now + self.world.random.uniform(0.1, 3)
        engine = Engine(
            *deployment[:2], deployment.allocation, old.created if old else now, ready_at
        )
        engine.folder = deployment.artifact.folder
        self._fill(engine, ready_at)
        self.world.put_engine(deployment.name, engine)

    def _fill(self, engine, ready_at):
        del engine.replicas[engine.terms.min_replicas :]
        while len(engine.replicas) < engine.terms.min_replicas:
            url = f"{engine.terms.deployment}#{next(self.world.replica_numbers)}"
            engine.replicas.append(Replica(url, ready_at, generation=engine.terms.generation))

    async def mark(self, name, url, state):
        def mark():
            if replica := self.world.replica(url):
                replica.state = state

        await self.process.effect(mark)

    async def replace(self, deployment, url):
        def replace():
            if replica := self.world.replica(url):
                self.engines[deployment.name].replicas.remove(replica)
                self._fill(self.engines[deployment.name], self.world.time + 3)

        await self.process.effect(replace)

    async def sync_adapters(self, name, wanted):
        def sync():
            world, replicas = (
                self.world,
                self.engines[name].replicas if name in self.engines else (),
            )
            names, synced = {each.name for each in wanted}, []
            broken = {e.name for e in wanted if not world.under(e.folder) or world.refuses(e)}
            for replica in (e for e in replicas if world.replica(e.url) and not e.hung):
                world.unload(name, replica.adapters - names)
                failed = dict.fromkeys(broken - replica.adapters, "It was refused.")
                replica.adapters = names - failed.keys()
                loaded = frozenset(replica.adapters)
                synced.append(LoadedAdapters(loaded, loaded, failed))
            if replicas:
                self.engines[name].adapters = names - broken
            for replica in (e for e in replicas if self.engines[name].rolls):
                if world.time < replica.ready_at:
                    replica.adapters = names - broken
            return LoadedAdapters.of_all(synced)

        return await self.process.effect(sync)

    async def machine(self):
        return self.world.machine()

    async def observe(self, name):
        await self.process.look()
        return self._observed(name) if name in self.engines else None

    async def deployments(self, installation):
        await self.process.look()
        await self.process.delay()
        mine = [name for name, each in self.engines.items() if each.installation == installation]
        listed = [self._observed(name) for name in mine]
        await self.process.delay()
        return listed

    async def address(self, name):
        replicas = self.engines[name].replicas if name in self.engines else ()
        listening = [each for each in replicas if self.world.replica(each.url)]
        ready = [each for each in listening if each.state == "ready"] or listening
        return min(ready, key=lambda each: each.requests).url if ready else None

    async def delete(self, name):
        if self.world.forbidden:
            raise PermanentError("Could not delete it: HTTP 403.", "Give the role the verb delete.")
        await self.process.effect(lambda: self.world.delete_engine(name))

    def _observed(self, name):
        engine = self.engines[name]
        phase = "running" if self.world.time >= engine.ready_at else "starting"
        phase = rollout_phase(self.world, engine) if engine.rolls else phase
        phase = "deleting" if engine.deleting else "failed" if engine.dead else phase
        terms = engine.terms
        absent = "ended" if engine.dead else "loading"
        replicas = tuple(
            ObservedReplica(e.url, e.state, "running" if self.world.replica(e.url) else absent)
            for e in engine.replicas
        )
        seen = (name, engine.submission_id, terms.role, phase, terms.version, "sim", "sim")
        reason = "its new replica crashes" if engine.rolls and phase == "failed" else None
        return Observed(*seen, reason=reason, replicas=replicas)
