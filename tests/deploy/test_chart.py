import json
import os
import re
import subprocess
from importlib import import_module

import pytest
import yaml
from prometheus_client import REGISTRY

from tests.support.environments import ROOT
from tests.support.kubernetes import render_chart
from tests.support.programs import program, promtool
from tiltyard.services import PORTS
from tiltyard_chassis.settings import Settings

FILES = ROOT / "deploy/chart/files"
LEAST = {
    "image": "i",
    "kafka": {"brokers": "k:9092"},
    "s3": {"store": "s3://b"},
    "tokensSecret": "t",
}
GPT = {"url": "https://api.invalid/v1", "model": "gpt"}
MOST = LEAST | {
    "kafka": {"brokers": "k:9093,l:9093", "tls": True, "caSecret": "ca", "saslSecret": "sasl"},
    "s3": {"store": "s3://b", "secret": "s3", "engineSecret": "engine", "region": "eu-west-1"},
    "hubSecret": "hub",
    "settings": {
        "endpoints": {"gpt": GPT, "open": GPT},
        "webhooks": {"ci": {"url": "https://ci.invalid"}, "chat": {"format": "slack"}},
    },
    "webhookSecrets": {"ci": "signing", "chat": "slack"},
    "endpointSecrets": {"gpt": "openai"},
    "monitoring": {"dashboard": True},
    "networkPolicy": {
        "alsoFrom": [{"namespaceSelector": {}}],
        "webhookEgress": [{"ports": [{"port": 443}]}],
    },
    "services": {"quantizer": {"image": "cuda", "env": [{"name": "A", "value": "b"}]}},
}


@pytest.mark.parametrize("values", [LEAST, MOST, LEAST | {"keda": {"enabled": False}}])
def test_the_chart_passes_strict_validation_and_the_restricted_policy(kubernetes, values):
    namespace = kubernetes.new_namespace()
    label = {"pod-security.kubernetes.io/enforce": "restricted"}
    kubernetes.merge(f"/api/v1/namespaces/{namespace}", {"metadata": {"labels": label}})
    manifests = render_chart(namespace, values)
    for manifest in manifests:
        kubernetes.apply(manifest, namespace)
        if template := manifest.get("spec", {}).get("template"):
            pod = {"apiVersion": "v1", "kind": "Pod", "spec": template["spec"]}
            kubernetes.apply(pod | {"metadata": {"name": manifest["metadata"]["name"]}}, namespace)
    deployments = {each["metadata"]["name"] for each in manifests if each["kind"] == "Deployment"}
    assert deployments == {f"yard-{name}" for name in PORTS}
    with pytest.raises(AssertionError, match="replicaz"):
        kubernetes.apply(manifests[-2] | {"replicaz": 1}, namespace)


def test_the_chart_refuses_a_secret_in_its_values_and_a_gateway_without_tokens():
    with pytest.raises(ValueError, match="is a secret"):
        render_chart("n", LEAST | {"settings": {"kafka_password": "p"}})
    with pytest.raises(ValueError, match="Set tokensSecret"):
        render_chart("n", LEAST | {"tokensSecret": ""})


def test_an_endpoints_key_comes_from_a_secret_and_the_quantizer_gets_none():
    deployments = [each for each in render_chart("n", MOST) if each["kind"] == "Deployment"]
    for deployment in deployments:
        pod = deployment["spec"]["template"]["spec"]
        container = pod["containers"][0]
        (value,) = (e["value"] for e in container["env"] if e["name"] == "TILTYARD_ENDPOINTS")
        endpoints = Settings(endpoints=json.loads(value)).endpoints
        assert endpoints["open"].api_key_file is None
        folders = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}
        files = {
            f"{folders[volume['name']]}/{item['path']}": (source["secret"]["name"], item["key"])
            for volume in pod["volumes"]
            if volume["name"] == "endpoint-keys"
            for source in volume["projected"]["sources"]
            for item in source["secret"]["items"]
        }
        expected = {str(endpoints["gpt"].api_key_file): ("openai", "api_key")}
        assert files == ({} if container["name"] == "quantizer" else expected)
    with pytest.raises(ValueError, match=r"gpt\.api_key is a secret"):
        render_chart("n", LEAST | {"settings": {"endpoints": {"gpt": GPT | {"api_key": "k"}}}})
    with pytest.raises(ValueError, match=r"names gtp, which is not in settings\.endpoints"):
        render_chart("n", MOST | {"endpointSecrets": {"gtp": "openai"}})


