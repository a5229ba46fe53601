"""This page compares two submissions: their battles, their figures and their specs."""

from typing import Any

from fastapi import APIRouter, Response

from tiltyard_gateway.console.spec_values import values_of
from tiltyard_gateway.console.visits import SubmitterVisit
from tiltyard_schemas.fold.state import State
from tiltyard_schemas.fold.submission import Submission

router = APIRouter(prefix="/console")

SUGGESTIONS = 1000


def _named(state: State, name: str) -> Submission | str:
    """Returns the submission with this id, alias or name, or else says what is wrong."""
    if submission := state.get(state.resolve(name)):
        return submission
    wanted = name.casefold()
    same = [each for each in state if (each.summary.model_name or "").casefold() == wanted]
    if len(same) == 1:
        return same[0]
    if same:
        ids = ", ".join(each.id for each in same[-5:])
        return f"{len(same)} submissions have this name. Give an id, such as one of {ids}."
    return "No submission has this id, alias or name."


@router.get("/compare")
async def compare(visit: SubmitterVisit, a: str = "", b: str = "") -> Response:
    state, typed = visit.context.view.state, {"a": a, "b": b}
    found = {field: _named(state, name.strip()) for field, name in typed.items() if name.strip()}
    problems = {field: each for field, each in found.items() if isinstance(each, str)}
    values: dict[str, Any] = {"typed": typed, "problems": problems, "records": None}
    values["known"] = sorted(each.id for each in state.live())[:SUGGESTIONS]
    match [each for each in found.values() if not isinstance(each, str)]:
        case [first, second]:
            await visit.gateway.details.catch_up()
            left, right = values_of(first.spec), values_of(second.spec)
            values["records"] = [visit.gateway.record(first), visit.gateway.record(second)]
            values["differences"] = [(k, left[k], right[k]) for k in left if left[k] != right[k]]
            values["met"] = visit.gateway.details.head_to_head(first.id, second.id)
    return visit.page("compare", 404 if problems else 200, **values)
