"""A gate is a condition on a record, such as `throughput_3p7s>=1.2`. It is never `eval`ed."""

import operator
import re
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from math import inf
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel

from tiltyard_chassis.errors import BadInputError, TiltyardError
from tiltyard_schemas import SubmissionRecord
from tiltyard_schemas.events.checks import NAME_PATTERN

_COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}
_GATE = re.compile(r"([\w.@-]+)\s*(>=|<=|==|!=|>|<)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")
_CHECK_FIGURE = re.compile(rf"checks\.({NAME_PATTERN})\.({NAME_PATTERN})")
_PERCENTILES = "stress.percentiles."
_BOUNDS = {
    "throughput_3p7s": "throughput_3p7s_at_least",
    "conversation_throughput": "conversation_throughput_at_least",
    "performance.throughput_3p7s": "performance.throughput_3p7s_at_least",
    "performance.throughput_at_budget": "performance.throughput_at_least",
    "performance.cost_per_thousand_requests": "performance.cost_at_most",
    "performance.conversations.throughput_at_budget": "conversation_throughput_at_least",
}
"""A model that never reached the latency budget has these bounds in place of those figures."""


class GateMissedError(TiltyardError):
    """The submission failed, missed a gate or timed out. `record` is its last record."""

    record: SubmissionRecord


class Gate(NamedTuple):
    figure: str
    comparison: str
    bound: float

    def __str__(self) -> str:
        return f"{self.figure}{self.comparison}{self.bound:g}"

    @property
    def check(self) -> str | None:
        """This names the outside check whose figure it is, if it is one's."""
        return match[1] if (match := _CHECK_FIGURE.fullmatch(self.figure)) else None

    def miss(self, record: SubmissionRecord) -> str | None:
        """Describes how the record misses this gate, or returns None. An absent figure misses."""
        value = _value_at(record, self.figure)
        if (report := record.checks.get(self.check or "")) and report.figures:
            value = report.figures.get(self.figure.rpartition(".")[2])
            if value is None:
                return f"{self} (the check reported only {', '.join(report.figures)})"
        if value is None and self.figure in _BOUNDS:
            return self._miss_by_bound(record, _BOUNDS[self.figure])
        if value is not None and _COMPARISONS[self.comparison](value, self.bound):
            return None
        if value is None and self.figure.startswith("fidelity.") and not record.fidelity:
            return self._not_measured(record.fidelity_reason)
        if value is None:
            return f"{self} (not measured)"
        if record.safety and self.figure in ("family_friendly_score", "safety.score"):
            return f"{self} (it is {value:.6g}, in {record.safety.shown.caveats})"
        return f"{self} (it is {value:.6g})"

    def _not_measured(self, reason: str | None) -> str:
        because = f". {reason.removesuffix('.')}" if reason else ""
        return f"{self} (not measured{because})"

    def _miss_by_bound(self, record: SubmissionRecord, path: str) -> str | None:
        """A bound passes the gate only if every value that it allows would."""
        if (known := _value_at(record, path)) is None:
            profile = record.performance
            reason = profile.reason if profile and "conversation" not in path else None
            return self._not_measured(reason)
        side, far = ("at most", -inf) if path.endswith("at_most") else ("at least", inf)
        holds = _COMPARISONS[self.comparison]
        allowed = [known, far, *([self.bound] if (self.bound > known) == (far > 0) else [])]
        if all(holds(each, self.bound) for each in allowed):
            return None
        return f"{self} (it is {side} {known:.6g}; the profile never reached the latency budget)"


def _value_at(record: SubmissionRecord, path: str) -> Any:
    value: Any = record
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
    return value


def parse_gate(text: str) -> Gate:
    match = _GATE.fullmatch(text.strip()[:300])
    if match is None:
        raise BadInputError(
            f"The gate {text[:100]!r} cannot be read.",
            "Write a figure, a comparison and a number, in quotes: 'throughput_3p7s>=1.2'.",
        )
    figure, known = match[1].lower(), _numeric_paths(SubmissionRecord)
    if figure.partition(".")[0] in ("check", "checks"):
        if not _CHECK_FIGURE.fullmatch(figure):
            raise BadInputError(
                f"{figure!r} names no figure of an outside check.",
                "Write it as checks.NAME.FIGURE. The stress check's figures are under `stress`.",
            )
    elif figure not in known and not re.fullmatch(rf"{_PERCENTILES}\d+", figure):
        close = get_close_matches(figure, known, n=3, cutoff=0.5) or known[:12]
        raise BadInputError(f"A record has no figure {figure!r}.", f"Try {', '.join(close)}.")
    return Gate(figure, match[2], float(match[3]))


def _numeric_paths(model: type[BaseModel]) -> list[str]:
    """Returns the dotted paths of a model's numeric fields."""
    found = []
    for name, field in model.model_fields.items():
        kinds = get_args(field.annotation) if type(None) in get_args(field.annotation) else ()
        for kind in kinds or (field.annotation,):
            if kind in (int, float):
                found.append(name)
            elif isinstance(kind, type) and issubclass(kind, BaseModel) and kind is not model:
                found += [f"{name}.{path}" for path in _numeric_paths(kind)]
    return found


def needed_by(gates: Sequence[Gate]) -> str:
    """Returns the goal that a submission must reach before the gates' figures exist."""
    top_level = {gate.figure.partition(".")[0] for gate in gates}
    if top_level & {"celo_rating", "win_ratio", "num_battles", "num_wins", "rating"}:
        return "rated"
    return "measured" if top_level - {"checks"} else "deployed"


def unreported(record: SubmissionRecord, gates: Sequence[Gate]) -> list[str]:
    """Returns the gates' outside checks that have not reported, or are running."""
    ended = {name for name, report in record.checks.items() if report.state != "running"}
    return sorted({gate.check for gate in gates if gate.check} - ended)
