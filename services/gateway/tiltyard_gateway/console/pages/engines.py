"""These pages show the engines, and the submissions that share each."""

from collections.abc import Sequence

from fastapi import APIRouter, Response

from tiltyard_gateway.console.paging import Offset, Paging
from tiltyard_gateway.console.visits import SubmitterVisit
from tiltyard_gateway.engines import engines_of
from tiltyard_gateway.state import GatewayState
from tiltyard_schemas import SubmissionRecord

router = APIRouter(prefix="/console/engines")

ENGINES, FIRST_SUBMISSIONS, SUBMISSIONS = 20, 10, 100


def _records(gateway: GatewayState, ids: Sequence[str]) -> list[SubmissionRecord]:
    return list(map(gateway.record, filter(None, map(gateway.context.view.state.get, ids))))


@router.get("")
async def engines(visit: SubmitterVisit, offset: Offset = 0) -> Response:
    every = engines_of(visit.context.view.state)
    every.sort(key=lambda each: (each.health == "healthy", -len(each.submissions)))
    paging = Paging.of(every, offset, ENGINES)
    shown = [
        (e, _records(visit.gateway, e.submissions[:FIRST_SUBMISSIONS])) for e in paging.rows(every)
    ]
    return visit.page("engines", shown=shown, paging=paging)


@router.get("/{name}")
async def engine(name: str, visit: SubmitterVisit, offset: Offset = 0) -> Response:
    found = next((each for each in engines_of(visit.context.view.state) if each.name == name), None)
    ids = found.submissions if found else ()
    paging = Paging.of(ids, offset, SUBMISSIONS)
    values = {
        "engine": found,
        "records": _records(visit.gateway, paging.rows(ids)),
        "paging": paging,
    }
    return visit.page("engine", 200 if found else 404, **values)
