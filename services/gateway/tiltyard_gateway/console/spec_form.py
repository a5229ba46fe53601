"""This module converts a spec to the text of a form's fields and back, without loss."""

import json
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple, get_args

from pydantic import ValidationError

from tiltyard_gateway.routes.submissions import NewSubmission
from tiltyard_schemas import Formatter, GenerationParams, SubmissionSpec
from tiltyard_schemas.escapes import escaped, unescaped
from tiltyard_schemas.spec import (
    ASSISTANT_DEFAULTS,
    ENDPOINT_DEFAULTS,
    PLACEHOLDERS,
    GuardFormat,
    Profile,
    Skippable,
    SubmissionType,
)

WHOLE_FORM = ""
FILLED_AS_ASSISTANT = "filled_as_assistant"
"""This hidden field marks a form that was filled from an assistant's spec."""
FieldKind = Literal[
    "text", "exact", "lines", "labels", "check", "choice", "endpoint", "head", "json"
]


class Field(NamedTuple):
    name: str
    """The name is the field's dotted path in the spec."""
    label: str
    kind: FieldKind = "text"
    """In `exact` text and in `lines`, spaces count, and a line break is written `\\n`."""
    hint: str = ""
    choices: tuple[str, ...] = ()


_SKIPPABLE = ", ".join(get_args(Skippable))
SECTIONS: dict[str, list[Field]] = {
    "Model": [
        Field(
            "model_repo",
            "Repo",
            hint="A model or a LoRA adapter: owner/name, its address, or a folder that is allowed",
        ),
        Field(
            "endpoint",
            "Endpoint",
            "endpoint",
            "An outside model, in place of a repo. The operator keeps its address and its key. "
            "Fields that you leave unchanged take an endpoint's defaults.",
        ),
        Field("model_name", "Name", hint="Optional"),
        Field(
            "assistant",
            "Serve it as an assistant",
            "check",
            "For a model with its own chat template. Otherwise it plays a role, in one line. "
            "Fields that you leave unchanged take an assistant's defaults.",
        ),
        Field("profile", "Quantization", "choice", choices=("", *get_args(Profile))),
        Field("labels", "Labels", "labels", "One name=value on each line"),
    ],
    "If it is a LoRA adapter": [
        Field("base_model", "Base model", hint="By default, the one that its config names"),
        Field(
            "merge_adapter",
            "Merge the adapter into its base",
            "check",
            "It then gets an engine of its own. Otherwise its base's engine loads it, if it can.",
        ),
    ],
    "Sampling": [
        *(
            Field(f"generation_params.{name}", name)
            for name in GenerationParams.model_fields
            if name != "stopping_words"
        ),
        Field("generation_params.stopping_words", "stopping_words", "lines", "One on each line"),
    ],
    "Formatter": [
        *(Field(f"formatter.{name}", name, "exact") for name in PLACEHOLDERS),
        Field("formatter.truncate_by_message", "Drop whole turns that do not fit", "check"),
        Field("formatter.truncation_step", "truncation_step", hint="Tokens. It keeps the cache"),
        Field("use_chat_template", "Use the model's own chat template instead", "check"),
        Field("chat_template_kwargs", "Its variables", "json", 'As {"enable_thinking": true}'),
    ],
    "More": [
        Field("submission_id", "Id", hint="By default the name, with a version"),
        Field("revision", "Revision", hint="A branch, tag or commit"),
        Field("dedicated", "Give it an engine of its own", "check"),
        Field("skip", "Stages to skip", "lines", f"One on each line: {_SKIPPABLE}"),
        Field("submission_type", "Type", "choice", choices=get_args(SubmissionType)),
        Field("developer_uid", "Owner"),
        Field("ranking_group", "Ranking group"),
        Field("hardware", "Hardware class"),
        Field("priority", "Priority for GPUs"),
        Field("reward_model", "Reward model", hint="Empty picks by log-probability"),
        Field("guard_model", "Guard model", hint="Empty uses the operator's judge"),
        Field("members", "A blend's members", "lines", "One id on each line"),
        Field("reward_head", "A reward model's head", "head", 'A label, or {"label": weight}'),
        Field("guard_format", "A guard's format", "choice", choices=("", *get_args(GuardFormat))),
        Field("unsafe_labels", "A classifier's unsafe labels", "lines", "One on each line"),
    ],
}
FIELDS = [field for fields in SECTIONS.values() for field in fields]
_NULL_WHEN_EMPTY = ("reward_model", "guard_model")


