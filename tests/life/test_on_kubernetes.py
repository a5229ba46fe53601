"""Kafka, S3 and the API server together, with the chart's own settings, roles and triggers.

Each service has the S3 policy that docs/deploy.md gives it.
"""

import asyncio
import time
from contextlib import contextmanager

import httpx
import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition

from tests.deploy.test_chart import named_metrics
from tests.support.adapters import plain_adapter
from tests.support.hub import SMOL_INSTRUCT
from tests.support.installation import BRIEF, cloud_event, eventually, installation, on_kafka
from tests.support.kserve_controller import engine_secret, kserve_controller
from tests.support.kserve_site import install_chart
from tests.support.local_hub import local_hub
from tests.support.s3 import keys_of
from tests.support.vllm import vllm_python
from tiltyard.services import PORTS
from tiltyard_chassis.bus.consumer_groups import lags
from tiltyard_schemas import Quantized, StageInterrupted, TeardownBlocked, Topic

GPUS = {"gpu": "Pretend GPU", "memory_gb": 48, "price_per_gpu_hour": 2, "serving_gpus": 4}
SPEC = {
    "model_repo": SMOL_INSTRUCT,
    # vLLM's CPU build loads no adapters for w8a8.
    "profile": "none",
    "use_chat_template": True,
    "generation_params": {"max_input_tokens": 64, "max_output_tokens": 12, "temperature": 0},
}


@contextmanager
def charted(home, kafka, s3, api, namespace, store, **settings):
    """An installation whose settings are those of the chart's containers."""
    prefix = on_kafka(kafka)["topic_prefix"]
    hardware = {"l40s": None, "pretend": GPUS}
    values = {
        "image": "tiltyard",
        "tokensSecret": "tokens",
        "kafka": {"brokers": kafka.address, "topicPrefix": prefix},
        "s3": {"store": store, "endpoint": s3.endpoint, "engineSecret": "read-keys"},
        "settings": BRIEF | {"hardware": hardware, "retry_seconds": 30} | settings,
    }
    api.apply(engine_secret("read-keys"), namespace)
    manifests, given = install_chart(api, namespace, values)
    with installation(home, start=False, **given) as site:
        site.manifests = manifests
        for name in PORTS:
            site.own_keys[name] = keys_of(name)
            site.own_settings[name] = {
                "kserve_kubeconfig": api.kubeconfig(namespace, f"yard-{name}")
            }
        yield site


def keda_lag(site, service):
    """As KEDA reckons it, from the names in the ScaledObject."""

    async def lag(trigger):
        options = {"bootstrap_servers": trigger["bootstrapServers"], "enable_auto_commit": False}
        async with AIOKafkaConsumer(**options, group_id=trigger["consumerGroup"]) as consumer:
            topic = trigger["topic"]
            count = 1 if topic.endswith(Topic.CONTROL) else 3
            ends = await consumer.end_offsets([TopicPartition(topic, n) for n in range(count)])
            return sum([end - (await consumer.committed(each) or 0) for each, end in ends.items()])

    triggers = site.manifests["ScaledObject", f"yard-{service}"]["spec"]["triggers"]
    return [asyncio.run(lag(trigger["metadata"])) for trigger in triggers]


def running(site, name, stage):
    record = site.client.status(name)
    assert record.status != "failed", record.failure
    return any((e.stage, e.state) == (stage, "running") for e in record.stages)


@pytest.mark.timeout(1200)
def test_a_real_models_life(kafka, s3, kubernetes, smol_instruct, tmp_path):
    namespace, store = kubernetes.new_namespace(), s3.new_folder()
    place = (kafka, s3, kubernetes, namespace, store)
    vllm_python()
    with (
        kserve_controller(kubernetes, namespace, s3, tmp_path) as controller,
        # On a busy machine SeaweedFS drops large uploads, and the quantizer has to resume them.
        charted(tmp_path / "first", *place, retry_seconds=300) as site,
    ):
        controller.images.on_vllm = lambda each: (
            each["metadata"]["labels"]["tiltyard/role"] == "serving"
        )
        come_to_serve(site)
        controller.images.on_vllm = lambda each: False
        serve_an_adapter(site, controller, smol_instruct)

        def resources():
            services = kubernetes.services(namespace)
            return [(e["metadata"]["uid"], e["metadata"]["generation"]) for e in services], s3.keys(
                store
            )

        eventually(lambda: len(kubernetes.services(namespace)) == 1)
        before = resources()
        with charted(tmp_path / "second", *place) as second:
            second.start()
            second.deploy("smol", "rival")
            second.client.vote(second.client.battle("Hello").battle_id, "a")
            kafka.console_produce(f"{second.settings.topic_prefix}battles", ["junk"], keyed=False)
            eventually(lambda: named_metrics() <= exported(second))
            for name in ("smol", "rival"):
                second.client.teardown(name)
                second.wait(name, "torndown")
        replay_everything(site, kafka)
        assert resources() == before
        tear_down_through_obstacles(site, kubernetes, namespace, controller, lambda: s3.keys(store))


