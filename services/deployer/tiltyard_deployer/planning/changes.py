"""This module decides, with no I/O, how a scale or a redeploy changes an allocation.

On KServe a redeploy takes two or three allocations. The first asks for the new version, and names
the one to fall back to. If the new one fails, the next asks for that again. The last has no
fallback, and gives the spare replica's GPUs back.
"""

from typing import NamedTuple

from tiltyard_chassis.capacity.deployments import Wanted
from tiltyard_chassis.settings import Settings
from tiltyard_deployer.planning.allocations import image_of
from tiltyard_schemas.events.deploy import Allocated, Fallback
from tiltyard_schemas.fold.claims import SharedEngine
from tiltyard_schemas.fold.state import State


class RolloutResult(NamedTuple):
    """A supervisor has seen this generation answer, or fail."""

    generation: int
    answered: bool


def next_allocations(
    state: State, wanted: Wanted, settings: Settings, result: RolloutResult | None = None
) -> list[Allocated]:
    """Returns the changes that are due, as alternatives with the best first. The budget grants the
    first that it can afford, so a scale that has to wait holds up no redeploy.

    A shared engine has the most replicas that any of its submissions asks for.
    """
    held = wanted.held
    if held is None or held.role != "serving":
        return []
    fewest, most = map(max, zip(*(e.controls.replicas for e in wanted.submissions), strict=True))
    generation = _requested_generation(state, wanted)
    if generation > max(held.generation, held.failed_generation):
        rolled = _redeployed(held, generation, settings)
        # An engine that is down has nothing to keep up.
        wants_spare = rolled.fallback and not wanted.owner.reported_fault(wanted.name)
        spares = [1] if held.spare_replicas else [1, 0] if wants_spare else [0]
    else:
        rolled = _after_rollout(held, result)
        spares = [held.spare_replicas if rolled.fallback else 0]
    choices = (
        rolled.model_copy(
            update={"min_replicas": low, "max_replicas": high + spare, "spare_replicas": spare}
        )
        for low, high in dict.fromkeys([(fewest, most), held.replicas])
        for spare in spares
    )
    return [e.model_copy(update={"version": held.version + 1}) for e in choices if e != held]


def _requested_generation(state: State, wanted: Wanted) -> int:
    """Any of a shared engine's submissions can redeploy it."""
    owner, controls = wanted.owner, state.control.controls
    if isinstance(owner, SharedEngine):
        return sum(controls[name].redeploys - n for name, n in owner.redeploys_before.items())
    return owner.controls.redeploys


def _redeployed(held: Allocated, generation: int, settings: Settings) -> Allocated:
    changes: dict[str, object] = {"generation": generation, "image": image_of(settings)}
    # A local engine runs what is installed now, so it has no version to go back to.
    if settings.cluster != "local":
        changes["fallback"] = held.fallback or Fallback(
            generation=held.generation, image=held.image
        )
    return held.model_copy(update=changes)


def _after_rollout(held: Allocated, result: RolloutResult | None) -> Allocated:
    if not (held.fallback and result and result.generation == held.generation):
        return held
    if result.answered or is_going_back(held):
        return held.model_copy(update={"fallback": None})
    return held.model_copy(update={**dict(held.fallback), "failed_generation": held.generation})


def is_going_back(allocation: Allocated) -> bool:
    fallback = allocation.fallback
    return fallback is not None and fallback.generation == allocation.generation