def texts_of(spec: SubmissionSpec | None) -> dict[str, str]:
    """Returns each field's text for the spec, or for the defaults if there is none."""
    texts = {FILLED_AS_ASSISTANT: "on"} if spec and (spec.assistant or spec.endpoint) else {}
    for field in FIELDS:
        value: Any = spec or SubmissionSpec.model_construct()
        for name in field.name.split("."):
            value = getattr(value, name, None)
        if field.kind == "labels":
            value = [f"{name}={text}" for name, text in value.items()]
        if field.kind in ("lines", "labels"):
            value = "\n".join(map(escaped, value))
        elif field.kind == "exact":
            value = escaped(value)
        elif field.kind == "check":
            value = "on" * value
        elif field.kind == "json":
            value = value or None
        texts[field.name] = json.dumps(value) if isinstance(value, dict) else _text(value)
    return texts


def _text(value: object) -> str:
    return "" if value is None else str(value)


def _value(field: Field, text: str) -> Any:
    lines = [unescaped(line) for line in text.split("\n") if line]
    match field.kind:
        case "exact":
            return unescaped(text)
        case "lines":
            return lines
        case "labels":
            if any("=" not in line for line in lines if line.strip()):
                raise ValueError("write each label as name=value")
            return dict(line.split("=", 1) for line in lines if line.strip())
        case "check":
            return bool(text)
        case "head" if text.lstrip().startswith("{"):
            return json.loads(text)
        case "json" if text.strip():
            return json.loads(text)
    return text.strip() or None


def _left_to_the_assistant(texts: Mapping[str, str]) -> set[str]:
    """Returns the fields that still show a role-play's defaults, though it is an assistant."""
    endpoint = texts.get("endpoint", "").strip()
    if not (endpoint or texts.get("assistant")) or texts.get(FILLED_AS_ASSISTANT):
        return set()
    defaults = ENDPOINT_DEFAULTS if endpoint else ASSISTANT_DEFAULTS
    names = [f"{part}.{name}" for part, some in defaults.items() for name in some]
    blank = texts_of(None)
    return {n for n in ("use_chat_template", *names) if texts.get(n, "") == blank[n]}


def _fields_of(texts: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    fields: dict[str, Any] = {}
    problems, unchanged = {}, _left_to_the_assistant(texts)
    for field in (each for each in FIELDS if each.name not in unchanged):
        try:
            value = _value(field, texts.get(field.name, ""))
        except (ValueError, RecursionError) as error:
            problems[field.name] = str(error)
            continue
        if value is not None or field.name in _NULL_WHEN_EMPTY:
            section, _, name = field.name.rpartition(".")
            (fields.setdefault(section, {}) if section else fields)[name] = value
    return fields, problems


def read_form(texts: Mapping[str, str]) -> NewSubmission | dict[str, str]:
    """Returns the submission, or else an error message for each invalid field."""
    fields, problems = _fields_of(texts)
    try:
        submission = NewSubmission.model_validate(fields)
    except ValidationError as error:
        for each in error.errors():
            message = each["msg"].removeprefix("Value error, ")
            path = ".".join(map(str, each["loc"]))
            # A rule about several fields starts with the name of the one to change.
            names = (field.name for field in FIELDS if (path or message).startswith(field.name))
            problems.setdefault(next(names, WHOLE_FORM), message)
        return problems
    return problems or submission


def endpoint_problem(texts: Mapping[str, str], endpoints: Collection[str]) -> dict[str, str]:
    """Refuses an endpoint that is not set up. It does not quote the text, which may be a key."""
    if texts.get("endpoint", "").strip() in ("", *endpoints):
        return {}
    return {"endpoint": "That endpoint is not set up here. Choose one of these, or name a repo."}


def read_formatter(texts: Mapping[str, str]) -> Formatter:
    return Formatter.model_validate(_fields_of(texts)[0]["formatter"])
