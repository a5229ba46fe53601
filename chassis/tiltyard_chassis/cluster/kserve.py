"""The production cluster: an InferenceService for each deployment."""

import asyncio
import time
from collections import defaultdict
from functools import cached_property

from tiltyard_chassis.cluster.base import Deployment, Observed
from tiltyard_chassis.cluster.kserve_api import PLURAL, ConflictError, KubernetesApi, Resource
from tiltyard_chassis.cluster.kserve_manifest import (
    DEPLOYMENT,
    INSTALLATION,
    MANAGED_BY,
    RESTARTS,
    applied_terms,
    label_value,
    merge,
    render,
    resource_name,
    with_terms,
)
from tiltyard_chassis.cluster.kserve_status import name_of, observed
from tiltyard_chassis.errors import BadInputError, PermanentError, TransientError
from tiltyard_chassis.settings import Settings

PERMISSIONS = {
    PLURAL: ("get", "list", "create", "update", "delete"),
    "pods": ("list",),
}
"""All that the services need between them."""

_ADDRESS_SECONDS = 30
_CONFLICT_TRIES = 5


class KServeCluster:
    def __init__(self, settings: Settings) -> None:
        if not str(settings.store).startswith("s3://"):
            raise BadInputError(
                "KServe's pods cannot read artifacts from a folder of this machine.",
                "Set TILTYARD_STORE to s3://bucket/folder.",
            )
        self._settings = settings
        self._addresses: dict[str, tuple[str, float]] = {}

    @cached_property
    def _api(self) -> KubernetesApi:
        # Not before it is needed: the quantizer's pod has no credentials for Kubernetes.
        return KubernetesApi(self._settings)

    async def apply(self, deployment: Deployment) -> None:
        await asyncio.to_thread(self._apply, deployment, anew=False)

    async def restart(self, deployment: Deployment) -> None:
        await asyncio.to_thread(self._apply, deployment, anew=True)

    async def observe(self, name: str) -> Observed | None:
        def look() -> Observed | None:
            return observed(self._ours(name), self._api.pods(f"{DEPLOYMENT}={label_value(name)}"))

        return await asyncio.to_thread(look)

    async def deployments(self, installation: str) -> list[Observed]:
        return await asyncio.to_thread(self._deployments, installation)

    async def address(self, name: str) -> str | None:
        now = time.monotonic()
        url, until = self._addresses.get(name, ("", 0))
        if now < until:
            return url
        try:
            service = await asyncio.to_thread(self._ours, name) or {}
            url = service.get("status", {}).get("address", {}).get("url", "").rstrip("/")
        except TransientError:
            # An outage of the API server is none of the engines.
            if not url:
                raise
        if not url:
            self._addresses.pop(name, None)
            return None
        self._addresses[name] = (url, now + _ADDRESS_SECONDS)
        return url

    async def delete(self, name: str) -> None:
        def delete() -> None:
            service = self._ours(name)
            if service and not service["metadata"].get("deletionTimestamp"):
                self._api.delete(service["metadata"]["name"])

        await asyncio.to_thread(delete)
        self._addresses.pop(name, None)

    async def missing_permissions(self) -> list[str]:
        """Those of `PERMISSIONS` that are lacking, such as `delete inferenceservices`."""

        def ask() -> list[str]:
            wanted = [(verb, kind) for kind, verbs in PERMISSIONS.items() for verb in verbs]
            return [f"{verb} {kind}" for verb, kind in wanted if not self._api.allows(verb, kind)]

        return await asyncio.to_thread(ask)

    def _deployments(self, installation: str) -> list[Observed]:
        selector = f"{INSTALLATION}={label_value(installation)}"
        services = {name_of(service): service for service in self._api.services(selector)}
        pods = defaultdict(list)
        for pod in self._api.pods(selector):
            pods[name_of(pod)].append(pod)
        found = (observed(services.get(name), pods[name]) for name in sorted({*services, *pods}))
        return [each for each in found if each]

    def _ours(self, name: str) -> Resource | None:
        service = self._api.get(resource_name(name, self._api.namespace))
        labels = service["metadata"].get("labels", {}) if service else {}
        return service if MANAGED_BY.items() <= labels.items() else None

    def _apply(self, deployment: Deployment, *, anew: bool) -> None:
        wanted = render(self._settings, deployment, self._api.namespace)
        for tries_left in reversed(range(_CONFLICT_TRIES)):
            try:
                if (existing := self._api.get(wanted["metadata"]["name"])) is None:
                    self._api.create(wanted)
                elif changed := _changed(existing, wanted, deployment, anew=anew):
                    self._api.update(changed)
                return
            except ConflictError:
                # KServe writes the status all the time.
                if not tries_left:
                    raise


def _changed(
    existing: Resource, wanted: Resource, deployment: Deployment, *, anew: bool
) -> Resource | None:
    """What to put in the place of the existing resource, or None if it is as it should be."""
    metadata, terms = existing["metadata"], deployment.terms
    if metadata.get("labels", {}).get(INSTALLATION) != label_value(deployment.installation):
        raise PermanentError(
            f"The InferenceService {metadata['name']} exists, and is not this installation's.",
            "Remove it, or submit the model under another id.",
        )
    if metadata.get("deletionTimestamp"):
        raise TransientError(f"{metadata['name']} is being deleted.", "Wait until it is gone.")
    applied = applied_terms(existing)
    if applied == terms and not anew:
        return None
    if applied is None or applied.generation != terms.generation:
        changed = {**wanted, "metadata": merge(metadata, wanted["metadata"])}
    else:
        # The spec is kept, so that a change of settings reaches a deployment only on a redeploy.
        changed = with_terms(existing, terms)
    if anew:
        restarts = existing["spec"]["predictor"].get("annotations", {}).get(RESTARTS, "0")
        annotations = {RESTARTS: str(int(restarts) + 1)}
        changed = merge(changed, {"spec": {"predictor": {"annotations": annotations}}})
    return changed
