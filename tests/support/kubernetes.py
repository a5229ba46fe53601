"""A real Kubernetes API server with RBAC and the KServe and KEDA resources, and the chart."""

import json
import ssl
import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from functools import cache

import httpx
import pytest
import trustme
import yaml

from tests.support.environments import ROOT
from tests.support.installation import eventually
from tests.support.kafka import free_ports
from tests.support.programs import program, running

ADMIN = "admin-test-token"
SERVICES = "/apis/serving.kserve.io/v1beta1/namespaces/{}/inferenceservices"


def render_chart(namespace, values):
    command = [program("helm"), "template", "yard", ROOT / "deploy/chart", "-n", namespace, "-f-"]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stderr)
    return [each for each in yaml.safe_load_all(done.stdout) if each]


class ApiServer:
    def __init__(self, folder, url):
        self.folder, self.url = folder, url
        self.http = httpx.Client(
            base_url=url,
            verify=ssl.create_default_context(cafile=folder / "ca.pem"),
            headers={"Authorization": f"Bearer {ADMIN}"},
            trust_env=False,
            timeout=60,
        )

    def call(self, method, path, body=None, kind="json", **query):
        headers = {"Content-Type": f"application/{kind}"}
        content = None if body is None else json.dumps(body)
        answer = self.http.request(method, path, content=content, headers=headers, params=query)
        assert answer.is_success, answer.text[:2000]
        return answer.json()

    def apply(self, manifest, namespace=None):
        """Server-side, and refusing any field that the kind does not have."""
        version, kind = manifest["apiVersion"], manifest["kind"].lower()
        plural = f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}s"
        path = f"/{'api' if version == 'v1' else 'apis'}/{version}"
        path += f"/namespaces/{namespace}" * bool(namespace)
        path += f"/{plural}/{manifest['metadata']['name']}"
        strictly = {"fieldManager": "tests", "fieldValidation": "Strict", "force": "true"}
        return self.call("PATCH", path, manifest, "apply-patch+yaml", **strictly)

    def merge(self, path, changes):
        return self.call("PATCH", path, changes, "merge-patch+json")

    def new_namespace(self, name=None):
        name = name or f"n{uuid.uuid4().hex[:8]}"
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
        return name

    def services(self, namespace):
        return self.call("GET", SERVICES.format(namespace))["items"]

    def kubeconfig(self, namespace, account=None):
        """The administrator's, or a service account's."""
        token = ADMIN
        if account:
            path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
            token = self.call("POST", path, {"spec": {}})["status"]["token"]
        cluster = {"server": self.url, "certificate-authority": str(self.folder / "ca.pem")}
        config = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [
                {"name": "x", "context": {"cluster": "c", "user": "u", "namespace": namespace}}
            ],
            "current-context": "x",
        }
        (path := self.folder / f"{namespace}-{account}.json").write_text(json.dumps(config))
        return path


@contextmanager
def api_server(folder, crds):
    client_port, peer_port, port = free_ports(3)
    authority, etcd = trustme.CA(), f"http://127.0.0.1:{client_port}"
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(key := folder / "key.pem")
    (folder / "tokens.csv").write_text(f"{ADMIN},admin,1,system:masters\n")
    server = ApiServer(folder, f"https://127.0.0.1:{port}")
    store = [
        *(program("etcd"), "--data-dir", folder / "etcd", "--listen-client-urls", etcd),
        *("--advertise-client-urls", etcd, "--listen-peer-urls", f"http://127.0.0.1:{peer_port}"),
    ]
    api = [
        *(program("kube-apiserver"), f"--etcd-servers={etcd}", f"--secure-port={port}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--authorization-mode=RBAC"),
        *(f"--tls-cert-file={folder}/cert.pem", f"--tls-private-key-file={key}"),
        *("--endpoint-reconciler-type=none", f"--token-auth-file={folder}/tokens.csv"),
        *(f"--service-account-issuer={server.url}", f"--service-account-key-file={key}"),
        *(
            f"--service-account-signing-key-file={key}",
            "--disable-admission-plugins=ServiceAccount",
        ),
    ]

    def answers():
        try:
            return server.http.get("/readyz").is_success
        except httpx.HTTPError:
            return False

    def restart():
        serving.close()
        serving.enter_context(running(api, folder / "api.log", answers))

    @cache
    def start_control_plane():
        """Starts the scheduler, and the controllers that make, roll and collect pods."""
        # Discovery lists a CRD some time after it is served. The garbage collector reads it as it
        # starts, and then only every 30 s.
        whole = {"Accept": "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"}
        eventually(lambda: '"inferenceservices"' in server.http.get("/apis", headers=whole).text)
        kubeconfig = server.kubeconfig("default")
        flags = (f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0")
        controllers = "--controllers=deployment,replicaset,garbagecollector"
        for name, *own in (("kube-controller-manager", controllers), ("kube-scheduler",)):
            command = [program(name), *flags, *own]
            others.enter_context(running(command, folder / f"{name}.log", lambda: True))

    with ExitStack() as others, ExitStack() as serving, server.http:
        others.enter_context(running(store, folder / "etcd.log", lambda: True))
        server.restart, server.start_control_plane = restart, start_control_plane
        restart()
        for path in sorted(crds.glob("*.yaml")):
            server.apply(yaml.load(path.read_text(), yaml.CSafeLoader))
        for path in (SERVICES.format("default"), "/apis/keda.sh/v1alpha1/triggerauthentications"):
            eventually(lambda path=path: server.http.get(path).is_success)
        yield server


@pytest.fixture(scope="session")
def kubernetes(shared, tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes"), shared / "crds") as server:
        yield server
