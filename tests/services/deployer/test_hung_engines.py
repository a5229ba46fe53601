"""An engine that takes requests, and answers none."""

import asyncio

from tests.simulation.outside import MemoryCluster
from tests.simulation.world import open_world
from tests.support.virtual import ok, record, submit, virtual
from tiltyard_chassis.errors import TransientError
from tiltyard_schemas import HealthChanged

HELLO = {"chat_history": [{"sender": "User", "message": "Hello"}]}


async def two_replicas(world, http):
    await submit(world, http, "m")
    ok(await http.post("/submissions/m/scale", json={"min_replicas": 2, "max_replicas": 2}))
    await asyncio.sleep(40)
    return world.engines[world.state.get("m").deployed().deployment]


@virtual
async def test_a_hung_replica_gets_no_requests_and_is_replaced_beside_its_sibling(models):
    async with open_world(models) as world, world.gateway() as http:
        engine = await two_replicas(world, http)
        sibling, hung = engine.replicas
        hung.hung = True
        await asyncio.sleep(21)
        answers = [await http.post("/submissions/m/chat", json=HELLO) for _ in range(8)]
        assert [each.status_code for each in answers] == [200] * 8
        await asyncio.sleep(90)
        assert (sibling in engine.replicas, hung in engine.replicas) == (True, False)
        assert [each.state for each in engine.replicas] == ["ready", "ready"]
        assert not world.of_type(HealthChanged)


@virtual
async def test_a_new_replica_that_hangs_before_its_first_answer_is_replaced(models):
    async with open_world(models) as world, world.gateway() as http:
        engine = await two_replicas(world, http)
        new = engine.replicas[1]
        new.hung, new.state = True, "starting"
        await asyncio.sleep(120)
        assert new not in engine.replicas


@virtual
async def test_a_replica_that_only_paused_is_kept(models):
    async with open_world(models) as world, world.gateway() as http:
        engine = await two_replicas(world, http)
        paused = engine.replicas[0]
        paused.hung = True
        await world.until(lambda: paused.state == "silent", 30)
        paused.hung = False
        await asyncio.sleep(90)
        assert (engine.replicas[0] is paused, paused.state) == (True, "ready")


@virtual
async def test_a_deployment_whose_replicas_all_hang_is_unhealthy_until_its_restart(models):
    async with open_world(models) as world, world.gateway() as http:
        for replica in (await two_replicas(world, http)).replicas:
            replica.hung = True
        await asyncio.sleep(120)
        assert [each.data.healthy for each in world.of_type(HealthChanged)] == [False, True]


@virtual
async def test_an_engine_that_hangs_as_it_starts_gets_a_second_start(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "m", settle=False)
        while not world.engines:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        next(iter(world.engines.values())).replicas[0].hung = True
        await asyncio.sleep(300)
        assert (await record(http, "m"))["status"] == "deployed"


@virtual
async def test_a_hung_profiler_is_replaced_and_not_taken_for_a_slow_model(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "m", settle=False)
        while not world.state.get("m").deployed("profiler"):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        world.engines[world.state.get("m").deployed("profiler").deployment].replicas[0].hung = True
        await world.until(world.settled)
        assert [each["failure"] for each in (await record(http, "m"))["stages"]] == [None] * 6


@virtual
async def test_a_cluster_that_cannot_show_a_removed_deployment_delays_no_other(models, monkeypatch):
    observe = MemoryCluster.observe

    async def failing(cluster, name):
        if name.startswith("old"):
            raise TransientError("The API server did not answer.", "Try again.")
        return await observe(cluster, name)

    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "old")
        monkeypatch.setattr(MemoryCluster, "observe", failing)
        ok(await http.post("/submissions/old/teardown"))
        await world.until(lambda: world.state.get("old").torn_down)
        await submit(world, http, "new", settle=False)
        await asyncio.sleep(60)
        assert (await record(http, "new"))["status"] == "deployed"


@virtual
async def test_a_scale_does_not_hide_that_the_only_replica_has_hung(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "m")
        name = world.state.get("m").deployed().deployment
        world.engines[name].replicas[0].hung = True
        ok(await http.post("/submissions/m/scale", json={"min_replicas": 2, "max_replicas": 2}))
        await asyncio.sleep(90)
        assert [each.hung for each in world.engines[name].replicas] == [False, False]
        ok(await http.post("/submissions/m/chat", json=HELLO))


@virtual
async def test_a_hang_that_ends_in_the_checks_last_round_is_not_blamed_on_the_model(models):
    async with open_world(models) as world, world.gateway() as http:
        await world.stop("stress")
        await submit(world, http, "m", skip=["profile"], settle=False)
        await world.until(lambda: world.state.get("m") and world.state.get("m").deployed())
        await world.stop("deployer")
        (replica,) = world.engines[world.state.get("m").deployed().deployment].replicas
        replica.hung, before, settings = True, replica.requests, world.settings
        world.start("stress")
        last = before + settings.check_rounds * settings.check_requests
        await world.until(lambda: replica.requests >= last)
        replica.hung = False
        await world.until(world.settled)
        assert (await record(http, "m"))["status"] == "deployed"
