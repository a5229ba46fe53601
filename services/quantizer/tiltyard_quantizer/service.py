"""The quantizer consumes SubmissionCreated, and publishes Quantized or its failure. It also
consumes StressChecked, and publishes ReferenceComputed or its failure."""

from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.service import Service
from tiltyard_chassis.runtime.stage_runner import Handler
from tiltyard_quantizer.fidelity.stage import compute_reference
from tiltyard_quantizer.stage import quantize_submission


def build(context: Context) -> Service:
    slots = context.settings.quantize_slots
    # The reference has a slot of its own, so that no submission waits behind one to be deployed.
    return Service(
        handlers=[
            Handler("quantize", quantize_submission, slots),
            Handler("reference", compute_reference),
        ]
    )
