"""An engine's adapters follow its submissions."""

import asyncio

import pytest

from tests.simulation.world import open_world
from tests.support.virtual import ok, record, submit, virtual
from tiltyard_schemas import Allocated


async def submit_adapters(world, http, *names, **spec):
    for name in names:
        await submit(world, http, name, model_repo=str(world.models / name), **spec)
    await world.until(lambda: all(e.terms.role == "serving" for e in world.engines.values()))
    return [world.state.get(name).artifact.name for name in names]


def loaded(world):
    return [replica.adapters for each in world.engines.values() for replica in each.replicas]


@virtual
async def test_adapters_join_their_bases_engine_and_return_with_every_replica(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "base")
        name = world.state.get("base").placement
        replicas = list(world.engines[name].replicas)
        both = set(await submit_adapters(world, http, "red", "blue"))
        assert (world.engines[name].replicas, loaded(world)) == (replicas, [both])
        profiled = {e.subject for e in world.of_type(Allocated) if e.data.role == "profiler"}
        assert profiled == {"base", "red"}

        ok(await http.post("/submissions/red/scale", json={"min_replicas": 2, "max_replicas": 2}))
        await world.until(lambda: loaded(world) == [both, both])
        world.engines[name].dead = True
        await world.until(lambda: world.state.get("blue").unhealthy)
        await world.until(lambda: not world.state.get("blue").unhealthy)
        assert all(e.adapters == both for e in world.engines[name].replicas if e.state == "ready")
        await world.until(lambda: loaded(world) == [both, both])


@virtual
async def test_torndown_waits_until_the_adapter_is_unloaded_and_says_why(models):
    async with open_world(models, retry_seconds=60) as world, world.gateway() as http:
        red, blue = await submit_adapters(world, http, "red", "blue")
        await world.stop("deployer")
        ok(await http.post("/submissions/red/teardown"))
        await asyncio.sleep(120)
        waiting = await record(http, "red")
        assert (waiting["status"], loaded(world)) == ("tearing_down", [{red, blue}])
        assert "deployer is running" in waiting["failure"]["remedy"]
        world.start("deployer")
        await world.until(lambda: world.state.get("red").torn_down)
        assert loaded(world) == [{blue}]
        assert not any(red in key for key in world.files)


@virtual
async def test_two_submissions_of_one_adapter_keep_it_until_both_are_gone(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "base", skip=["profile"])
        await submit(world, http, "a", "b", model_repo=str(models / "red"), skip=["profile"])
        for name, left in (("a", {world.state.get("b").artifact.name}), ("b", set())):
            ok(await http.post(f"/submissions/{name}/teardown"))
            await world.until(lambda name=name: world.state.get(name).torn_down)
            assert loaded(world) == [left]


@pytest.mark.parametrize("first", [True, False])
@virtual
async def test_an_adapter_that_does_not_load_fails_only_its_own_submission(models, first):
    async with open_world(models) as world, world.gateway() as http:
        world.refuses = lambda adapter: adapter.name.startswith("red")
        for name in ("red", "blue") if first else ("blue", "red"):
            await submit(world, http, name, model_repo=str(models / name), settle=False)
            await asyncio.sleep(0.5 if first else 30)
        await world.until(world.settled)
        failure = (await record(http, "red"))["failure"]
        assert failure["cause"] == "Its adapter did not load: It was refused."
        assert world.state.get("blue").status == "deployed"

        world.refuses = lambda adapter: False
        ok(await http.post("/submissions/red/retry"))
        await world.until(lambda: world.state.get("red").serving)
        assert world.state.get("red").placement == world.state.get("blue").placement


@pytest.mark.parametrize("dedicated", [False, True])
@virtual
async def test_an_adapter_that_no_longer_loads_makes_only_itself_unhealthy(models, dedicated):
    async with open_world(models) as world, world.gateway() as http:
        await submit_adapters(world, http, "red", "blue", dedicated=dedicated)
        red, blue = map(world.state.get, ("red", "blue"))
        assert len(world.engines) == 1 + dedicated
        world.refuses = lambda adapter: adapter.name.startswith("red")
        world.engines[red.deployed().deployment].dead = True
        await asyncio.sleep(300)
        assert (bool(red.unhealthy), blue.unhealthy) == (True, None)
        world.refuses = lambda adapter: False
        await world.until(lambda: not red.unhealthy, 900)


@virtual
async def test_a_new_deployer_unloads_an_adapter_that_nobody_wants(models):
    async with open_world(models) as world, world.gateway() as http:
        await submit(world, http, "base", skip=["profile"])
        (red,) = await submit_adapters(world, http, "red", skip=["profile"])
        (engine,) = world.engines.values()
        engine.dead = True
        await world.until(lambda: world.state.get("base").unhealthy)
        await world.stop("deployer")
        # The engine came back with its adapter, and the deployer died before it could say so.
        (engine,) = world.engines.values()
        engine.dead, engine.replicas[0].adapters = False, {red}
        ok(await http.post("/submissions/red/teardown"))
        await world.until(lambda: world.state.get("red").torn_down)
        world.start("deployer")
        await world.until(lambda: not world.state.get("base").unhealthy)
        await world.until(lambda: loaded(world) == [set()])
