"""This module makes the Kubernetes API calls. Each blocks, and raises Tiltyard's errors."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import urllib3
import yaml
from kubernetes import client, config

from tiltyard_chassis.errors import BadInputError, PermanentError, TiltyardError, TransientError
from tiltyard_chassis.settings.deploy import KServeSettings

Resource = dict[str, Any]

PLURAL, SCALED_OBJECTS, CONFIG_MAPS = "inferenceservices", "scaledobjects", "configmaps"
_CUSTOM = {PLURAL: ("serving.kserve.io", "v1beta1"), SCALED_OBJECTS: ("keda.sh", "v1alpha1")}
_REVIEWS = "selfsubjectaccessreviews"
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_MAX_NAMESPACE_LENGTH = 40
_TIMEOUT = (10, 60)
_PAGE_SIZE = 250
_LOG_LINES = 400
# Without it, the server drops a misspelt field of an overlay and says nothing.
_STRICT = {"field_validation": "Strict", "field_manager": "tiltyard"}


class ConflictError(TransientError):
    """Another client changed the resource after it was read."""


class KubernetesApi:
    def __init__(self, settings: KServeSettings) -> None:
        configuration, self.namespace = _configure(settings)
        self._client = client.ApiClient(configuration)
        self._custom = client.CustomObjectsApi(self._client)
        self._core = client.CoreV1Api(self._client)

    def get(self, name: str, kind: str = PLURAL) -> Resource | None:
        call = partial(self._method("get", kind), name=name)
        return self._call("get", kind, call, missing_ok=True) or None

    def services(self, selector: str) -> list[Resource]:
        return self._list(PLURAL, self._method("list", PLURAL), selector)

    def pods(self, selector: str) -> list[Resource]:
        return self._list("pods", partial(self._core.list_namespaced_pod, self.namespace), selector)

    def log(self, pod: str, container: str, previous: bool) -> str:
        """Returns the end of a container's log, or nothing if that cannot be had."""
        options = {"container": container, "previous": previous, "tail_lines": _LOG_LINES}
        with suppress(client.ApiException, urllib3.exceptions.HTTPError, OSError):
            response = self._core.read_namespaced_pod_log(
                pod, self.namespace, **options, _preload_content=False, _request_timeout=(5, 10)
            )
            text = str(response.data.decode(errors="replace"))
            # The kubelet says with a 200 that it has already removed the container.
            if response.status == 200 and not text.startswith("unable to retrieve container logs"):
                return text
        return ""

    def create(self, manifest: Resource) -> Resource:
        kind = f"{manifest['kind'].lower()}s"
        call = partial(self._method("create", kind), body=manifest, **_STRICT)
        return self._call("create", kind, call)

    def update(self, manifest: Resource) -> None:
        name, kind = manifest["metadata"]["name"], f"{manifest['kind'].lower()}s"
        call = partial(self._method("replace", kind), name=name, body=manifest, **_STRICT)
        if not self._call("update", kind, call, missing_ok=True):
            raise ConflictError(f"{name} was deleted while it was being changed.", "Try again.")

    def delete(self, name: str, kind: str = PLURAL) -> None:
        call = partial(self._method("delete", kind), name=name)
        self._call("delete", kind, call, missing_ok=True)

    def allows(self, verb: str, kind: str) -> bool:
        group, (resource, _, part) = _CUSTOM.get(kind, ("",))[0], kind.partition("/")
        asked = {"namespace": self.namespace, "verb": verb, "group": group}
        asked |= {"resource": resource, "subresource": part}
        review = client.AuthorizationV1Api(self._client).create_self_subject_access_review
        call = partial(review, {"spec": {"resourceAttributes": asked}})
        return bool(self._call("create", _REVIEWS, call)["status"]["allowed"])

    def _is_denied(self, verb: str, kind: str) -> bool:
        """An API server that has just started refuses everything, until it has read the roles."""
        try:
            return kind == _REVIEWS or not self.allows(verb, kind)
        except TiltyardError:
            return False

    def _method(self, action: str, kind: str) -> Callable[..., Any]:
        if kind == CONFIG_MAPS:
            name = f"{'read' if action == 'get' else action}_namespaced_config_map"
            return partial(getattr(self._core, name), namespace=self.namespace)
        method = getattr(self._custom, f"{action}_namespaced_custom_object")
        return partial(method, *_CUSTOM[kind], self.namespace, kind)

    def _list(self, kind: str, call: Callable[..., Any], selector: str) -> list[Resource]:
        items: list[Resource] = []
        request = partial(call, label_selector=selector, limit=_PAGE_SIZE)
        while True:
            page = self._call("list", kind, request)
            items += page["items"] or ()
            if not (token := page["metadata"].get("continue")):
                return items
            request = partial(request, _continue=token)

    def _call(
        self, verb: str, kind: str, call: Callable[..., Any], *, missing_ok: bool = False
    ) -> Resource:
        """Returns the response's JSON. With `missing_ok`, a missing resource gives `{}`."""
        try:
            # Plain JSON: building the client's own models of a pod takes longer than fetching it.
            response = call(_preload_content=False, _request_timeout=_TIMEOUT)
            status, body = response.status, response.data
        except client.ApiException as error:
            status, body = error.status, error.body or str(error.reason)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            reason = type(getattr(error, "reason", error)).__name__
            raise TransientError(
                f"Could not {verb} {kind}: the Kubernetes API did not answer ({reason}).",
                "Check the API server, and its address and certificate in the kubeconfig.",
            ) from error
        parsed: Resource = {}
        with suppress(ValueError, TypeError):
            parsed = {**json.loads(body)}
        if 200 <= status < 300 and parsed:
            return parsed
        # A 404 that names no resource is about the kind: KServe is not installed.
        if status == 404 and missing_ok and (parsed.get("details") or {}).get("name"):
            return {}
        raise self._translate_error(verb, kind, status, str(parsed.get("message") or "")[:800])

    def _translate_error(self, verb: str, kind: str, status: int, message: str) -> TiltyardError:
        cause = f"Could not {verb} {kind} in {self.namespace}: HTTP {status}"
        cause += f", {message.rstrip('.')}." if message else "."
        if status == 409:
            return ConflictError(cause, "Try again.")
        if "already managed by the hpa" in message:
            return TransientError(cause, "KServe has yet to remove its own autoscaler.")
        if status == 401:
            return PermanentError(cause, "Renew the credentials in the kubeconfig.")
        if status == 403 and "cannot" in message:
            error = PermanentError if self._is_denied(verb, kind) else TransientError
            return error(cause, f"Give this service's role the verb {verb} on {kind}.")
        if status == 404 and kind == SCALED_OBJECTS:
            return PermanentError(cause, "Install KEDA, or turn kserve_keda off.")
        if status == 404:
            return PermanentError(cause, "Install KServe, and create the namespace.")
        if status in (400, 403, 422):
            return PermanentError(
                cause,
                "Check kserve_overlay, the hardware class, and the namespace's quota and policy.",
            )
        return TransientError(cause, "Check the API server and KServe's webhook, then try again.")


