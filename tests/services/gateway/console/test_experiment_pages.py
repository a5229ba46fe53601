import asyncio
from datetime import UTC, datetime, timedelta
from itertools import cycle

from tests.simulation.world import open_world
from tests.support.page_text import read_page
from tests.support.traffic import (
    chat_and_report,
    in_production,
    measured,
    named,
    promote,
    with_an_experiment,
)
from tests.support.virtual import TOKENS, bearer, cast, ok, virtual
from tiltyard_gateway.console.plots.estimates import Estimate, TimeChart

CANARY = "/console/canaries/prod"


def test_a_time_chart_is_scaled_to_its_later_intervals_and_places_points_by_time():
    start = datetime(2030, 1, 1, tzinfo=UTC)
    points = {0: (0,), 1: (1, -50, 50), 2: (2, 0, 4), 4: (3, 1, 5)}
    chart = TimeChart("", [(start + timedelta(hours=h), Estimate(*e)) for h, e in points.items()])
    assert (chart.y.ticks[0], chart.y.ticks[-1], chart.overflows) == (0, 5, True)
    assert chart.line == "0.00,100.0 25.00,80.0 50.00,60.0 100.00,40.0"
    assert chart.band.split()[1:5] == ["50.00,20.0", "100.00,0.0", "100.00,80.0", "50.00,100.0"]
    assert [(left, each.value) for left, each in chart.labelled] == [
        (0, 0),
        (25, 1),
        (50, 2),
        (100, 3),
    ]
    crowded = TimeChart("", [(start + timedelta(hours=h), Estimate(h)) for h in range(11)])
    assert [each.value for _, each in crowded.labelled] == [1, 4, 7, 10]
    assert chart.ticks[1] == (50, "Jan 01 02:00")


@virtual
async def test_the_pages_need_the_role_that_their_api_routes_need(models):
    async with open_world(models, services=(), tokens=TOKENS) as world, world.gateway() as http:
        lists = ("engines", "batches", "evaluations", "experiments")
        absent = ("engines/x", "batch?name=x", "evaluations/x", "evaluations/x/replies")
        for path in (*lists, *absent, "experiments/x", "canaries/x"):
            callers = (None, bearer("vi"), bearer("sam"))
            codes = [(await http.get(f"/console/{path}", headers=e)).status_code for e in callers]
            assert codes == [303, 403, 200 if path in lists else 404], path
        path = "/console/canaries/x/rollback"
        assert [(await http.post(path, headers=bearer(e))).status_code for e in ("sam", "op")] == [
            403,
            404,
        ]
        links = (await read_page(http, "/console/submissions", headers=bearer("sam"))).links
        assert {f"/console/{each}" for each in lists} <= links


@virtual
async def test_a_canary_shows_its_shares_its_guard_over_time_and_why_it_ended(models):
    async with in_production(models) as (_, http):
        assert "There are none yet" in (await read_page(http, "/console/experiments")).text
        ok(await promote(http, "new", share=0.05, metric="retry", better="lower"))
        ok(await promote(http, "new", share=0.5))
        for source in ("experiments", "operations", "submissions/new"):
            assert CANARY in (await read_page(http, f"/console/{source}")).links
        page = await read_page(http, CANARY)
        assert "rolled back if retry is shown to be higher" in page.text
        assert "so far: 5%, then 50%" in page.text
        assert "None of its users has a value of retry" in page.text

        retries = {"old": cycle([1, 0, 0, 0, 0]), "new": cycle([1, 1, 0, 1])}
        for first in range(0, 180, 60):
            await chat_and_report(
                http, "prod", named(60, first), "retry", lambda e: next(retries[e])
            )
            await asyncio.sleep(60)
        report = await measured(http, "/aliases/prod/canary/metrics/retry", history=True)
        page, arm = await read_page(http, CANARY), report["arms"][1]
        figures = "{difference:+.3g} {ci_low:+.3g} to {ci_high:+.3g}".format(**arm)
        assert page.tables["Figures of retry"][2][3:] == [figures, "worse"]
        assert page.column("Points of new", "Difference")[::-1] == [
            f"{each['arms'][1]['difference']:+.3g}"
            for each in report["history"]
            if each["arms"][1]["difference"] is not None
        ]
        assert "Canary on prod rolled back" in page.text
        assert ok(await http.get("/aliases/prod/canary"))["reason"] in page.text
        assert "Roll back the canary" not in page.text


@virtual
async def test_an_experiment_reads_a_metric_either_way_and_calls_simulated_votes_so(models):
    async with with_an_experiment(models, "third", weights=[2, 1, 1]) as (_, http):
        path = "/console/experiments/trial"
        assert "has reported none yet" in (await read_page(http, path)).text
        await chat_and_report(http, "trial", named(120), "liked", {"old": 1, "new": 1}.get)
        await cast(http, "new", "old", 6, 2)
        await cast(http, "new", "old", 0, 5, simulated=True)
        users = (await measured(http, "/experiments/trial"))["traffic"]["users"]

        page = await read_page(http, path)
        assert page.column("Shares and users", "Share") == ["50%", "25%", "25%"]
        assert page.column("Shares and users", "Users") == list(map(str, users))
        assert "count a user with no value as 0" in page.text
        assert "--zero" not in page.text
        assert "Simulated votes, left out: 5." in page.text
        assert page.tables["Battles against the baseline"][1] == ["new", "6", "2", "0"]
        for better, verdict in (("", "lower"), ("higher", "worse"), ("lower", "better")):
            page = await read_page(http, path, zero_if_missing=True, better=better)
            assert page.column("Figures of liked", "Verdict") == ["baseline", "undecided", verdict]
        await read_page(http, path, 422, better="sideways")

        (end,) = (each for each in page.links if "/end" in each)
        assert path in (await read_page(http, end)).links
        assert (await http.post(end)).headers["Location"] == path
        assert "It has ended already" in (await read_page(http, end)).text