def test_webhooks_come_from_secrets_that_only_the_reaper_gets():
    rendered = render_chart("n", MOST)
    pods = [each["spec"]["template"]["spec"] for each in rendered if each["kind"] == "Deployment"]
    (pod,) = (each for each in pods if "webhooks" in (e["name"] for e in each["volumes"]))
    (container,) = pod["containers"]
    (value,) = (e["value"] for e in container["env"] if e["name"] == "TILTYARD_WEBHOOKS")
    ci, chat = map(Settings(webhooks=json.loads(value)).webhooks.get, ("ci", "chat"))
    (folder,) = (e["mountPath"] for e in container["volumeMounts"] if e["name"] == "webhooks")
    (volume,) = (each for each in pod["volumes"] if each["name"] == "webhooks")
    files = {
        f"{folder}/{item['path']}": (source["secret"]["name"], item["key"])
        for source in volume["projected"]["sources"]
        for item in source["secret"]["items"]
    }
    assert (container["name"], ci.url_file, chat.secret_file) == ("reaper", None, None)
    assert files[str(ci.secret_file)] == ("signing", "secret")
    assert files[str(chat.url_file)] == ("slack", "url")
    for webhook, message in [
        ({"url": "https://hooks.invalid/T0/B0/x", "format": "slack"}, "holds a secret"),
        ({"secret": "whsec_x"}, "holds a secret"),
        ({"url": "https://ci.invalid"}, "needs a Secret"),
    ]:
        with pytest.raises(ValueError, match=message):
            render_chart("n", LEAST | {"settings": {"webhooks": {"ci": webhook}}})


L40S = {"gpu": "NVIDIA L40S", "memory_gb": 48, "serving_gpus": 8, "profiling_gpus": 2}
T4 = {"gpu": "T4", "memory_gb": 16}


@pytest.mark.parametrize(
    ("given", "classes"),
    [
        ({}, {"l40s": L40S}),
        ({"t4": T4}, {"t4": T4}),
        ({"l40s": None, "t4": T4}, {"t4": T4}),
        ({"l40s": {"profiling_gpus": 0}}, {"l40s": L40S | {"profiling_gpus": 0}}),
    ],
)
def test_the_default_hardware_class_is_not_added_to_the_users(given, classes):
    rendered = render_chart("n", LEAST | {"settings": {"hardware": given}})
    pod = next(each for each in rendered if each["kind"] == "Deployment")["spec"]["template"]
    variables = {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}
    assert json.loads(variables["TILTYARD_HARDWARE"]) == classes


def test_the_alert_rules_pass_their_unit_tests():
    cases = ROOT / "tests/deploy/alert_cases.yaml"
    done = subprocess.run([promtool(), "test", "rules", cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rendered = render_chart("n", LEAST | {"monitoring": {"operator": True}})
    (rules,) = (each["spec"] for each in rendered if each["kind"] == "PrometheusRule")
    names = {rule["alert"] for rule in rules["groups"][0]["rules"]}
    assert names == set(re.findall(r"alertname: (\w+)", cases.read_text()))
    assert names == set(re.findall(r"### (Tiltyard\w+)", (ROOT / "docs/operate.md").read_text()))


def named_metrics():
    return set(re.findall(r"\btiltyard_\w+", "".join(each.read_text() for each in FILES.iterdir())))


def test_the_dashboards_queries_parse_and_every_metric_is_declared(tmp_path):
    """`test_on_kubernetes.py` finds them in what the running services export."""
    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    rules = [{"record": "r", "expr": e["expr"]} for panel in panels for e in panel["targets"]]
    (tmp_path / "rules").write_text(yaml.safe_dump({"groups": [{"name": "g", "rules": rules}]}))
    subprocess.run([promtool(), "check", "rules", tmp_path / "rules"], check=True)
    for name in PORTS:
        import_module(f"tiltyard_{name}.service")
    declared = {family.name for family in REGISTRY.collect()}
    assert {re.sub("_(total|count|sum|bucket)$", "", name) for name in named_metrics()} <= declared


def test_the_compose_file_is_valid_and_publishes_only_on_loopback():
    command = [
        program("docker-compose"),
        "-f",
        ROOT / "deploy/compose.yaml",
        "config",
        "--format=json",
    ]
    config = json.loads(
        subprocess.check_output(command, env=os.environ | {"TILTYARD_TOKEN": "t" * 16})
    )
    ports = [port for service in config["services"].values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert json.loads(config["services"]["tiltyard"]["environment"]["TILTYARD_TOKENS"])