def _configure(settings: KServeSettings) -> tuple[Any, str]:
    configuration = client.Configuration()
    # Callers retry, with backoff.
    configuration.retries = 1
    path, context = settings.kserve_kubeconfig, settings.kserve_context
    try:
        if path is None and context is None and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
            default_namespace = _OWN_NAMESPACE.read_text().strip()
        else:
            file = str(path) if path else None
            config.load_kube_config(file, context, configuration, persist_config=False)
            contexts, current = config.list_kube_config_contexts(file)
            chosen = next((each for each in contexts if each["name"] == context), current)
            default_namespace = chosen["context"].get("namespace") or "default"
    except (config.ConfigException, OSError, yaml.YAMLError) as error:
        # A YAML error quotes its line, which may hold a token.
        why = "the kubeconfig is not YAML" if isinstance(error, yaml.YAMLError) else str(error)
        raise BadInputError(
            f"Cannot connect to Kubernetes: {why.rstrip('.')}.",
            "Set TILTYARD_KSERVE_KUBECONFIG, or run in a pod that mounts its service account.",
        ) from None
    namespace = settings.kserve_namespace or default_namespace
    if len(namespace) > _MAX_NAMESPACE_LENGTH:
        raise BadInputError(
            f"The namespace {namespace} leaves KServe no room for a deployment's name.",
            f"Use one of at most {_MAX_NAMESPACE_LENGTH} characters.",
        )
    return configuration, namespace
