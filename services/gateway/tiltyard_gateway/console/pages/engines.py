"""These pages show the engines, and the submissions that share each."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tiltyard_gateway.console.paging import Paging
from tiltyard_gateway.console.rendering import page
from tiltyard_gateway.engines import engines_of
from tiltyard_gateway.http.auth import Submitter
from tiltyard_gateway.routes.dependencies import CurrentDep, GatewayDep
from tiltyard_gateway.state import GatewayState
from tiltyard_schemas import SubmissionRecord

router = APIRouter(prefix="/console/engines")

ENGINES, FIRST_SUBMISSIONS, SUBMISSIONS = 20, 10, 100


def _records(gateway: GatewayState, ids: Sequence[str]) -> list[SubmissionRecord]:
    return list(map(gateway.record, filter(None, map(gateway.context.view.state.get, ids))))


@router.get("")
async def engines(
    request: Request,
    caller: Submitter,
    context: CurrentDep,
    gateway: GatewayDep,
    offset: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    every = engines_of(context.view.state)
    every.sort(key=lambda each: (each.health == "healthy", -len(each.submissions)))
    paging = Paging.of(every, offset, ENGINES)
    shown = [(e, _records(gateway, e.submissions[:FIRST_SUBMISSIONS])) for e in paging.rows(every)]
    return page(request, caller, "engines", shown=shown, paging=paging)


@router.get("/{name}")
async def engine(
    name: str,
    request: Request,
    caller: Submitter,
    context: CurrentDep,
    gateway: GatewayDep,
    offset: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    found = next((each for each in engines_of(context.view.state) if each.name == name), None)
    ids = found.submissions if found else ()
    paging = Paging.of(ids, offset, SUBMISSIONS)
    values = {"engine": found, "records": _records(gateway, paging.rows(ids)), "paging": paging}
    return page(request, caller, "engine", 200 if found else 404, **values)
