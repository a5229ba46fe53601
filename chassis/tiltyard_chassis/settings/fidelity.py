"""These settings configure the fidelity stage."""

from pathlib import Path

from pydantic import Field

from tiltyard_chassis.settings.core import Section


class FidelitySettings(Section):
    """Fidelity"""

    measure_fidelity: bool = True
    """Each chat model's engine is compared with its original. With false, it is compared only by
    `tiltyard rerun`."""
    fidelity_file: Path | None = None
    """Chat text to compare them on, in any layout of `calibration_file`. By default, a built-in
    set. Text that calibration also uses is left out."""
    fidelity_tokens: int = Field(4096, ge=256, le=16_384)
    """The most tokens of that text that are used."""
    fidelity_max_kl: float | None = Field(None, gt=0)
    """If set, a model whose `fidelity.kl` is higher gets no battles."""
