"""This module finds the fields in which the specs of a batch differ."""

from collections.abc import Sequence
from math import isfinite
from typing import NamedTuple

from tiltyard_gateway.console.spec_values import Value, values_of
from tiltyard_schemas import SubmissionSpec
from tiltyard_schemas.escapes import escaped

_NO_LABEL = Value("not set", literal=False)


class VariedField(NamedTuple):
    path: str
    label: str
    values: list[Value]
    """Each spec has one value here, in their order."""


def varied_fields(specs: Sequence[SubmissionSpec]) -> list[VariedField]:
    """Counts each label as a field. It leaves out `model_name`, which always differs."""
    flat = [
        values_of(spec) | {f"labels.{k}": Value(escaped(v)) for k, v in spec.labels.items()}
        for spec in specs
    ]
    paths = dict.fromkeys(path for each in flat for path in each)
    columns = {path: [each.get(path, _NO_LABEL) for each in flat] for path in paths}
    return [
        VariedField(path, path.removeprefix("generation_params.").removeprefix("formatter."), some)
        for path, some in columns.items()
        if len(set(some)) > 1 and path not in ("model_name", "labels")
    ]


def sort_key(value: Value) -> tuple[float, str]:
    """Sorts numbers as numbers, so that 9 comes before 20."""
    try:
        number = float(value.text)
    except ValueError:
        number = 0
    return number if isfinite(number) else 0, value.text
