"""These routes control submissions and aliases. A void request, one with no effect, gets a 409."""

from typing import Annotated

from fastapi import APIRouter, Body, Depends, Query

from tiltyard_chassis.runtime.context import Context
from tiltyard_gateway.actions import ACTIONS, OPTIONS, act, act_on_many, ask
from tiltyard_gateway.http.auth import Caller, Operator, RequireRole, Submitter
from tiltyard_gateway.http.errors import RefusedError
from tiltyard_gateway.routes.dependencies import CurrentDep, GatewayDep, find
from tiltyard_gateway.traffic.reports import canary_record
from tiltyard_schemas import (
    AliasRemovalRequested,
    RollbackRequested,
    RollbackToRequested,
    SubmissionRecord,
)
from tiltyard_schemas.api.reports import AliasRecord, BulkResult
from tiltyard_schemas.api.selection import Selection
from tiltyard_schemas.spec import SubmissionId
from tiltyard_schemas.strict import Strict

router = APIRouter(tags=["control"])

BULK_ACTIONS = ("deactivate", "reactivate", "teardown", "rerun", "protect", "release", "redeploy")


class BulkQuery(Selection):
    dry_run: bool = False


class Rollback(Strict):
    to: SubmissionId | None = None
    """The id that is to get all the users: the previous target, or a canary's incumbent. Nothing
    changes if it has them already."""


def _add_routes(action: str) -> None:
    options = OPTIONS[action]
    role = Depends(RequireRole(ACTIONS[action].role))
    body = Annotated[options | None, Body()]  # type: ignore[valid-type]
    purpose = ACTIONS[action].request.__doc__

    async def on_one(
        name: str,
        caller: Annotated[Caller, role],
        context: CurrentDep,
        gateway: GatewayDep,
        given: body = None,
    ) -> SubmissionRecord:
        submission = find(context, name)
        await act(context, caller, submission, action, given or options())
        return gateway.record(submission)

    async def on_many(
        query: Annotated[BulkQuery, Query()],
        caller: Annotated[Caller, role],
        context: CurrentDep,
        gateway: GatewayDep,
        given: body = None,
    ) -> list[BulkResult]:
        if query.selects_all:
            raise RefusedError(
                422, "No filter is given.", "For every submission, use older_than=0."
            )
        chosen = [e for e in gateway.select(query) if caller.owns(e) and not e.controls.teardown]
        return await act_on_many(
            context, caller, chosen, action, given or options(), dry_run=query.dry_run
        )

    router.post(f"/submissions/{{name}}/{action}", name=action, description=purpose)(on_one)
    if action in BULK_ACTIONS:
        router.post(f"/bulk/{action}", name=f"{action}_many", description=purpose)(on_many)


for _action in ACTIONS:
    _add_routes(_action)


@router.post("/submissions/{name}/retry")
async def retry(
    name: str, caller: Submitter, context: CurrentDep, gateway: GatewayDep
) -> SubmissionRecord:
    """Starts a failed submission's next attempt."""
    await gateway.admission.retry(caller, submission := find(context, name))
    return gateway.record(submission)


@router.post("/submissions/{name}/resubmit", status_code=201)
async def resubmit(
    name: str, caller: Submitter, context: CurrentDep, gateway: GatewayDep
) -> SubmissionRecord:
    """Submits the same spec under a new id."""
    return gateway.record(await gateway.admission.resubmit(caller, find(context, name)))


def aliases_of(context: Context) -> list[AliasRecord]:
    control = context.view.state.control
    return [
        AliasRecord(name=name, **alias._asdict(), canary=canary_record(canary) if canary else None)
        for name, alias in sorted(control.aliases.items())
        for canary in [control.running_canary(name)]
    ]


def _alias(context: Context, name: str) -> AliasRecord:
    for alias in aliases_of(context):
        if alias.name == name:
            return alias
    raise RefusedError(404, f"There is no alias {name[:200]!r}.", "See `tiltyard aliases`.")


@router.get("/aliases")
async def list_aliases(_: Submitter, context: CurrentDep) -> list[AliasRecord]:
    return aliases_of(context)


@router.post("/aliases/{name}/rollback")
async def rollback(
    name: str, caller: Operator, context: CurrentDep, body: Rollback | None = None
) -> AliasRecord:
    """Ends the alias's canary, or else swaps its target with its previous one. With `to`, it is
    safe to repeat."""
    canary = _alias(context, name).canary
    to = (body and body.to) or (canary and canary.incumbent)
    request = RollbackToRequested(to=to) if to else RollbackRequested()
    await ask(context, caller, name, request, "Promote a submission instead.")
    return _alias(context, name)


@router.delete("/aliases/{name}")
async def remove_alias(name: str, caller: Operator, context: CurrentDep) -> AliasRecord:
    """Removes the alias, and releases what it holds."""
    alias = _alias(context, name)
    await ask(context, caller, name, AliasRemovalRequested(), "See `tiltyard aliases`.")
    return alias
