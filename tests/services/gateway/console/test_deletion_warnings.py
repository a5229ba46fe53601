import asyncio

from tests.support.page_text import read_page
from tests.support.traffic import in_production
from tests.support.virtual import ok, virtual


@virtual
async def test_resuming_names_what_it_tears_down_and_nothing_is_offered_twice(models):
    async with in_production(models, "spare", grace_seconds=100) as (world, http):
        await http.post("/console/operations/pause")
        ok(await http.post("/submissions/new/deactivate"))
        assert "Resuming" not in (await read_page(http, "/console/operations")).text
        await asyncio.sleep(150)
        ok(await http.post("/submissions/spare/deactivate"))
        text = (await read_page(http, "/console/operations")).text
        assert "their time is up. That is final: new." in text

        await http.post("/console/operations/resume")
        await world.until(lambda: world.state.get("new").status == "torndown", 60)
        assert world.state.get("spare").status == "inactive"
        text = (await read_page(http, "/console/submissions/new/teardown")).text
        assert ("torn down already" in text, "Tear it down" in text) == (True, False)
