"""This module defines the quantization profiles and their compressed-tensors configs."""

from typing import Any, NamedTuple

from tiltyard_chassis.errors import BadInputError


class Scheme(NamedTuple):
    """A scheme is a matrix's storage format. All are symmetric, with scales in its own dtype."""

    weight_type: str
    """The type is `int8`, `fp8` or `int4`."""
    group_size: int = 0
    """This many consecutive weights of a row share a scale. 0 means the whole row."""
    absmax_scales: bool = False
    """Every scale is absmax / qmax, as in 0.1.0, whose artifacts a repair must reproduce."""

    @property
    def bits(self) -> int:
        return 4 if self.weight_type == "int4" else 8

    @property
    def qmax(self) -> float:
        """A group's absmax divided by this value is its scale, unless `backends.scales` has a
        better rule for the type."""
        return {"int8": 127.5, "fp8": 448.0, "int4": 7.5}[self.weight_type]


CALIBRATED = "w4a16-calibrated"
SMOOTHED = "w8a8-calibrated"
CALIBRATED_PROFILES = (SMOOTHED, CALIBRATED)
WEIGHT_TYPES = {
    "w8a8": "int8",
    SMOOTHED: "int8",
    "fp8": "fp8",
    "w4a16": "int4",
    CALIBRATED: "int4",
    "none": None,
}
# vLLM's 4-bit kernels accept these group sizes. Larger groups store fewer scales.
GROUP_SIZES = (128, 64, 32)
# A group of zeros still needs a scale that its dtype holds and whose reciprocal is finite.
MIN_SCALE = {"BF16": 2.0**-100, "F16": 2.0**-24, "F32": 2.0**-100}

_FORMATS = {"int8": "int-quantized", "fp8": "float-quantized", "int4": "pack-quantized"}


def parse_profile(text: str) -> str:
    profile = text.strip().lower().replace("_", "-")
    if profile not in WEIGHT_TYPES:
        raise BadInputError(
            f"There is no profile {text!r}.", f"Use one of {', '.join(WEIGHT_TYPES)}."
        )
    return profile


def plain_profile(profile: str) -> str:
    """Returns the profile with the same format that needs no calibration."""
    return profile.removesuffix("-calibrated")


def quantization_config(scheme: Scheme, ignore: list[str]) -> dict[str, Any]:
    common = {
        "type": "float" if scheme.weight_type == "fp8" else "int",
        "num_bits": scheme.bits,
        "symmetric": True,
    }
    weights = {**common, "strategy": "channel", "dynamic": False}
    if scheme.group_size:
        weights |= {"strategy": "group", "group_size": scheme.group_size}
    activations = {**common, "strategy": "token", "dynamic": True} if scheme.bits == 8 else None
    group = {
        "targets": ["Linear"],
        "format": _FORMATS[scheme.weight_type],
        "weights": weights,
        "input_activations": activations,
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": _FORMATS[scheme.weight_type],
        "config_groups": {"group_0": group},
        "ignore": ignore,
    }
