"""These settings configure the quantizer."""

from pathlib import Path

from pydantic import Field

from tiltyard_chassis.settings.core import Section


class QuantizerSettings(Section):
    """The quantizer"""

    quantize_slots: int = Field(1, ge=1)
    """Models that one replica quantizes at once. One alone can use every core."""
    quantize_device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:[0-9]{1,3})?)$")
    """`auto`, `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU where torch and Triton can use one."""
    quantize_threads: int | None = Field(None, ge=1, le=256)
    """How many shards of one model are quantized at once. By default one for each core, from 8 to
    16."""
    calibration_file: Path | None = None
    """Chat text for the calibrated profiles. By default, a small built-in set."""
    calibration_tokens: int = Field(32_768, ge=256, le=2**22)
    """The most tokens of that text that are used."""
