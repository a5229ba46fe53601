import asyncio

from tests.simulation.engines import VirtualEngines
from tests.simulation.outside import MemoryStore
from tests.simulation.process import Process
from tests.simulation.world import SERVICES, open_world
from tests.support.virtual import UNSHARED, ok, record, submit, virtual
from tiltyard_chassis.bus.consumer_groups import consumer_groups, lags
from tiltyard_chassis.capacity.resource_names import artifact_folder
from tiltyard_chassis.errors import TransientError
from tiltyard_schemas import Quantized, StageStarted


def slow_to_quantize(monkeypatch, name, seconds):
    from tiltyard_quantizer import stage

    make = stage._make_artifact

    async def slowly(job):
        await asyncio.sleep(seconds if job.submission.id == name else 0)
        return await make(job)

    monkeypatch.setattr(stage, "_make_artifact", slowly)


async def lag_of(http, group):
    return sum(each.lag for each in await lags(http.context.bus) if each.group == group)


@virtual
async def test_the_table_of_groups_is_what_the_services_subscribe_to(models):
    async with open_world(models) as world:
        await asyncio.sleep(5)
        subscribed = {group: set(each[0].topics) for group, each in world.log.members.items()}
        assert subscribed == {group: set(topics) for group, topics in consumer_groups().items()}


@virtual
async def test_a_slow_job_shows_as_lag_and_holds_up_no_other(models, monkeypatch):
    slow_to_quantize(monkeypatch, "slow", 3600)
    async with open_world(models, quantize_slots=2) as world, world.gateway() as http:
        await submit(world, http, "slow", *"abcd", settle=False)
        await world.until(lambda: all(world.state.get(name).serving for name in "abcd"), 60)
        assert await lag_of(http, "quantizer") > 1
        await world.until(world.settled, 4000)
        await asyncio.sleep(10)
        assert await lag_of(http, "quantizer") == 0


@virtual
async def test_a_teardown_cancels_work_in_flight(models, monkeypatch):
    slow_to_quantize(monkeypatch, "slow", 3600)
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "slow", settle=False)
        await world.until(lambda: world.of_type(StageStarted))
        ok(await http.post("/submissions/slow/teardown"))
        await world.until(world.settled, 10)
        assert not world.of_type(Quantized)


@virtual
async def test_a_model_that_kills_its_worker_fails_alone(models, monkeypatch):
    write = MemoryStore.write

    def deadly(store, key, data):
        if key.startswith(artifact_folder(store.world.installation, "poison")):
            store.process.kill()
        write(store, key, data)

    monkeypatch.setattr(MemoryStore, "write", deadly)
    async with open_world(models, quantize_slots=4, **UNSHARED) as world, world.gateway() as http:
        await submit(world, http, "a", "poison", "b", "c")
        assert "worker died 3 times" in (await record(http, "poison"))["failure"]["cause"]
        assert [world.state.get(name).status for name in "abc"] == ["deployed"] * 3


@virtual
async def test_an_outage_is_outlasted_up_to_the_deadline(models, monkeypatch):
    call, over_at = Process.call, 300

    def down(process, act):
        if process.world.time < over_at:
            raise TransientError("The store is down.", "Check it.")
        return call(process, act)

    monkeypatch.setattr(Process, "call", down)
    async with open_world(models, services=SERVICES) as world, world.gateway() as http:
        await submit(world, http, "patient")
        over_at = 10_000
        await submit(world, http, "unlucky", settle=False)
        await world.until(world.settled, 700)
        assert (await record(http, "patient"))["status"] == "deployed"
        assert (await record(http, "unlucky"))["failure"]["cause"] == "The store is down."


@virtual
async def test_an_outage_during_the_check_is_not_held_against_the_model(models, monkeypatch):
    outages = [TransientError("The store is down.", "")] * 40

    complete = VirtualEngines.complete

    async def flaky(engines, url, body, name):
        if outages and body["prompt"] != [1]:
            raise outages.pop()
        return await complete(engines, url, body, name)

    monkeypatch.setattr(VirtualEngines, "complete", flaky)
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "m")
        assert (world.state.get("m").status, outages) == ("deployed", [])


@virtual
async def test_a_slow_store_is_not_held_against_the_model(models, monkeypatch):
    run_blocking = Process.run_blocking

    async def slowly(process, work):
        await asyncio.sleep(150 if process.service == "stress" else 0)
        return await run_blocking(process, work)

    monkeypatch.setattr(Process, "run_blocking", slowly)
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "m")
        assert world.state.get("m").status == "deployed"


@virtual
async def test_an_engine_that_dies_as_it_starts_gets_a_second_chance(models):
    async with open_world(models) as world, world.gateway() as http:

        def kill_the_first():
            for engine in world.engines.values():
                engine.dead, world.each_step = True, lambda: None

        world.each_step = kill_the_first
        await submit(world, http, "m")
        assert world.state.get("m").status == "deployed"
