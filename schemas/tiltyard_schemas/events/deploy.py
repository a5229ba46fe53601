"""The deployer publishes these events."""

from pydantic import Field

from tiltyard_schemas.envelope import Lenient, Payload
from tiltyard_schemas.events.stages import Failure, Outcome, Role, StageEvent
from tiltyard_schemas.topics import Topic


class Deployed(Outcome, topic=Topic.DEPLOYED):
    """A deployment has answered a request."""

    role: Role = "serving"
    deployment: str | None = None
    """Its name in the cluster, which is also the model name of its weights. A blend, an endpoint
    and a profiler whose figures are reused have none."""
    engine: str | None = None
    hardware: str | None = None
    """A description of the hardware that it runs on."""
    gpu_counts: dict[str, int] = Field(default_factory=dict)


class DeploymentFailed(Failure, topic=Topic.DEPLOYED):
    """A deployment never answered. For the serving role, the submission is `failed`."""

    role: Role = "serving"


class Footprint(Lenient):
    """A footprint is an amount of the machine that local engines share."""

    memory_bytes: int = 0
    gpus: int = 0
    """The number of whole GPUs."""
    gpu_memory_bytes: int = 0
    """The memory of a machine's only GPU, which its engines share."""

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(**{name: amount + getattr(other, name) for name, amount in self})

    def __sub__(self, other: "Footprint") -> "Footprint":
        return self + other * -1

    def __mul__(self, count: int) -> "Footprint":
        return Footprint(**{name: amount * count for name, amount in self})

    def exceeds(self, room: "Footprint") -> list[str]:
        """Returns the fields in which it needs more than the room has."""
        return [name for name, amount in self if amount > max(getattr(room, name), 0)]


class Shortage(Lenient):
    """A local deployment waits for room on the machine."""

    need: Footprint
    """What must be free before it starts."""
    room: Footprint
    """What the machine had for all of its engines together."""


class Queued(StageEvent, topic=Topic.RESULTS):
    """A deployment waits for room in the GPU budget or on the machine. It does not time out."""

    role: Role = "serving"
    hardware_class: str
    places: int = Field(ge=1)
    """The GPUs that it needs; on CPUs, the replicas."""
    reason: str
    shortage: Shortage | None = None
    """Set if it waits for the machine, and not for the budget."""


class Fallback(Lenient):
    """A redeploy that fails goes back to this version, which is the last that answered."""

    generation: int = Field(ge=0)
    image: str | None = None


class Allocated(Payload, topic=Topic.RESULTS):
    """A deployment takes room in the GPU budget, until it is removed or allocated anew."""

    deployment: str
    version: int = Field(1, ge=1)
    """The number of this deployment's allocations so far. Each scale or redeploy adds one."""
    role: Role = "serving"
    hardware_class: str
    gpu: str | None = None
    """The kind of GPU. With none, it runs on CPUs."""
    gpus: int = Field(0, ge=0)
    """The number of GPUs for each replica."""
    context_length: int
    min_replicas: int = Field(1, ge=1)
    max_replicas: int = Field(1, ge=1)
    price_per_gpu_hour: float | None = None
    image: str | None = None
    generation: int = Field(0, ge=0)
    """How many redeploys had been requested."""
    fallback: Fallback | None = None
    """Set until a redeploy has answered, or the version that it went back to has."""
    failed_generation: int = Field(0, ge=0)
    """The last redeploy that failed, and was rolled back."""
    spare_replicas: int = Field(0, ge=0)
    """This many of `max_replicas` are held only so that old replicas answer during a redeploy."""
    footprint: Footprint | None = None
    """The estimate for each replica of a local engine."""
    max_lora_rank: int = Field(0, ge=0)
    """The engine loads adapters up to this rank. With 0, it loads none."""
    max_loras: int = Field(0, ge=0)
    """How many adapters one of its batches can mix."""
    max_num_seqs: int | None = Field(None, ge=1)
    """The most sequences that vLLM runs at once. With none, vLLM's default applies."""
    language_model_only: bool = False
    """vLLM does not load the model's vision or audio towers."""

    @property
    def replicas(self) -> tuple[int, int]:
        """It scales between these numbers of replicas."""
        return self.min_replicas, self.max_replicas - self.spare_replicas

    @property
    def billed_gpus(self) -> int:
        """GPU-hours count its fewest replicas, and a redeploy's spare."""
        return self.gpus * (self.min_replicas + self.spare_replicas)

    @property
    def billed_cpu_replicas(self) -> int:
        """On CPUs it has no GPU-hours, and its cost counts these replicas instead."""
        return 0 if self.gpus else self.min_replicas + self.spare_replicas

    @property
    def places(self) -> int:
        """The deployment takes this many GPUs of its pool, or on CPUs this many replicas."""
        return max(self.gpus, 1) * self.max_replicas

    @property
    def price_per_replica_hour(self) -> float | None:
        """One replica costs this much an hour. On CPUs, a replica is priced as one GPU."""
        price = self.price_per_gpu_hour
        return None if price is None else price * max(self.gpus, 1)


class HealthChanged(Payload, topic=Topic.RESULTS):
    """A serving deployment has stopped answering, or answers again."""

    deployment: str
    healthy: bool
    cause: str | None = None
    shortage: Shortage | None = None
    """Set if it waits for room on the machine to start again."""
