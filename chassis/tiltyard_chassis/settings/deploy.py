"""These settings cover deployments: their admission, hardware, engines, cluster and teardown."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator
from pydantic_settings import NoDecode

from tiltyard_chassis.settings.core import AbsolutePath, Section
from tiltyard_schemas.spec import Profile, SubmissionId
from tiltyard_schemas.strict import Strict

HOUR = 3600


class HardwareClass(Strict):
    """A class is a kind of machine that models run on. Throughput compares only within one."""

    gpu: str | None = None
    """The kind of GPU, as records show it. With none, the class runs on CPUs."""
    compute_capability: float | None = Field(None, ge=3, lt=30)
    """The GPU's CUDA compute capability, such as 8.9. By default it is looked up by `gpu`."""
    memory_gb: float | None = Field(None, gt=0)
    """The memory of one GPU. On CPUs, that of one replica; by default this machine's."""
    gpus_per_node: int = Field(8, ge=1)
    """The most GPUs that one replica can span."""
    concurrent_requests: int = Field(8, ge=1)
    """A model gets more GPUs until one replica holds this many whole requests, each with all its
    `best_of` replies. A request of over 4,096 tokens counts as several."""
    price_per_gpu_hour: float | None = Field(None, ge=0)
    """In your currency; on CPUs, for one replica. Without it, costs are null."""
    serving_gpus: int | None = Field(None, ge=1)
    """How many GPUs serving engines may use, or on CPUs how many replicas. By default there is no
    limit."""
    profiling_gpus: int | None = Field(None, ge=1)
    """How many GPUs profilers may use, besides `serving_gpus`."""
    default_profile: Profile | None = None
    """By default `fp8` from compute capability 8.9, `none` below 7.5, and otherwise `w8a8`."""
    resource: str = "nvidia.com/gpu"
    """The Kubernetes resource that stands for one GPU."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """For the engine's pods."""
    tolerations: tuple[dict[str, JsonValue], ...] = ()
    """For the engine's pods."""

    @model_validator(mode="after")
    def _gpus_have_memory(self) -> Self:
        if self.gpu and self.memory_gb is None:
            raise ValueError("a class with a gpu needs memory_gb; give that of one GPU")
        return self


class AdmissionSettings(Section):
    """What may be submitted"""

    local_roots: Annotated[tuple[AbsolutePath, ...], NoDecode] = ()
    """The folders under which `model_repo` may be a path. As a variable, separated like `PATH`."""
    default_reward_model: SubmissionId | None = None
    """The reward submission that `reward_model: default` means. Without one, the reply with the
    highest log-probability is picked."""
    default_guard_model: SubmissionId | None = None
    """The guard submission that `guard_model: default` means."""

    @field_validator("local_roots", mode="before")
    @classmethod
    def _separated_like_path(cls, roots: Any) -> Any:
        return (
            [root for root in roots.split(os.pathsep) if root] if isinstance(roots, str) else roots
        )


class DeploySettings(Section):
    """Deployments"""

    hardware: dict[str, HardwareClass] = Field({"cpu": HardwareClass()}, min_length=1)
    """The hardware classes, by name."""
    default_hardware: str | None = None
    """The class of a spec that names none. By default, the first."""
    engine: Literal["auto", "vllm", "builtin"] = "auto"
    """The engine of local processes. `auto` is vLLM if it is installed."""
    engine_python: AbsolutePath | None = None
    """The Python that runs local engines, for a vLLM in an environment of its own."""
    engine_image: str = "vllm/vllm-openai:v0.32.0"
    """The image on KServe. A change applies to new deployments, and on `tiltyard redeploy`."""
    engine_args: tuple[str, ...] = ()
    """More arguments for every engine."""
    share_engines: bool = True
    """Submissions with the same weights, profile and hardware share one artifact and one engine.
    With false, each is `dedicated`."""
    shared_window_tokens: int = Field(4096, ge=1)
    """A shared engine's context window is at least this long, where the model and its GPUs allow,
    so that variations with other token limits fit it."""
    max_lora_rank: int = 64
    """Engines load adapters up to this rank: 8, 16, 32, 64, 128 or 256. A larger adapter is merged
    into its base, and with 0 every adapter is."""
    max_loras: int = Field(4, ge=1)
    """How many adapters one batch of an engine can mix. Any number may be loaded."""
    engine_memory_gb: float | None = Field(None, gt=0)
    """The most memory that local engines may take together. By default, what the machine has
    left."""
    keep_room_for_profiler: bool = True
    """A new local engine waits until its profiler would fit too. With false, the last model that
    fits is served but not profiled."""
    deploy_seconds: float = Field(1800, gt=0)
    """How long a deployment has to answer, from when it has its GPUs."""
    probe_seconds: float = Field(10, gt=0)
    """How often each engine is probed. A replica that misses three in a row is replaced."""

    @field_validator("max_lora_rank")
    @classmethod
    def _a_rank_that_vllm_takes(cls, rank: int) -> int:
        if rank not in (0, 8, 16, 32, 64, 128, 256):
            raise ValueError("give 0, 8, 16, 32, 64, 128 or 256")
        return rank


class ReaperSettings(Section):
    """Teardown"""

    grace_seconds: float = Field(HOUR, ge=0)
    """How long an inactive submission keeps serving before it is torn down."""
    short_grace_seconds: float = Field(300, ge=0)
    """The shorter grace period of inactive submissions whose GPUs a waiting deployment needs."""
    unvoted_seconds: float | None = Field(7 * 24 * HOUR, gt=0)
    """A deployed chat submission that has had no vote at this age is deactivated."""
    failed_seconds: float | None = Field(7 * 24 * HOUR, gt=0)
    """How long a failed submission can be retried. Then it is torn down, with its artifact."""
    sweep_seconds: float = Field(60, gt=0)
    """How often the deployer and the reaper reconcile, even if no event arrives."""


class KServeSettings(Section):
    """KServe"""

    kserve_namespace: str | None = Field(None, pattern=r"^[a-z0-9]([-a-z0-9]{0,38}[a-z0-9])?$")
    """Where InferenceServices go; at most 40 characters. By default the pod's own namespace, or
    that of the kubeconfig's context."""
    kserve_kubeconfig: AbsolutePath | None = None
    """By default the pod's service account, or else `KUBECONFIG` or `~/.kube/config`."""
    kserve_context: str | None = None
    """A context of the kubeconfig. By default, its current one."""
    kserve_service_account: str | None = None
    """The engines' service account, through which KServe gets its keys to the store."""
    kserve_sidecar_image: str | None = None
    """Tiltyard's own image, which loads adapters beside each engine. Without it, adapters are
    merged into their bases."""
    kserve_sidecar_secret: str | None = None
    """A Secret with the `AWS_` variables with which that sidecar reads the store. It needs none if
    the engines' service account has a role."""
    kserve_keda: bool = False
    """KEDA scales engines on their waiting requests. Without it, KServe does, on their CPU use."""
    kserve_waiting_requests: int = Field(4, ge=1)
    """KEDA adds a replica while more requests than this wait in an engine's queues."""
    kserve_overlay: dict[str, JsonValue] = Field(default_factory=dict)
    """Merged into every InferenceService. Maps merge, lists whose items have a `name` merge by it,
    null removes a key, and any other value replaces ours."""
