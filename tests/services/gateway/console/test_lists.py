import asyncio

from tests.simulation.world import open_world
from tests.support.page_text import read_page
from tests.support.traffic import BRIEF
from tests.support.virtual import cast, submit, virtual


@virtual
async def test_a_list_applies_every_filter_and_has_rows_past_its_end(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "red", labels={"team": "red", "size": "s"}, **BRIEF)
        await submit(world, http, "blue", labels={"team": "blue", "size": "s"}, **BRIEF)
        await cast(http, "red", "blue", 3, 2, simulated=True)
        await world.until(lambda: http.context.view.ratings.get("red"))

        page = await read_page(http, "/console/submissions?label=team=red&label=size&offset=50")
        (name,) = page.column("Submissions", "Model")
        assert (name.split()[0], page.text.count("Label")) == ("red", 2)
        assert page.column("Submissions", "Rating")[0].endswith("with simulated votes")
        board = await read_page(http, "/?status=deployed&status=failed&offset=50")
        assert len(board.column("Ratings", "Model")) == 2
        assert "?status=deployed&status=failed&sort=num_battles" in board.links


@virtual
async def test_a_ratings_plot_ends_at_the_rating_that_the_list_shows(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "a", "b", "c", **BRIEF)
        for pair in (("a", "b"), ("c", "b")):
            await cast(http, *pair, 9, 1)
            await asyncio.sleep(70)
        listed = (await read_page(http, "/console/submissions")).column("Submissions", "Rating")
        text = (await read_page(http, "/console/submissions/a")).text
        assert f"from the left {listed[-1]} after 10 battles, now" in text
