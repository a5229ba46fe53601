import asyncio
import json
from types import SimpleNamespace

import pytest

from tests.deploy.test_chart import LEAST
from tests.support.kserve_site import deployment
from tests.support.kubernetes import render_chart
from tiltyard.operations.doctor import run_checks
from tiltyard_chassis.cluster import Deployment
from tiltyard_chassis.cluster.kserve import KServeCluster
from tiltyard_chassis.cluster.kserve_api import KubernetesApi
from tiltyard_chassis.errors import PermanentError, TransientError
from tiltyard_chassis.settings import Settings
from tiltyard_schemas import Allocated
from tiltyard_schemas.events.quantize import Artifact

L40S = {"gpu": "NVIDIA L40S", "memory_gb": 48, "node_selector": {"pool": "l40s"}}
ARTIFACT = Artifact(folder="i/m", profile="fp8", architecture="A", num_parameters=1, size_bytes=1)
TERMS = Allocated(deployment="m", hardware_class="l40s", gpu="L40S", gpus=2, context_length=1088)
DEPLOYMENT = Deployment("i", "m", ARTIFACT, TERMS)


def settings_for(api, namespace, account=None, **rest):
    kubeconfig = api.kubeconfig(namespace, account)
    return Settings(
        cluster="kserve",
        store="s3://b/f",
        kserve_kubeconfig=kubeconfig,
        hardware={"l40s": L40S},
        **rest,
    )


async def test_the_manifest_takes_the_class_and_the_overlay(kubernetes):
    namespace = kubernetes.new_namespace()
    container = {"name": "kserve-container", "env": [{"name": "EXTRA", "value": "1"}]}
    overlay = {"spec": {"predictor": {"priorityClassName": "high", "containers": [container]}}}
    await KServeCluster(settings_for(kubernetes, namespace, kserve_overlay=overlay)).apply(
        DEPLOYMENT
    )
    predictor = kubernetes.services(namespace)[0]["spec"]["predictor"]
    (container,) = predictor["containers"]
    assert (predictor["nodeSelector"], predictor["priorityClassName"]) == ({"pool": "l40s"}, "high")
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "2"
    assert "--max-model-len 1088 --tensor-parallel-size 2" in " ".join(container["args"])
    variables = {each["name"]: each["value"] for each in container["env"]}
    assert (variables["STORAGE_URI"], variables["EXTRA"]) == ("s3://b/f/i/m/", "1")


async def test_a_misspelt_overlay_is_refused_by_name(kubernetes):
    overlay = {"spec": {"predictor": {"nodeSelecter": {}}}}
    settings = settings_for(kubernetes, kubernetes.new_namespace(), kserve_overlay=overlay)
    with pytest.raises(PermanentError, match=r"nodeSelecter.*kserve_overlay"):
        await KServeCluster(settings).apply(DEPLOYMENT)


async def test_a_deployment_is_observed_until_its_pods_are_gone(yard):
    yard.script("good")
    yard.controller.kubelet.ending_seconds = 600
    await yard.cluster.apply(deployment(image="good"))
    await yard.pods(len)
    reaper = yard.cluster_of("reaper")
    await reaper.delete("m")
    await yard.observed(lambda seen: seen.phase == "deleting" and "its pod" in str(seen.reason))
    assert [(e.phase, e.submission_id) for e in await reaper.deployments("i")] == [
        ("deleting", "m")
    ]
    yard.controller.kubelet.ending_seconds = 0
    await yard.pods(lambda pods: not pods)
    await asyncio.sleep(0.5)
    assert await reaper.deployments("i") == []


async def test_doctor_names_each_missing_permission(kubernetes, s3, tmp_path):
    namespace = kubernetes.new_namespace()
    kubernetes.apply(
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "a"}}, namespace
    )
    settings = settings_for(kubernetes, namespace, "a", home=tmp_path, s3_endpoint_url=s3.endpoint)
    _, store, cluster, _ = await run_checks(settings.model_copy(update={"store": s3.new_folder()}))
    assert (store.ok, cluster.ok) == (True, False)
    assert "delete inferenceservices, list pods" in cluster.detail


@pytest.mark.parametrize(("name", "ok"), [("reaper", True), ("deployer", True), ("gateway", False)])
async def test_doctor_accepts_the_charts_two_controllers(kubernetes, s3, tmp_path, name, ok):
    namespace = kubernetes.new_namespace()
    for manifest in render_chart(namespace, LEAST):
        if manifest["kind"] in ("ServiceAccount", "Role", "RoleBinding"):
            kubernetes.apply(manifest, namespace)
    given = {"s3_endpoint_url": s3.endpoint, "kserve_keda": True, "kserve_sidecar_image": "i"}
    settings = settings_for(kubernetes, namespace, f"yard-{name}", home=tmp_path, **given)
    _, _, cluster, _ = await run_checks(settings.model_copy(update={"store": s3.new_folder()}))
    assert cluster.ok == ok, cluster.detail
    assert (f"the {name} needs" in cluster.detail) == ok


@pytest.mark.parametrize(
    ("account", "refusals", "error"),
    [(None, 1, TransientError), (None, 2, TransientError), ("a", 0, PermanentError)],
)
def test_a_403_is_final_only_if_the_server_knows_the_roles(kubernetes, account, refusals, error):
    namespace = kubernetes.new_namespace()
    stranger = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "a"}}
    kubernetes.apply(stranger, namespace)
    api = KubernetesApi(settings_for(kubernetes, namespace, account))
    body = json.dumps({"message": 'forbidden: User "b" cannot delete resource'}).encode()
    starting = [SimpleNamespace(status=403, reason="Forbidden", data=body, headers={})] * refusals
    pool = api._client.rest_client.pool_manager
    request = pool.request
    pool.request = lambda *given, **more: starting.pop() if starting else request(*given, **more)
    with pytest.raises(error, match="HTTP 403"):
        api.delete("m")
    assert not starting
