"""These pages show the leaderboard, with its plot and CSV export, and the list of submissions."""

import csv
import io
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, get_args

from fastapi import APIRouter, Request, Response

from tiltyard_gateway.arena.leaderboard import LOWEST_FIRST, LeaderboardQuery
from tiltyard_gateway.arena.ranking import Row, figure_of
from tiltyard_gateway.console.forms import trimmed_label
from tiltyard_gateway.console.paging import Paging
from tiltyard_gateway.console.plots.scatter import Axis, Plot, Point
from tiltyard_gateway.console.rendering import HEADERS, page
from tiltyard_gateway.console.visits import SubmitterVisit
from tiltyard_gateway.http.auth import Voter
from tiltyard_gateway.routes.dependencies import CurrentDep, GatewayDep
from tiltyard_gateway.routes.submissions import Listing
from tiltyard_schemas import Status
from tiltyard_schemas.api.arena import Standing
from tiltyard_schemas.api.evidence_notes import evidence_notes, several_scales

router = APIRouter()

ROWS = 50
AGAINST = {
    "throughput_at_budget": "Requests a second within the latency budget",
    "cost_per_thousand_requests": "Cost of a thousand requests",
}


def _filters(request: Request, known: Sequence[str]) -> dict[str, Any]:
    """Returns the known query parameters, without the empty ones that a form sends."""
    given: dict[str, Any] = {}
    for name, text in request.query_params.multi_items():
        if name not in known or not (text := text.strip()):
            continue
        if name in ("status", "label"):
            given.setdefault(name, []).append(trimmed_label(text) if name == "label" else text)
        else:
            given[name] = text
    return given


def _board_query(request: Request) -> LeaderboardQuery:
    return LeaderboardQuery(
        **_filters(request, list(LeaderboardQuery.model_fields)) | {"limit": ROWS}
    )


@router.get("/")
async def leaderboard(
    request: Request, caller: Voter, _: CurrentDep, gateway: GatewayDep, against: str = ""
) -> Response:
    query = _board_query(request)
    rows = gateway.leaderboard.rows(query)
    paging = Paging.of(rows, query.offset, ROWS)
    shown = [Standing(**row) for row in paging.rows(rows)]
    ends = [e for row in shown if not row.flag for e in (row.ci_low, row.ci_high) if e is not None]
    against = against if against in AGAINST else next(iter(AGAINST))
    return page(
        request,
        caller,
        "leaderboard",
        query=query,
        rows=shown,
        paging=paging,
        judged=any(each.combined_evidence for each in shown),
        several_scales=several_scales(shown),
        notes=list(evidence_notes(shown, gateway.leaderboard.judges())),
        groups=gateway.leaderboard.groups,
        statuses=get_args(Status),
        ascending=(query.sort in LOWEST_FIRST) != query.reverse,
        scale=Axis("", ends, 4, 116) if ends else None,
        against=against,
        plots=_trade_offs(rows, against),
    )


def _trade_offs(rows: Sequence[Row], against: str) -> dict[str, Plot]:
    """Plots the best rated of each ranking group, whatever the table's order and page are."""
    groups = defaultdict[str, list[Row]](list)
    for row in rows:
        if row["rank"] and figure_of(row, against) is not None:
            groups[row["ranking_group"]].append(row)
    return {
        name: _plot(sorted(group, key=lambda row: row["rank"])[:ROWS], against)
        for name, group in sorted(groups.items())
    }


def _plot(rows: Sequence[Row], against: str) -> Plot:
    names = Counter(row["display_name"] for row in rows)

    def point(row: Row) -> Point:
        name = row["display_name"]
        label = f"{name} ({row['submission_id']})" if names[name] > 1 else name
        figures = (row["ci_low"], row["ci_high"], row["best_trade_off"])
        return Point(figure_of(row, against), row["celo_rating"], label, *figures)

    return Plot([point(row) for row in rows], AGAINST[against], "Rating", wide=True)


@router.get("/console/leaderboard.csv")
async def leaderboard_csv(
    request: Request, _: Voter, __: CurrentDep, gateway: GatewayDep
) -> Response:
    saved = {"Content-Disposition": 'attachment; filename="leaderboard.csv"'}
    text = as_csv(gateway.leaderboard.rows(_board_query(request)))
    return Response(text.encode("utf-8-sig"), media_type="text/csv", headers=HEADERS | saved)


def as_csv(rows: Sequence[Row]) -> str:
    text, names = io.StringIO(), list(Standing.model_fields)
    # Quoted, so that a spreadsheet that splits at semicolons finds no formula inside a name.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(names)
    writer.writerows([_cell(row[name]) for name in names] for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    """Joins a list, and prefixes a quote to text that a spreadsheet would run as a formula."""
    value = " ".join(value) if isinstance(value, tuple) else value
    runs = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if runs else value


@router.get("/console/submissions")
async def submissions(visit: SubmitterVisit) -> Response:
    query = Listing(**_filters(visit.request, ("status", "owner", "label", "offset")))
    chosen = visit.gateway.select(query)
    paging = Paging.of(chosen, query.offset, ROWS)
    records = [visit.gateway.record(each) for each in paging.rows(chosen)]
    values = {"query": query, "records": records, "paging": paging}
    return visit.page("submissions", **values, statuses=get_args(Status))
