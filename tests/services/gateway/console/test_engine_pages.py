from tests.simulation.world import open_world
from tests.support.console import NAME
from tests.support.page_text import read_page
from tests.support.traffic import BRIEF
from tests.support.virtual import ok, record, submit, virtual
from tiltyard_gateway.console.pages import engines
from tiltyard_gateway.console.paging import Paging

ONE_GPU = {"gpu": {"gpu": "Sim", "memory_gb": 80, "serving_gpus": 1}}


def test_an_offset_past_the_end_gives_the_last_page():
    for size, offset, shown in ((5, 2, [2, 3]), (5, 5, [4]), (4, 9, [2, 3]), (0, 2, [])):
        assert list(Paging.of(range(size), offset, 2).rows(range(size))) == shown


@virtual
async def test_an_engine_shows_who_shares_it_and_why_another_waits(models, monkeypatch):
    async with open_world(models, hardware=ONE_GPU) as world, world.gateway() as http:
        assert "No engine is running" in (await read_page(http, "/console/engines")).text
        await submit(world, http, "base", model_name=NAME, **BRIEF)
        await submit(world, http, "tuned", model_repo=str(models / "red"), **BRIEF)
        await submit(world, http, "late", settle=False, dedicated=True)
        await world.until(lambda: world.state.get("late").facts("deploy").queued)
        name = (await record(http, "base"))["deployment"]
        path, table = f"/console/engines/{name}", f"Submissions on {name}"
        assert path in (await read_page(http, "/console/submissions/tuned")).links

        page = await read_page(http, "/console/engines")
        assert page.text.index("It waits for a GPU") < page.text.index(f"{name} healthy")
        first, second = page.column(table, "Submission")
        assert (first.startswith(NAME), second) == (True, "tuned")
        assert ["LoRA of rank" in each for each in page.column(table, "Weights")] == [False, True]

        monkeypatch.setattr(engines, "FIRST_SUBMISSIONS", 1)
        assert "Show all 2 submissions" in (await read_page(http, "/console/engines")).text
        assert len((await read_page(http, path)).column(table, "Submission")) == 2

        ok(await http.post("/bulk/teardown?older_than=0"))
        await world.until(lambda: not world.state.live())
        assert "last submission is torn down" in (await read_page(http, path, 404)).text
