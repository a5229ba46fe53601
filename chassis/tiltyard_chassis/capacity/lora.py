"""This module says which engines can load LoRA adapters. The quantizer merges all others."""

import re

from tiltyard_chassis.capacity.hardware import Hardware
from tiltyard_chassis.capacity.machine import visible_gpus
from tiltyard_chassis.cluster.engines import runs_vllm
from tiltyard_chassis.settings import Settings
from tiltyard_schemas.events.quantize import Artifact

# vLLM does not start with --enable-lora on a family that lacks it, so a family is opted in here.
_FAMILIES = re.compile(
    r"(Llama|Mistral|Qwen2|Qwen3|Gemma|Gemma2|Gemma3|Phi3|Granite|Olmo2)ForCausalLM"
)


def why_no_adapters(
    settings: Settings, hardware: Hardware, architecture: str, profile: str
) -> str | None:
    """Says why an engine for such weights loads no adapters. If it does, they may have a rank of up
    to `max_lora_rank`."""
    if not settings.max_lora_rank:
        return "max_lora_rank is 0"
    if settings.cluster == "kserve" and not settings.kserve_sidecar_image:
        return "kserve_sidecar_image is not set"
    if not _FAMILIES.fullmatch(architecture):
        return f"engines load no adapters for {architecture}"
    if profile == "w8a8-calibrated":
        return "w8a8-calibrated rescales the inputs that an adapter was trained on"
    if profile == "w8a8" and _is_vllm_on_cpus(settings, hardware):
        return "on CPUs, vLLM loads no adapters for w8a8"
    return None


def must_avoid_adapters(settings: Settings, hardware: Hardware, artifact: Artifact) -> bool:
    """Says whether a submission of this artifact must stay off every engine that loads adapters.

    On CPUs, vLLM 0.32 silently applies the adapter in its last slot to those rows of a batch that
    asked for none (vllm-project/vllm#48421). Adapters do not affect one another.
    """
    return not artifact.base and _is_vllm_on_cpus(settings, hardware)


def _is_vllm_on_cpus(settings: Settings, hardware: Hardware) -> bool:
    if hardware.traits.gpu:
        return False
    return settings.cluster != "local" or (runs_vllm(settings) and not visible_gpus())
