"""Each submission runs on one class of the operator's hardware table."""

from typing import NamedTuple

from tiltyard_chassis.capacity.gpus import capability_of, installed_gpus
from tiltyard_chassis.capacity.machine import visible_gpus
from tiltyard_chassis.cluster.engines import runs_vllm
from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.settings import Settings
from tiltyard_chassis.settings.deploy import HardwareClass
from tiltyard_schemas.spec import Profile, SubmissionSpec

QUANTIZED_FROM = 7.5
"""vLLM has kernels for quantized weights from Turing on."""
FP8_FROM = 8.9
"""Ada is the first to compute in fp8. Earlier GPUs only store their weights in it."""
NO_INT8_FROM = 10.0
"""On Blackwell, vLLM loads a model with int8 activations, and then dies at its first step."""


class Hardware(NamedTuple):
    name: str
    traits: HardwareClass
    capability: float | None = None
    """The GPUs' compute capability. It is None for CPUs, and for a GPU that is not known."""

    @property
    def default_profile(self) -> Profile:
        return self.traits.default_profile or self._best_profile

    @property
    def _best_profile(self) -> Profile:
        if self.capability is None:
            return "w8a8"
        if self.capability < QUANTIZED_FROM:
            return "none"
        return "fp8" if self.capability >= FP8_FROM else "w8a8"

    def runs(self, profile: str) -> bool:
        if self.capability is None or profile == "none":
            return True
        too_new = profile.startswith("w8a8") and self.capability >= NO_INT8_FROM
        return self.capability >= QUANTIZED_FROM and not too_new

    def check_runs(self, profile: str, *, already_quantized: bool = False) -> None:
        """Refuses weights that vLLM has no kernel for on this hardware."""
        if not self.runs(profile):
            start = "Submit the original model with" if already_quantized else "Choose"
            raise BadInputError(
                f"vLLM cannot run {profile} on {self.name} ({self.traits.gpu or 'a GPU'} of "
                f"compute capability {self.capability}).",
                f"{start} the profile {self._best_profile}, or name another class in `hardware`.",
            )


def hardware_of(settings: Settings, spec: SubmissionSpec) -> Hardware:
    """Returns the spec's class. It refuses a profile that the spec names and the class lacks."""
    hardware = hardware_named(settings, spec.hardware)
    if spec.model_repo and spec.profile:
        hardware.check_runs(spec.profile)
    return hardware


def hardware_named(settings: Settings, name: str | None) -> Hardware:
    name = name or settings.default_hardware or next(iter(settings.hardware))
    if name not in settings.hardware:
        raise BadInputError(
            f"There is no hardware class named {name!r}.",
            f"Use one of: {', '.join(settings.hardware)}.",
        )
    traits = settings.hardware[name]
    capability = traits.compute_capability or capability_of(traits.gpu or "")
    return Hardware(name, traits, capability or _local_capability(settings))


def _local_capability(settings: Settings) -> float | None:
    """A local vLLM takes this machine's GPUs, whatever its class says."""
    if settings.cluster != "local" or not runs_vllm(settings):
        return None
    visible = {gpu.name for gpu in visible_gpus()}
    found = (gpu.capability for gpu in installed_gpus() if visible & {gpu.number, gpu.uuid})
    return max(found, default=None)
