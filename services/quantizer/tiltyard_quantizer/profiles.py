"""The profiles, and what compressed-tensors calls each of them."""

from typing import Any, NamedTuple

from tiltyard_chassis.errors import BadInputError


class Scheme(NamedTuple):
    """How a weight matrix is stored. All are symmetric, with scales in the matrix's dtype."""

    number: str
    """`int8`, `fp8` or `int4`."""
    group_size: int = 0
    """How many neighbours in a row share a scale. 0 is the whole row."""

    @property
    def bits(self) -> int:
        return 4 if self.number == "int4" else 8

    @property
    def reach(self) -> float:
        """A group's scale is its largest magnitude over this."""
        return {"int8": 127.5, "fp8": 448.0, "int4": 7.5}[self.number]


CALIBRATED = "w4a16-calibrated"
NUMBERS = {"w8a8": "int8", "fp8": "fp8", "w4a16": "int4", CALIBRATED: "int4", "none": None}
# What vLLM's 4-bit kernels take, cheapest first.
GROUP_SIZES = (128, 64, 32)
# A group of zeros still needs a scale that its dtype holds and whose reciprocal is finite.
SMALLEST_SCALE = {"BF16": 2.0**-100, "F16": 2.0**-24, "F32": 2.0**-100}

_FORMATS = {"int8": "int-quantized", "fp8": "float-quantized", "int4": "pack-quantized"}


def profile_named(text: str) -> str:
    profile = text.strip().lower().replace("_", "-")
    if profile not in NUMBERS:
        raise BadInputError(f"There is no profile {text!r}.", f"Use one of {', '.join(NUMBERS)}.")
    return profile


def quantization_config(scheme: Scheme, ignore: list[str]) -> dict[str, Any]:
    numbers = {
        "type": "float" if scheme.number == "fp8" else "int",
        "num_bits": scheme.bits,
        "symmetric": True,
    }
    weights = {**numbers, "strategy": "channel", "dynamic": False}
    if scheme.group_size:
        weights |= {"strategy": "group", "group_size": scheme.group_size}
    activations = {**numbers, "strategy": "token", "dynamic": True} if scheme.bits == 8 else None
    group = {
        "targets": ["Linear"],
        "format": _FORMATS[scheme.number],
        "weights": weights,
        "input_activations": activations,
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": _FORMATS[scheme.number],
        "config_groups": {"group_0": group},
        "ignore": ignore,
    }
