"""This module defines how scales are chosen with no data. Every kernel follows it exactly.

A group's largest weights cost the most when they are rounded, since they tend to meet the largest
activations. Both rules spend their effort on them.

- `range`, for int4: the smallest scale that clips nothing, given that -8 has no counterpart. The
  weight that sets it is then exact, where absmax / 7.5 always misses it by half a step. A negative
  scale would do better still, but vLLM's Marlin misreads one when its activations are int8.
- `search`, for fp8: floats are as precise at one scale as at another, so the scale is free to put
  the row's large weights near values that fp8 has. Column i goes in lane i % PEAKS, and the
  candidate that rounds the lanes' largest weights best is taken. The errors are summed as
  integers, so that the order of the sum, which differs between devices, cannot change the choice.
"""

from tiltyard_quantizer.planning.profiles import Scheme

PEAKS = 32
# Candidate k maps the row's absmax to 448 - k * CANDIDATE_STEP. Together they span an octave.
CANDIDATES = 32
CANDIDATE_STEP = 7.0
# An error is counted in units of absmax / ERROR_UNITS. The cap lets a sum and its k share an int32.
ERROR_UNITS = 448.0 * 32
MAX_ERROR = 1023.0


def scale_rule(scheme: Scheme) -> str:
    """Returns `absmax`, `range` or `search`."""
    if scheme.absmax_scales:
        return "absmax"
    return {"int8": "absmax", "int4": "range", "fp8": "search"}[scheme.weight_type]
