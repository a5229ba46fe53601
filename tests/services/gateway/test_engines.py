import asyncio

from tests.simulation.world import open_world
from tests.support.virtual import ok, record, submit, virtual
from tiltyard.commands.submissions.engines import print_engines
from tiltyard.record_text import print_record
from tiltyard_schemas import SubmissionRecord
from tiltyard_schemas.api.engines import EngineRecord

TWO_GPUS = {"gpu": {"gpu": "Sim", "memory_gb": 80, "serving_gpus": 2}}


@virtual
async def test_every_engine_is_listed_from_its_wait_until_it_is_gone(models, capsys):
    async with open_world(models, hardware=TWO_GPUS) as world, world.gateway() as http:
        seen = set()

        async def watch(seconds):
            for _ in range(2 * seconds):
                listed = list(map(EngineRecord.model_validate, ok(await http.get("/engines"))))
                seen.update((each.kind, each.health) for each in listed)
                await asyncio.sleep(0.5)
            return listed

        await submit(world, http, "first", settle=False)
        await watch(60)
        await submit(world, http, "second", skip=["safety"])
        await submit(world, http, "alone", dedicated=True)
        await submit(world, http, "late", settle=False, dedicated=True)
        listed = await watch(15)
        assert {each.submissions: (each.kind, each.health) for each in listed} == {
            ("first", "second"): ("shared", "healthy"),
            ("alone",): ("dedicated", "healthy"),
            ("late",): ("dedicated", "waiting"),
        }
        assert {each.name for each in listed[:2]} == set(world.engines)
        print_engines(listed)
        print_record(second := SubmissionRecord(**await record(http, "second")))
        printed, page = (
            capsys.readouterr().out,
            (await http.get("/console/submissions/second")).text,
        )
        assert "first, second" in printed
        assert "It waits for a GPU" in printed
        for words in (f"{second.deployment} (shared)", "Skipped", "eused from"):
            assert (words in printed, words in page) == (True, True)

        await world.stop("reaper")
        ok(await http.post("/submissions/alone/teardown"))
        world.engines[second.deployment].dead = True
        await watch(60)
        world.start("reaper")
        ok(await http.post("/bulk/teardown?status=deployed&status=pending"))
        await world.until(lambda: not world.state.live())
        assert await watch(15) == []
        assert {("shared", "starting"), ("shared", "unhealthy"), ("dedicated", "stopping")} < seen
        assert "profiler" in {kind for kind, _ in seen}
