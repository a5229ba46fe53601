import asyncio
from urllib.parse import urlencode

from tests.simulation.world import open_world
from tests.support.console import MARKUP
from tests.support.evaluations import SPEC
from tests.support.page_text import read_page
from tests.support.virtual import cast, ok, record, submit, virtual
from tiltyard_gateway.console.varied_fields import varied_fields
from tiltyard_schemas import Formatter, SubmissionSpec
from tiltyard_schemas.escapes import escaped

BATCH = f"../a=b&c #{MARKUP}"
TABLE = "Varied fields and results"


def test_only_fields_that_differ_are_varied_and_each_value_shows_as_it_is():
    specs = [
        SubmissionSpec(model_repo="a/b", model_name=name, **more)
        for name, more in {
            "one": {"formatter": {"memory_template": ""}, "reward_model": None},
            "two": {"formatter": {"memory_template": "{memory}\n"}, "labels": {"team": "red "}},
            "three": {"generation_params": {"repetition_penalty": 1.1}, "dedicated": True},
        }.items()
    ]
    assert {each.label: [value.text for value in each.values] for each in varied_fields(specs)} == {
        "dedicated": ["no", "no", "yes"],
        "repetition_penalty": ["1.0", "1.0", "1.1"],
        "memory_template": ["an empty string", "{memory}\\n", escaped(Formatter().memory_template)],
        "reward_model": ["not set", "default", "default"],
        "labels.team": ["not set", "red ", "not set"],
    }


@virtual
async def test_a_batch_sets_its_varied_fields_against_its_results(open_yard):
    async with open_yard("fair") as yard:
        world, http = yard.world, yard.http
        assert "There are none yet" in (await read_page(http, "/console/batches")).text
        await read_page(http, "/console/batch", 404, name=BATCH)
        for name, top_k, top_p in (("best", 100, 0.5), ("good", 20, 1), ("poor", 9, 0.5)):
            sampling = SPEC["generation_params"] | {"top_k": top_k, "top_p": top_p}
            fields = SPEC | {"generation_params": sampling, "labels": {"batch": BATCH}}
            await submit(world, http, name, **fields)
        await cast(http, "best", "poor", 9, 3, simulated=True)
        judged = (await yard.evaluate("wide", 10, ["best", "good", "poor"]))["ratings"]
        await yard.evaluate("narrow", 10, ["best", "good", "fair"])
        ok(await http.post("/submissions/good/teardown"))
        await asyncio.sleep(60)

        path = f"/console/batch?{urlencode({'name': BATCH})}"
        for source in ("/console/batches", "/console/submissions/best"):
            assert path in (await read_page(http, source)).links
        page = await read_page(http, path)
        assert page.tables[TABLE][0][1:5] == ["top_p", "top_k", "Rating", "Judged rating"]
        assert page.column(TABLE, "top_k") == ["9", "100", "20"]
        rating = (await record(http, "best"))["rating"]
        figures = "{celo_rating:.0f} {ci_low:.0f} to {ci_high:.0f}".format(**rating)
        assert page.column(TABLE, "Rating")[1:] == [f"{figures} 12 battles, 12 simulated", "—"]
        shown = zip(*(page.column(TABLE, e) for e in ("Variation", "Judged rating")), strict=True)
        assert {name: text.split()[0] for name, text in shown} == {
            each["submission_id"]: f"{each['judged_rating']:.0f}" for each in judged
        }
        assert "/console/evaluations/wide" in page.links
        assert "The same for all Stress mean, s 0.5" in page.text
        assert "Rating by top_p" in page.text
        assert "top_p = 1.0 good not measured" in page.text

        query = {"name": BATCH, "result": "judged", "field": "generation_params.top_k"}
        text = (await read_page(http, "/console/batch", **query)).text
        groups = ("Judged rating by top_k", "top_k = 9 poor", "top_k = 20 good", "top_k = 100 best")
        assert sorted(groups, key=text.index) == list(groups)


@virtual
async def test_a_batch_with_no_result_says_where_the_first_comes_from(models):
    async with open_world(models, services=()) as world, world.gateway() as http:
        await submit(world, http, "one", "two", settle=False, labels={"batch": "same"})
        text = (await read_page(http, "/console/batch", name="same")).text
        assert "differ in nothing" in text
        assert "No variation has a result yet" in text
