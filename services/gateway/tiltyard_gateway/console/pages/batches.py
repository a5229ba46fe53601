"""These pages list the batches of variations, and set one's varied fields against its results."""

from collections import Counter, defaultdict

from fastapi import APIRouter, Response

from tiltyard_gateway.console.batch_results import results_of, shared_evaluation
from tiltyard_gateway.console.paging import Offset, Paging
from tiltyard_gateway.console.plots.estimates import axis_for
from tiltyard_gateway.console.spec_values import Value
from tiltyard_gateway.console.varied_fields import sort_key, varied_fields
from tiltyard_gateway.console.visits import SubmitterVisit
from tiltyard_schemas.api.batches import BATCH_LABEL, MAX_BATCH_SIZE
from tiltyard_schemas.api.selection import Selection
from tiltyard_schemas.fold.submission import Submission

router = APIRouter(prefix="/console")

BATCHES = 50


@router.get("/batches")
async def batches(visit: SubmitterVisit, offset: Offset = 0) -> Response:
    members = defaultdict[str, list[Submission]](list)
    for each in visit.gateway.select(Selection(label=(BATCH_LABEL,))):
        members[each.summary.labels[BATCH_LABEL]].append(each)
    paging = Paging.of(names := list(members), offset, BATCHES)
    rows = [
        {
            "name": name,
            "statuses": Counter(each.status for each in members[name]),
            "owners": sorted({each.summary.developer_uid or "" for each in members[name]}),
            "submitted": members[name][0].submitted,
        }
        for name in paging.rows(names)
    ]
    return visit.page("batches", rows=rows, paging=paging)


# A batch's name is a label's value, which may be any text, so it cannot be part of a path.
@router.get("/batch")
async def batch(
    visit: SubmitterVisit, name: str = "", result: str = "", field: str = "", offset: Offset = 0
) -> Response:
    """The chart falls back to the first result there is, while no variation has `result`."""
    await visit.gateway.evaluations.registry.catch_up()
    members = visit.gateway.select(Selection(label=(f"{BATCH_LABEL}={name}",)))
    paging = Paging.of(members, offset, MAX_BATCH_SIZE)
    records = [visit.gateway.record(each) for each in paging.rows(members)]
    fields = varied_fields([each.spec for each in records])
    rows = [(record, [each.values[at] for each in fields]) for at, record in enumerate(records)]
    rows.sort(key=lambda row: ([*map(sort_key, row[1])], row[0].submission_id))

    ids = {each.submission_id for each in records}
    evaluation = shared_evaluation(visit.gateway.evaluations.registry.by_id.values(), ids)
    results = results_of(records, evaluation)
    charted = next((each for each in results if each.key == result), next(iter(results), None))
    column = next((at for at, each in enumerate(fields) if each.path == field), 0)
    groups = defaultdict[Value | None, list[str]](list)
    for record, values in sorted(rows, key=lambda row: [*map(sort_key, row[1][column:][:1])]):
        groups[values[column] if values else None].append(record.submission_id)
    return visit.page(
        "batch",
        200 if members else 404,
        name=name,
        paging=paging,
        rows=rows,
        fields=fields,
        results=results,
        alike=[each for each in results if each.is_alike_for(len(records))],
        evaluation=evaluation,
        charted=charted,
        grouped_by=fields[column] if fields else None,
        groups=groups,
        axis=axis_for(charted.title, charted.estimates.values()) if charted else None,
    )
