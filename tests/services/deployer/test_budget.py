import asyncio

import pytest

from tests.simulation.outside import MemoryCluster
from tests.simulation.world import open_world
from tests.support.virtual import UNSHARED, ok, record, submit, virtual
from tiltyard_chassis.errors import TransientError

ONE_GPU = {"gpu": {"gpu": "Sim", "memory_gb": 80, "serving_gpus": 1}}


@virtual
async def test_a_waiting_submission_says_who_has_the_gpus(models):
    async with open_world(models, hardware=ONE_GPU, **UNSHARED) as world, world.gateway() as http:
        await submit(world, http, "old")
        await submit(world, http, "new", settle=False)
        await asyncio.sleep(30)
        waits_for = (await record(http, "new"))["stages"][-1]["waits_for"]
        assert waits_for == "a GPU: the serving pool of gpu has 1, in use by old"


@virtual
async def test_a_repair_that_lands_after_its_teardown_still_takes_its_gpu(models, monkeypatch):
    apply, on_its_way = MemoryCluster.apply, asyncio.Event()

    async def slow(cluster, deployment):
        if deployment.submission_id == "old":
            on_its_way.set()
            await asyncio.sleep(20)
        await apply(cluster, deployment)

    async with open_world(models, hardware=ONE_GPU, **UNSHARED) as world, world.gateway() as http:
        await submit(world, http, "old")
        await submit(world, http, "new", settle=False)
        monkeypatch.setattr(MemoryCluster, "apply", slow)
        world.engines[world.state.get("old").deployed().deployment].dead = True
        await on_its_way.wait()
        ok(await http.post("/submissions/old/teardown"))
        seen = set()
        for _ in range(300):
            await asyncio.sleep(1)
            serving = (e for e in world.engines.values() if e.terms.role == "serving")
            seen.add(tuple(each.submission_id for each in serving))
        assert seen == {(), ("old",), ("new",)}
        assert (await record(http, "new"))["status"] == "deployed"


@pytest.mark.parametrize("then", ["teardown", "another deployer"])
@virtual
async def test_a_scale_down_that_the_cluster_never_got_frees_no_gpu(models, monkeypatch, then):
    apply, observe = MemoryCluster.apply, MemoryCluster.observe

    async def deaf(cluster, deployment):
        if deployment.submission_id == "old":
            raise TransientError("The cluster does not answer.", "")
        await apply(cluster, deployment)

    async def slow(cluster, name):
        await asyncio.sleep(2)
        return await observe(cluster, name)

    def scale(replicas):
        body = {"min_replicas": replicas, "max_replicas": replicas}
        return http.post("/submissions/old/scale", json=body)

    def serving():
        return sum(e.gpus for e in world.engines.values() if e.terms.role == "serving")

    three = {"gpu": ONE_GPU["gpu"] | {"serving_gpus": 3}}
    async with open_world(models, hardware=three, **UNSHARED) as world, world.gateway() as http:
        await submit(world, http, "old", skip=["profile"])
        ok(await scale(3))
        await world.until(lambda: serving() == 3)
        monkeypatch.setattr(MemoryCluster, "apply", deaf)
        monkeypatch.setattr(MemoryCluster, "observe", slow)
        await submit(world, http, "new", skip=["profile"], settle=False)
        ok(await scale(2))
        await asyncio.sleep(10)
        if then == "teardown":
            await world.stop("reaper")
            ok(await http.post("/submissions/old/teardown"))
        else:
            ok(await http.post("/submissions/old/redeploy"))
            await asyncio.sleep(10)
            await world.stop("deployer")
            world.start("deployer")
        await asyncio.sleep(60)
        assert serving() == 3

        monkeypatch.undo()
        world.start("reaper")
        await world.until(lambda: world.state.get("new").serving)
