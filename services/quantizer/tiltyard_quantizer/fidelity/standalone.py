"""`tiltyard quantize --measure` compares an artifact with its original, and needs no engine."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tiltyard_chassis.fidelity import ENGINE_TOP
from tiltyard_chassis.fidelity.summary import compare
from tiltyard_chassis.prompting.model_files import read_model_files
from tiltyard_quantizer.fidelity.original import check_can_run, run_original
from tiltyard_quantizer.fidelity.text import Text, token_sequences
from tiltyard_quantizer.planning.plan import Plan
from tiltyard_schemas.events.fidelity import Fidelity


class Measured(NamedTuple):
    fidelity: Fidelity
    """As vLLM runs the artifact on a GPU."""
    fidelity_weights_only: Fidelity | None
    """For an 8-bit profile: as the built-in engine runs it, with activations unquantized."""

    def as_json(self) -> dict[str, object]:
        return {name: each and each.model_dump() for name, each in self._asdict().items()}

    def lines(self) -> list[str]:
        alone = self.fidelity_weights_only
        return [f"Fidelity: {self.fidelity}", *([f"Weights alone: {alone}"] if alone else [])]


class Measurement:
    """Making one raises if the model or the text is unfit, before anything is quantized."""

    def __init__(self, plan: Plan, text: Text) -> None:
        check_can_run(plan.checkpoint)
        self._plan, self._text = plan, text
        self._sequences = token_sequences(text, read_model_files(plan.small_files.get))

    def run(
        self,
        folder: Path,
        device: str,
        progress: Callable[[str, int, int], None],
        warn: Callable[[str], None],
    ) -> Measured:
        from tiltyard_quantizer.fidelity.forward import predict
        from tiltyard_quantizer.fidelity.served import ServedWeights

        plan, sequences = self._plan, self._sequences
        report = partial(progress, "Running the original")
        original = run_original(plan.checkpoint, sequences, device, report, warn)

        def measure(activations: bool) -> Fidelity:
            weights = ServedWeights(plan, folder, activations=activations)
            report = partial(progress, "Running the artifact")
            served = predict(weights, sequences, device, report, ENGINE_TOP, warn)
            found = compare(original, served, profile=plan.profile, text=self._text.name)
            return found.model_copy(update={"engine": "simulated", "hardware": device})

        scheme = plan.selection.scheme
        return Measured(measure(True), measure(False) if scheme and scheme.bits == 8 else None)