def come_to_serve(site):
    site.command("create-topics")
    assert [keda_lag(site, name) for name in ("quantizer", "stress", "scorer")] == [
        [0, 0, 0],
        [0],
        [0, 0, 0],
    ]
    site.start("gateway", "deployer", "reaper")
    site.client.submit(SPEC, "smol")
    assert keda_lag(site, "quantizer")[:2] == [1, 0]
    site.start("quantizer", "stress", "scorer")
    for service, stage in (("stress", "check"), ("scorer", "safety")):
        eventually(lambda stage=stage: running(site, "smol", stage), 600)
        assert keda_lag(site, service)[0] == 1
    record = site.wait("smol")
    assert (record.gpu_counts, record.gpu_hours > 0) == ({"Pretend GPU": 1}, True)
    assert "Paris" in site.client.chat("smol", "What is the capital of France?").model_output
    for service in ("quantizer", "stress", "scorer"):
        eventually(lambda service=service: not any(keda_lag(site, service)))


def serve_an_adapter(site, controller, base):
    def says(name):
        return site.client.chat(name, "Tell me a story.").model_output

    def loaded():
        cards = httpx.get(f"{pod.url}/v1/models", trust_env=False).json()["data"]
        return [card["id"] for card in cards if card["parent"]]

    first, before = site.client.status("smol"), says("smol")
    (pod,) = controller.endpoints(first.deployment)
    folder = plain_adapter(base, site.models / "tuned", strength=0.03)
    spec = {"model_repo": str(folder), "base_model": SMOL_INSTRUCT, "skip": ["profile", "safety"]}
    site.client.submit(SPEC | spec, "tuned")
    assert site.wait("tuned", "deployed").deployment == first.deployment
    assert says("tuned") != before == says("smol")
    assert (len(loaded()), pod.engine.runs) == (1, 1)
    site.client.teardown("tuned")
    site.wait("tuned", "torndown")
    assert (loaded(), says("smol")) == ([], before)


def exported(site):
    lines = "".join(site.get(name, "/metrics").text for name in PORTS).splitlines()
    return {line.replace("{", " ").split()[0] for line in lines}


def replay_everything(site, kafka):
    def ends():
        return site.on_bus(lambda bus: bus.end_offsets(list(Topic)))

    def idle():
        return not any(each.lag for each in site.on_bus(lags))

    prefix = site.settings.topic_prefix
    site.client.submit({"model_repo": str(site.models / "missing")}, "failed")
    vote = cloud_event("BattleJudged", "b", model_a="smol", model_b="failed", winner="tie")
    site.stop("scorer")
    kafka.console_produce(f"{prefix}battles", [vote, vote, vote, "junk"], False, round_robin=True)
    assert keda_lag(site, "scorer") == [0, 0, 4]
    site.start("scorer")
    eventually(lambda: site.client.status("smol").num_battles == 1 and idle())
    time.sleep(2)
    site.stop()
    before = ends()
    moves = site.command("replay", "all", "--json")
    assert len({each["group"] for each in moves}) == 6
    site.start()
    eventually(idle)
    time.sleep(2 * site.settings.sweep_seconds)
    assert ends() == before


def tear_down_through_obstacles(site, api, namespace, controller, keys):
    role = site.manifests["Role", "yard-reaper"]
    api.apply(
        role | {"rules": [each | {"verbs": ["get", "list"]} for each in role["rules"]]}, namespace
    )
    time.sleep(1)
    site.client.teardown("smol")
    failure = eventually(lambda: site.client.status("smol").failure)
    assert ("403" in failure.cause, "verb delete" in failure.remedy) == (True, True)
    time.sleep(3 * site.settings.sweep_seconds)
    assert site.client.status("smol").status == "tearing_down"
    assert sum(isinstance(e.data, TeardownBlocked) for e in site.events(Topic.RESULTS)) == 1
    assert site.metric("reaper", 'tiltyard_alerts_total{kind="teardown"}') == 1

    controller.lingers = True
    api.apply(role, namespace)
    eventually(lambda: "deletionTimestamp" in api.services(namespace)[0]["metadata"])
    time.sleep(2 * site.settings.sweep_seconds)
    assert site.client.status("smol").status == "tearing_down"
    assert site.client.overview().pools[0].in_use == 1
    controller.lingers = False
    site.wait("smol", "torndown")
    assert (api.services(namespace), keys()) == ([], [])


def test_two_quantizers_share_a_backlog_and_one_finishes_it(
    kafka, s3, tiny_llama, tmp_path, monkeypatch
):
    settings = on_kafka(kafka) | {"store": s3.new_folder(), "s3_endpoint_url": s3.endpoint}
    names, jobs = [f"m{n}" for n in range(8)], 'tiltyard_jobs{stage="quantize",state="running"}'
    with (
        local_hub(tiny_llama, bytes_per_second=1e6) as hub,
        installation(tmp_path, start=False, **settings) as site,
    ):
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        site.start("gateway", "quantizer", "quantizer-2")
        time.sleep(3)
        for name in names:
            site.client.submit(f"tests/{name}", name)
        eventually(lambda: site.metric("quantizer", jobs) == site.metric("quantizer-2", jobs) == 1)
        assert site.stop("quantizer-2") == [0]
        eventually(lambda: all(each.artifact for each in site.client.submissions()))
        assert any(isinstance(each.data, StageInterrupted) for each in site.events(Topic.RESULTS))
        for event in site.events(Topic.QUANTIZED):
            assert isinstance(event.data, Quantized)
            assert len(s3.keys(f"{settings['store']}/{event.data.artifact.folder}/")) == 5
