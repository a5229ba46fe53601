"""The quantizer and the stress service share this code, which compares a model with its original.

Only `scheduling` and `summary` import more than numpy.
"""

from tiltyard_chassis.errors import BadInputError

REFERENCE_TOP = 256
"""The reference keeps this many tokens at each position, so that it has nearly all the engine's."""
ENGINE_TOP = 20
"""This is the most that vLLM reports by default."""


class UnmeasurableError(BadInputError):
    """Fidelity cannot be measured here. That gives the record a reason, and fails no stage."""
