"""The quantizer publishes these events."""

from tiltyard_schemas.envelope import Lenient
from tiltyard_schemas.events.stages import Checkpoint, Failure, Outcome
from tiltyard_schemas.spec import Profile
from tiltyard_schemas.topics import Topic


class Artifact(Lenient):
    """An artifact is a complete checkpoint in the store, or a LoRA adapter for one."""

    folder: str
    """Its key in the store."""
    profile: Profile
    revision: str | None = None
    """The commit of the repo that it was made from."""
    architecture: str
    num_parameters: int
    context_length: int | None = None
    size_bytes: int
    loaded_bytes: int | None = None
    """How much of it vLLM holds on its GPUs: without vision towers, and with fp32 in 16 bits."""
    source_bytes: int | None = None
    """The size that the same files have with the source's weights."""
    quantized_parameters: int | None = None
    warnings: tuple[str, ...] = ()
    """What to know before relying on it. That most weights are unquantized comes first."""
    mean_relative_error: float | None = None
    max_relative_error: float | None = None
    """Over the quantized matrices: the norm of the rounding error, over that of the weights."""
    fingerprint: str | None = None
    """A digest that is equal for artifacts with identical files."""
    original: str | None = None
    """A digest that is equal for artifacts made from the same files, under any profile."""
    base: "Artifact | None" = None
    """For an adapter: the checkpoint that it is loaded into. The adapter's `profile`,
    `architecture`, `num_parameters` and `context_length` are those of its base."""
    base_files: tuple[str, ...] = ()
    """For an adapter: the small files, such as the tokenizer, that it reads from its base."""
    lora_rank: int | None = None
    """For an adapter: its highest rank."""
    lora_parameters: int | None = None
    merged_into: str | None = None
    """If an adapter was merged to make this checkpoint: its base, as `name@commit` or a folder."""

    @property
    def name(self) -> str:
        """An engine serves an adapter under this model name."""
        return self.folder.rpartition("/")[2]

    @property
    def weights(self) -> "Artifact":
        """An engine is started on this checkpoint."""
        return self.base or self

    @property
    def parts(self) -> "tuple[Artifact, ...]":
        return (self.base, self) if self.base else (self,)

    @property
    def classifies(self) -> bool:
        return self.architecture.endswith(("ForSequenceClassification", "ForRewardModel"))


class ShardWritten(Checkpoint, topic=Topic.RESULTS):
    """One file of the artifact's weights is in the store. A later start keeps it."""

    file: str

    @property
    def key(self) -> str:
        return self.file


class Quantized(Outcome, topic=Topic.QUANTIZED):
    """The artifact is complete, and the submission holds the models that it names."""

    artifact: Artifact | None = None
    """The quantized checkpoint. A blend and an endpoint have none."""
    reward_model: str | None = None
    """The reward submission that picks its replies. With none, log-probability does."""
    guard_model: str | None = None
    """The guard submission that judges its safety. With none, the operator's judge does."""
    members: tuple[str, ...] = ()
    """A blend's members, with aliases resolved."""


class AdapterQuantized(Quantized, topic=Topic.QUANTIZED):
    """The artifact is an adapter, and its base is complete too. This is a type of its own, since
    a reader that ignored the artifact's `base` would serve the base without the adapter."""


class QuantizationFailed(Failure, topic=Topic.QUANTIZED):
    """No artifact could be made. The submission is `failed`."""
