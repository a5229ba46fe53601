"""These routes cover the installation: overview, engines, pausing, voiding votes and usage."""

from collections import Counter
from datetime import UTC, datetime
from math import isfinite
from typing import Annotated, Self, get_args

from fastapi import APIRouter, Query
from pydantic import Field, model_validator

from tiltyard_chassis.capacity.deployments import held_deployments
from tiltyard_chassis.capacity.pools import Pool, in_use, waiters
from tiltyard_chassis.capacity.stuck_pools import stuck_pools
from tiltyard_chassis.runtime.context import Context
from tiltyard_gateway.actions import ask
from tiltyard_gateway.arena.voiding import void
from tiltyard_gateway.engines import engines_of
from tiltyard_gateway.http.auth import Operator, Submitter
from tiltyard_gateway.http.errors import RefusedError
from tiltyard_gateway.routes.dependencies import CurrentDep, GatewayDep
from tiltyard_gateway.usage import BY_PATTERN, usage
from tiltyard_schemas import Paused, Resumed, SimulatedVotesVoided, VotesVoided
from tiltyard_schemas.api import arena
from tiltyard_schemas.api.engines import EngineRecord
from tiltyard_schemas.api.reports import Overview, PoolUse, Usage
from tiltyard_schemas.api.selection import read_time
from tiltyard_schemas.events.control import WHOLE_INSTALLATION, Reason, VoteSource
from tiltyard_schemas.events.stages import Role
from tiltyard_schemas.strict import Strict

router = APIRouter(tags=["operations"])


class Pause(Strict):
    reason: Reason | None = None


class Resume(Strict):
    disregard: tuple[str, ...] = Field((), max_length=100)
    """The ids of control events of a newer version that were sent by mistake."""


class Voiding(Strict):
    vote_source: VoteSource | None = None
    """The `source` of the votes. Through the gateway it is `tiltyard/gateway/TOKEN_NAME`."""
    since: str | None = None
    """A time, or how long ago."""
    until: str = "now"
    reason: Reason | None = None
    simulated: bool = False
    """Select only simulated votes: by default all of them, from every source."""

    @model_validator(mode="after")
    def _spares_other_people(self) -> Self:
        if not self.simulated and None in (self.vote_source, self.since):
            raise ValueError("give both vote_source and since, or select only simulated votes")
        return self


def overview_of(context: Context) -> Overview:
    settings, state = context.settings, context.view.state
    live, paused = state.live(), state.control.paused
    used, waiting = (
        in_use(held_deployments(state)),
        sorted(waiters(live), key=lambda each: each.since),
    )
    pools = (Pool(name, role) for name in settings.hardware for role in get_args(Role))
    stuck = {
        e.pool: f"{e.cause} {e.remedy}" for e in stuck_pools(state, settings, context.view.gate)
    }
    return Overview(
        installation=context.installation,
        paused=paused is not None,
        pause_reason=paused.data.reason if paused else None,
        statuses=Counter(each.status for each in live),
        pools=tuple(
            PoolUse(
                hardware=pool.hardware_class,
                role=pool.role,
                in_use=used[pool],
                budget=int(size) if isfinite(size := pool.size(settings)) else None,
                waiting=tuple(each.submission_id for each in waiting if each.pool == pool),
                stuck=stuck.get(pool),
            )
            for pool in pools
        ),
        unknown_control_events=context.view.outdated,
    )


@router.get("/overview")
async def overview(_: Submitter, context: CurrentDep) -> Overview:
    return overview_of(context)


@router.get("/engines")
async def engines(_: Submitter, context: CurrentDep) -> list[EngineRecord]:
    """Lists every engine, shared or not, with its hardware, its health and its submissions."""
    return engines_of(context.view.state)


@router.post("/pause")
async def pause(caller: Operator, context: CurrentDep, body: Pause | None = None) -> Overview:
    """Stops automatic retirement and teardown. Operators' own requests still work."""
    await ask(context, caller, WHOLE_INSTALLATION, Paused(**dict(body or Pause())), "")
    return overview_of(context)


@router.post("/resume")
async def resume(caller: Operator, context: CurrentDep, body: Resume | None = None) -> Overview:
    await ask(context, caller, WHOLE_INSTALLATION, Resumed(**dict(body or Resume())), "")
    return overview_of(context)


@router.post("/votes/void")
async def void_votes(
    body: Voiding, caller: Operator, context: CurrentDep, gateway: GatewayDep
) -> arena.VotesVoided:
    """Permanently removes one source's votes, or simulated ones, from the ratings."""
    since = datetime.fromtimestamp(0, UTC)
    voiding = (SimulatedVotesVoided if body.simulated else VotesVoided).model_validate(
        {
            "vote_source": body.vote_source,
            "since": since if body.since is None else _time(context, "since", body.since),
            "until": _time(context, "until", body.until),
            "reason": body.reason,
        }
    )
    matched = await void(context, gateway.details, caller, voiding)
    return arena.VotesVoided(**dict(voiding), simulated=body.simulated, matched=matched)


@router.get("/usage")
async def get_usage(
    caller: Submitter,
    context: CurrentDep,
    by: Annotated[str, Query(pattern=BY_PATTERN)] = "owner",
    since: str | None = None,
    until: str = "now",
) -> list[Usage]:
    """Totals usage by `owner`, `stage`, `label` or `label:NAME`. A submitter sees their own."""
    start = _time(context, "since", since) if since else None
    end = min(_time(context, "until", until), context.clock.now())
    return usage(filter(caller.owns, context.view.state), by, start, end)


def _time(context: Context, name: str, text: str) -> datetime:
    try:
        return read_time(text, context.clock.now())
    except ValueError as error:
        raise RefusedError(422, f"{name} cannot be read.", f"Please {error}.") from None
