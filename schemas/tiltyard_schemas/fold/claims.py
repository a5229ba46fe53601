"""This part of the state is decided by the `claims` topic alone, in that topic's order.

An event that is void stays void, and a repeated one changes nothing. So a snapshot may leave out
the void events, and those of what has been removed.
"""

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from datetime import datetime
from typing import cast

from tiltyard_schemas.envelope import Event, Payload
from tiltyard_schemas.events.claims import (
    ArtifactClaimed,
    ClaimEnded,
    EngineAllocated,
    EngineHealthChanged,
    Placed,
    ResourceReleased,
    ResourceRemoved,
)
from tiltyard_schemas.events.deploy import Allocated
from tiltyard_schemas.fold.allocations import DeploymentOwner
from tiltyard_schemas.fold.shares import ClaimId, Shares
from tiltyard_schemas.fold.summary import Span


class SharedResource:
    def __init__(self, name: str) -> None:
        self.id = name
        self.claims: list[ClaimId] = []
        """These claims have not ended. The oldest is first."""
        self.ended: set[ClaimId] = set()
        self.released = False


class SharedArtifact(SharedResource):
    def __init__(self, name: str, key: str) -> None:
        super().__init__(name)
        self.key = key


class SharedEngine(SharedResource, DeploymentOwner):
    def __init__(self, name: str, first: Placed) -> None:
        SharedResource.__init__(self, name)
        DeploymentOwner.__init__(self, name)
        self.artifact, self._first_allocation = first.artifact, first.allocation
        self.redeploys_before: dict[str, int] = {}
        """Each submission that was ever placed here had been redeployed this often by then."""

    @property
    def allocation(self) -> Allocated:
        """This is what it has, or what it asks for while it waits for GPUs."""
        return self.periods[-1].allocation if self.periods else self._first_allocation


class Claims:
    def __init__(self) -> None:
        self.artifacts: dict[str, SharedArtifact] = {}
        self.engines: dict[str, SharedEngine] = {}
        self.removed: set[str] = set()
        """These names are in neither table any more, and are never used again."""
        self.shares: MutableMapping[str, Shares] = {}
        """This says who paid for each engine, removed or not."""
        self._placements: defaultdict[str, dict[int, str]] = defaultdict(dict)

    def restore(self, removed: set[str], shares: Mapping[str, Shares]) -> None:
        """Takes what is left of removed resources. Call it before any event is applied."""
        self.removed, self.shares = set(removed), ChainMap({}, cast(dict[str, Shares], shares))
        for name, each in shares.items():
            for submission_id, attempt in each.closed:
                self._placements[submission_id][attempt] = name

    def get(self, name: str) -> SharedArtifact | SharedEngine | None:
        return self.artifacts.get(name) or self.engines.get(name)

    def resources(self) -> list[SharedArtifact | SharedEngine]:
        return [*self.engines.values(), *self.artifacts.values()]

    def is_taken(self, name: str) -> bool:
        return name in self.removed or self.get(name) is not None

    def placement(self, submission_id: str, attempt: int) -> str | None:
        """Names the engine that this attempt was placed on, even if it has left."""
        placements = self._placements.get(submission_id)
        return placements.get(attempt) if placements else None

    def spans(self, submission_id: str, *, ended_only: bool = False) -> Iterator[Span]:
        """Yields the submission's shares of engines. A share that has not ended changes whenever
        a neighbour comes or goes."""
        for attempt, name in self._placements.get(submission_id, {}).items():
            shares, claim = self.shares[name], (submission_id, attempt)
            if claim in shares.closed or not ended_only:
                yield from shares.spans(claim)

    def apply(self, event: Event[Payload]) -> set[str] | None:
        """Returns the submissions whose state it may have changed, or None if it is void."""
        name, resource = event.subject, self.get(event.subject)
        if name in self.removed:
            return None
        match event.data, resource:
            case ArtifactClaimed() as claimed, None | SharedArtifact(released=False):
                artifact = self.artifacts.setdefault(name, SharedArtifact(name, claimed.key))
                claim = (claimed.submission_id, claimed.attempt)
                known = claim in artifact.claims or claim in artifact.ended
                if artifact.key == claimed.key and not known:
                    artifact.claims.append(claim)
                    return set()
            case Placed() as placed, None | SharedEngine(released=False):
                return self._place(name, placed, event.time)
            case ClaimEnded(submission_id=submission_id, attempt=attempt), SharedResource() as held:
                return self._end(held, (submission_id, attempt), event.time)
            case EngineAllocated() as allocation, SharedEngine(released=False) as engine:
                return self._allocate(engine, allocation, event.time)
            case EngineHealthChanged() as health, SharedEngine() as engine:
                engine.change_health(health)
                return {submission_id for submission_id, _ in engine.claims}
            case ResourceReleased(claims=seen), SharedResource(claims=[], released=False) as unused:
                unused.released = seen == len(unused.ended)
                return set() if unused.released else None
            case ResourceRemoved(), SharedResource(released=True):
                self.removed.add(name)
                self.artifacts.pop(name, None)
                if removed := self.engines.pop(name, None):
                    removed.end_allocation(name, event.time)
                    return self._set_payers(name, [], event.time)
                return set()
        return None

    def _place(self, name: str, placed: Placed, time: datetime) -> set[str] | None:
        engine = self.engines.get(name) or SharedEngine(name, placed)
        fits = (placed.artifact, placed.allocation.deployment) == (engine.artifact, name)
        if not fits or self.placement(placed.submission_id, placed.attempt):
            return None
        self.engines[name] = engine
        self.shares.setdefault(name, Shares())
        self._placements[placed.submission_id][placed.attempt] = name
        engine.claims.append((placed.submission_id, placed.attempt))
        engine.redeploys_before.setdefault(placed.submission_id, placed.redeploys)
        return self._set_payers(name, engine.claims, time)

    def _end(self, resource: SharedResource, claim: ClaimId, time: datetime) -> set[str] | None:
        if claim not in resource.claims:
            return None
        resource.claims.remove(claim)
        resource.ended.add(claim)
        if isinstance(resource, SharedEngine) and resource.claims:
            self._set_payers(resource.id, resource.claims, time)
        return {claim[0]}

    def _allocate(self, engine: SharedEngine, new: Allocated, time: datetime) -> set[str] | None:
        if new.deployment != engine.id or (
            engine.periods and new.version <= engine.allocation.version
        ):
            return None
        engine.allocate(new, time)
        self.shares[engine.id].set_gpus(
            new.billed_gpus, new.billed_cpu_replicas, new.price_per_gpu_hour, time
        )
        return {submission_id for submission_id, _ in engine.claims}

    def _set_payers(self, name: str, claims: list[ClaimId], time: datetime) -> set[str]:
        """Returns the submissions that begin or cease to pay for the engine."""
        shares = self.shares[name]
        changed = shares.open.keys() ^ claims
        shares.set_payers(claims, time)
        return {submission_id for submission_id, _ in changed}
