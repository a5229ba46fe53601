"""This module lists a spec's values for reading. Unlike a form, it tells empty from not set."""

from typing import Any, NamedTuple

from tiltyard_gateway.console.spec_form import FIELDS, texts_of
from tiltyard_schemas import SubmissionSpec


class Value(NamedTuple):
    text: str
    literal: bool = True
    """Otherwise the text describes the value, as `not set` does."""
    default: bool = False


def values_of(spec: SubmissionSpec) -> dict[str, Value]:
    """Returns the value of each field, by its dotted path."""
    texts, defaults, values = texts_of(spec), texts_of(None), {}
    for name in (each.name for each in FIELDS if each.name != "submission_id"):
        value: Any = spec
        for part in name.split("."):
            value = getattr(value, part)
        described = _described(value)
        values[name] = Value(described or texts[name], not described, texts[name] == defaults[name])
    return values


def _described(value: object) -> str | None:
    match value:
        case None:
            return "not set"
        case bool():
            return "yes" if value else "no"
        case "":
            return "an empty string"
        case tuple() | dict() if not value:
            return "none"
    return None
