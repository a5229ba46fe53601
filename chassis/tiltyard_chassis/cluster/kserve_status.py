"""From an InferenceService's status, and its pods', to what is observed of a deployment."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from tiltyard_chassis.cluster.base import Observed
from tiltyard_chassis.cluster.engines import VLLM
from tiltyard_chassis.cluster.kserve_manifest import DEPLOYMENT, ROLE, SUBMISSION, applied_terms

Resource = Mapping[str, Any]
Phase = Literal["starting", "running", "failed", "deleting"]

_FAILED = ("BlockedByFailedLoad", "InvalidSpec")
_ROUTINE = ("PodInitializing", "ContainerCreating")
_MESSAGE_KEPT = 600


def name_of(resource: Resource) -> str:
    metadata = resource["metadata"]
    return str(metadata.get("labels", {}).get(DEPLOYMENT, metadata["name"]))


def observed(service: Resource | None, pods: Sequence[Resource]) -> Observed | None:
    """Deleting an InferenceService leaves its pods, and their GPUs, to be collected later.

    So a deployment is observed until those are gone too.
    """
    pods = [
        pod for pod in pods if pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")
    ]
    if service is None and not pods:
        return None
    resource = service or pods[0]
    metadata = resource["metadata"]
    role = metadata.get("labels", {}).get(ROLE)
    terms = applied_terms(resource)
    phase, reason = _phase(service, pods)
    hardware = None
    if terms:
        hardware = f"{terms.gpus} x {terms.gpu}" if terms.gpu else f"CPUs ({terms.hardware_class})"
    return Observed(
        name=name_of(resource),
        submission_id=metadata.get("annotations", {}).get(SUBMISSION),
        role=role if role in ("serving", "profiler") else None,
        phase=phase,
        version=terms.version if terms else 0,
        engine=VLLM,
        hardware=hardware,
        reason=reason,
    )


def _phase(service: Resource | None, pods: Sequence[Resource]) -> tuple[Phase, str | None]:
    if service is None:
        return "deleting", f"its pod {pods[0]['metadata']['name']} has not ended"
    if service["metadata"].get("deletionTimestamp"):
        finalizers = ", ".join(service["metadata"].get("finalizers", ()))
        return "deleting", f"it waits for the finalizers {finalizers}" if finalizers else None
    status = service.get("status", {})
    model = status.get("modelStatus", {})
    if model.get("transitionStatus") in _FAILED:
        return "failed", _words(model.get("lastFailureInfo", {})) or model["transitionStatus"]
    # KServe says nothing of an image that cannot be pulled, or of a GPU that no node has.
    trouble = next((words for pod in pods for words in _troubles(pod)), None)
    conditions = status.get("conditions", ())
    if any(each["type"] == "Ready" and each["status"] == "True" for each in conditions):
        return "running", trouble
    unmet = (_words(each) for each in conditions if each["status"] != "True")
    unseen = None if status else "KServe's controller has not taken it up"
    return "starting", trouble or next(filter(None, unmet), unseen)


def _troubles(pod: Resource) -> Iterator[str]:
    status = pod.get("status", {})
    for condition in status.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            yield _words(condition)
    for each in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = each.get("state", {}).get("waiting")
        if waiting and waiting.get("reason") not in _ROUTINE:
            ended = each.get("lastState", {}).get("terminated")
            yield _words(waiting) + (f" (it last ended with {_words(ended)})" if ended else "")


def _words(report: Resource) -> str:
    # A message may be a whole log, whose cause is at the end.
    message = " ".join(str(report.get("message") or "").split())[-_MESSAGE_KEPT:]
    return ": ".join(filter(None, (report.get("reason"), message)))
