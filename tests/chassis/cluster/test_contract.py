"""What both clusters must do, with real engines."""

import asyncio
import re
import shutil
from contextlib import aclosing
from types import SimpleNamespace

import pytest
from psutil import process_iter

from tests.support.kserve_controller import kserve_controller
from tiltyard_chassis.capacity.resource_names import deployment_name
from tiltyard_chassis.cluster import Deployment
from tiltyard_chassis.cluster.local import LocalCluster
from tiltyard_chassis.errors import TransientError
from tiltyard_chassis.inference.engine_client import EngineClient
from tiltyard_chassis.runtime.wiring import cluster_of, store_of
from tiltyard_chassis.settings import Settings
from tiltyard_deployer.supervision.probes import probe_readiness
from tiltyard_schemas import Allocated
from tiltyard_schemas.events.quantize import Artifact

ODD_ID = "9_Very.Long-" + "x" * 115 + "."


@pytest.fixture(params=["local", "kserve"])
def place(request, tmp_path):
    if request.param == "local":
        settings = Settings(home=tmp_path)
        yield settings
        LocalCluster(settings, store_of(settings)).stop_all()
        return
    api, s3 = request.getfixturevalue("kubernetes"), request.getfixturevalue("s3")
    namespace = api.new_namespace(f"{tmp_path.name.replace('_', '-')}{'n' * 40}"[:40])
    with kserve_controller(api, namespace, s3, tmp_path):
        yield Settings(
            home=tmp_path,
            cluster="kserve",
            store=s3.new_folder(),
            s3_endpoint_url=s3.endpoint,
            kserve_kubeconfig=api.kubeconfig(namespace),
        )


def prepare(settings, model):
    store = store_of(settings)
    for path in model.iterdir():
        store.write(f"one/model/{path.name}", path.read_bytes())
    fields = {"profile": "none", "architecture": "Llama", "num_parameters": 1, "size_bytes": 1}
    name = deployment_name("one", ODD_ID, "profiler")
    allocation = Allocated(
        deployment=name, role="profiler", hardware_class="cpu", context_length=64
    )
    deployment = Deployment("one", ODD_ID, Artifact(folder="one/model", **fields), allocation)
    return SimpleNamespace(cluster=cluster_of(settings, store), deployment=deployment, name=name)


def engine_processes(home):
    lines = {each.pid: " ".join(each.info["cmdline"] or ()) for each in process_iter(["cmdline"])}
    return {pid for pid, line in lines.items() if re.search(f"{home}.*--served-model-name", line)}


async def until(look):
    async with asyncio.timeout(60):
        while not (found := await look()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return found


async def test_a_deployment_answers_is_applied_once_and_is_seen_to_go(place, tiny_llama):
    it = prepare(place, tiny_llama)
    cluster, name, gateways = it.cluster, it.name, cluster_of(place, store_of(place))

    async def answers():
        try:
            url = await gateways.address(name)
            async with aclosing(EngineClient()) as engines:
                return url and (await probe_readiness(engines, url, name, classifies=False) or url)
        except TransientError:
            return None

    assert (await cluster.observe(name), await cluster.address(name)) == (None, None)
    await cluster.apply(it.deployment)
    url, before = await until(answers), engine_processes(place.home)
    await cluster.apply(it.deployment)
    allocation = it.deployment.allocation.model_copy(update={"version": 2, "max_replicas": 3})
    await cluster.apply(it.deployment._replace(allocation=allocation))
    await asyncio.sleep(0.5)
    assert await answers() == url
    (seen,) = await cluster_of(place, store_of(place)).deployments("one")
    assert (seen.name, seen.submission_id, seen.role, seen.version) == (name, ODD_ID, "profiler", 2)
    assert await cluster.deployments("another") == []

    async def replaced():
        now = engine_processes(place.home)
        return now and not now & before and await answers()

    assert engine_processes(place.home) == before
    await cluster.restart(it.deployment)
    await until(replaced)

    async def gone():
        return not await cluster.deployments("one")

    for _ in "12":
        await cluster.delete(name)
        await until(gone)
    assert not await answers()


async def test_failure_comes_with_the_engines_own_reason(place, tiny_llama, tmp_path):
    broken = shutil.copytree(tiny_llama, tmp_path / "broken")
    (broken / "model.safetensors").unlink()
    it = prepare(place, broken)
    await it.cluster.apply(it.deployment)

    async def failed():
        return (seen := await it.cluster.observe(it.name)).phase == "failed" and seen

    assert "safetensors" in (await until(failed)).reason
