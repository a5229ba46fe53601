"""Each replica of a local deployment is probed, kept from requests and replaced on its own."""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple

from tiltyard_chassis.cluster import ObservedReplica, ReplicaState
from tiltyard_chassis.errors import TiltyardError, TransientError
from tiltyard_chassis.runtime.tasks import uninterruptible
from tiltyard_deployer.reports import note_all
from tiltyard_deployer.supervision.adapters import AdapterSupervisor
from tiltyard_deployer.supervision.deployment import SupervisedDeployment
from tiltyard_deployer.supervision.probes import MISSES, probe_readiness, repair_pause


@dataclass
class History:
    first_seen: float
    misses: int = 0


class Verdict(NamedTuple):
    state: ReplicaState
    replace_because: str | None = None


def judge(replica: ObservedReplica, misses: int, *, overdue: bool) -> Verdict:
    """Decides on a replica that has missed this many probes in a row. It is `overdue` once its
    time to start has run out."""
    if replica.process == "loading":
        return Verdict("starting", "it never answered" if overdue else None)
    if replica.process == "ended":
        return Verdict("silent", "its process has ended")
    if not misses:
        return Verdict("ready")
    state: ReplicaState = "starting" if replica.state == "starting" else "silent"
    return Verdict(state, f"it missed {MISSES} probes" if misses >= MISSES else None)


class ReplicaSupervisor:
    def __init__(self, deployment: SupervisedDeployment, adapters: AdapterSupervisor) -> None:
        self._context, self._deployment, self._adapters = deployment.context, deployment, adapters
        self._histories: dict[str, History] = {}
        self._replacements, self._next_replacement = 0, float("-inf")

    async def supervise(self, replicas: tuple[ObservedReplica, ...]) -> bool:
        """Probes each replica once, and returns whether any answered. If none did, it replaces
        none: the whole deployment is then to be repaired."""
        context, now = self._context, self._context.clock.monotonic()
        self._histories = {e.url: self._histories.get(e.url, History(now)) for e in replicas}
        verdicts = await asyncio.gather(*map(self._probe, replicas))
        for replica, verdict in zip(replicas, verdicts, strict=True):
            if verdict.state != replica.state and verdict.state != "ready":
                await context.cluster.mark(self._deployment.name, replica.url, verdict.state)
        for replica, verdict in zip(replicas, verdicts, strict=True):
            # A replica gets requests only once it has the adapters that the others have.
            if verdict.state == "ready" != replica.state and await self._has_adapters():
                await context.cluster.mark(self._deployment.name, replica.url, "ready")
        ready = [verdict.state == "ready" for verdict in verdicts]
        if all(ready):
            self._replacements, self._next_replacement = 0, float("-inf")
        elif any(ready) and now >= self._next_replacement:
            causes = {e.url: v.replace_because for e, v in zip(replicas, verdicts, strict=True)}
            for url, cause in causes.items():
                if cause:
                    await self._replace(url, cause)
        return any(ready)

    async def _has_adapters(self) -> bool:
        try:
            return await self._adapters.settled()
        except TransientError:
            return False

    async def _probe(self, replica: ObservedReplica) -> Verdict:
        deployment = self._deployment
        context, history = self._context, self._histories[replica.url]
        engines = context.chat.engines
        answers = replica.process == "running" and await engines.healthy(replica.url)
        if answers and replica.state == "starting":
            try:
                classifies = deployment.weights.classifies
                await probe_readiness(engines, replica.url, deployment.name, classifies=classifies)
            except TiltyardError:
                answers = False
        history.misses = 0 if answers or replica.process == "loading" else history.misses + 1
        waited = context.clock.monotonic() - history.first_seen
        return judge(replica, history.misses, overdue=waited > context.settings.deploy_seconds)

    async def _replace(self, url: str, cause: str) -> None:
        context = self._context
        self._replacements += 1
        pause = repair_pause(context.settings.probe_seconds, self._replacements)
        self._next_replacement = context.clock.monotonic() + pause
        try:
            await uninterruptible(context.cluster.replace(await self._deployment.checked(), url))
            message = f"Replacing one of its replicas: {cause}."
        except TiltyardError as error:
            message = f"One of its replicas is down ({cause}), and cannot be replaced. {error}"
        await note_all(context, self._deployment.submissions, message, "warning")
