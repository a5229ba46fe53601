"""This module defines how scales are chosen with no data. Every kernel follows it exactly.

A group's largest weights cost the most when they are rounded, since they tend to meet the largest
activations. Both rules spend their effort on them.

- `signed`, for int4: the weight of the largest magnitude maps to -8, so the scale is negative if
  that weight is positive. It is then exact, where absmax / 7.5 always misses it by half a step, and
  the steps are finer too.
- `search`, for fp8: floats are as precise at one scale as at another, so the row's absmax may map
  to any of fp8's eight largest values. Column i goes in lane i % PEAKS, and the candidate that
  rounds the lanes' largest weights best is taken. The errors are summed as integers, so that the
  order of the sum, which differs between devices, cannot change the choice.
"""

from tiltyard_quantizer.planning.profiles import Scheme

PEAKS = 128
# Candidate k maps the absmax to max(448 - 32 * k, LAST_TOP): 448, 416, ..., 256 and 240.
CANDIDATES = 8
CANDIDATE_STEP = 32.0
LAST_TOP = 240.0
# An error is counted in units of absmax / ERROR_UNITS. The cap lets a sum and its k share an int32.
ERROR_UNITS = 448.0 * 32
MAX_ERROR = 1023.0


def scale_rule(scheme: Scheme) -> str:
    """Returns `absmax`, `signed` or `search`."""
    if scheme.absmax_scales:
        return "absmax"
    return {"int8": "absmax", "int4": "signed", "fp8": "search"}[scheme.weight_type]
