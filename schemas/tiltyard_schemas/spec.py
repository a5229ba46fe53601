"""A submitter sends a spec, which refuses fields that it does not know."""

import re
from functools import cache
from string import Formatter as TemplateParser
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from tiltyard_schemas.repos import is_repo_or_folder, split_repo
from tiltyard_schemas.strict import Strict
from tiltyard_schemas.template_arguments import TemplateArguments

ID_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"
ID_RULE = "up to 128 letters, digits, dots, dashes and underscores, starting with a letter or digit"

SubmissionId = Annotated[str, StringConstraints(pattern=ID_PATTERN)]
Name = Annotated[str, StringConstraints(min_length=1, max_length=200)]
Template = Annotated[str, StringConstraints(max_length=20_000)]
SubmissionType = Literal["chat", "reward", "guard", "blend"]
Profile = Literal["w8a8", "w8a8-calibrated", "fp8", "w4a16", "w4a16-calibrated", "none"]
Skippable = Literal["profile", "safety", "evaluation", "fidelity"]
GuardFormat = Literal[
    "llama-guard",
    "granite-guardian",
    "granite-guardian-4.1",
    "qwen3guard",
    "shieldgemma",
    "classifier",
]

PLACEHOLDERS = {
    "memory_template": ("memory", "bot_name", "user_name"),
    "prompt_template": ("prompt", "bot_name", "user_name"),
    "bot_template": ("message", "bot_name", "user_name"),
    "user_template": ("message", "bot_name", "user_name"),
    "response_template": ("bot_name", "user_name"),
}

ASSISTANT_DEFAULTS: dict[str, dict[str, Any]] = {
    "generation_params": {
        "stopping_words": (),
        "max_input_tokens": 2048,
        "max_output_tokens": 512,
        "best_of": 1,
        "temperature": 0.7,
    },
    "formatter": {"truncate_by_message": True},
}
"""An assistant's spec gets these when it is first read, and from then on states them."""
ENDPOINT_DEFAULTS = ASSISTANT_DEFAULTS | {
    "generation_params": ASSISTANT_DEFAULTS["generation_params"] | {"temperature": 1.0, "top_k": 0}
}
"""An endpoint's spec gets these instead. Many hosted models refuse any other sampling."""


def is_submission_id(text: str) -> bool:
    return re.fullmatch(ID_PATTERN, text) is not None


def id_stem(name: str) -> str:
    """Turns a model's name into the start of an id."""
    return re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-.")[:80] or "model"


class SpecSection(Strict):
    """A reader refuses a field that it does not know, so one that was added after 0.1.0 is left
    out while it has its default. That default must therefore never change."""

    always_written: ClassVar[str]
    """These are the fields of 0.1.0. Never add to them."""

    # With a return type, the JSON Schema would describe that type, and not the fields.
    @model_serializer(mode="wrap")
    def _omit_unused_new_fields(self, write: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        written = write(self)
        for name, default in _new_defaults(type(self)):
            if name in written and getattr(self, name) == default:
                del written[name]
        return written


@cache
def _new_defaults(section: type[SpecSection]) -> list[tuple[str, object]]:
    old, fields = section.always_written.split(), section.__pydantic_fields__.items()
    return [(n, each.get_default(call_default_factory=True)) for n, each in fields if n not in old]


class GenerationParams(SpecSection):
    """These parameters say how replies are sampled."""

    always_written = """temperature top_p min_p top_k presence_penalty frequency_penalty
        stopping_words max_input_tokens max_output_tokens best_of"""

    temperature: float = Field(1.0, ge=0, le=2)
    """0 always takes the likeliest token."""
    top_p: float = Field(1.0, gt=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    top_k: int = Field(40, ge=-1, le=1_000_000)
    """0 or -1 considers every token."""
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=10)
    """Above 1, a token that is in the prompt or the reply so far is less likely."""
    stopping_words: tuple[Name, ...] = Field(("\n",), max_length=64)
    """A reply ends before the first of these. They do not apply to reasoning."""
    max_input_tokens: int = Field(1024, ge=1, le=1_048_576)
    max_output_tokens: int = Field(64, ge=1, le=131_072)
    best_of: int = Field(8, ge=1, le=16)
    """How many replies are written for each turn. One is picked."""

    @property
    def candidates(self) -> int:
        """This many replies are really written: at temperature 0 all would be the same."""
        return self.best_of if self.temperature > 1e-5 else 1


class Formatter(SpecSection):
    """A formatter turns a conversation into the model's input. Write a literal brace twice."""

    always_written = """memory_template prompt_template bot_template user_template
        response_template truncate_by_message"""

    memory_template: Template = "{bot_name}'s Persona: {memory}\n####\n"
    prompt_template: Template = "{prompt}\n<START>\n"
    bot_template: Template = "{bot_name}: {message}\n"
    user_template: Template = "{user_name}: {message}\n"
    response_template: Template = "{bot_name}:"
    truncate_by_message: bool = False
    """Drop whole turns that do not fit, instead of cutting the oldest one short."""
    truncation_step: int | None = Field(None, ge=0, le=1_048_576)
    """Move the start of a conversation that is too long only in steps of this many tokens, so that
    the engine's prefix cache still holds it. The model sees up to that many fewer. 0 is off."""

    @field_validator("truncation_step")
    @classmethod
    def _zero_is_off(cls, step: int | None) -> int | None:
        return step or None

    @field_validator(*PLACEHOLDERS)
    @classmethod
    def _named_placeholders_only(cls, template: str, info: ValidationInfo) -> str:
        allowed = PLACEHOLDERS[str(info.field_name)]
        choices = ", ".join(f"{{{name}}}" for name in allowed)
        remedy = f"use {choices}, and write a literal brace twice"
        try:
            parts = list(TemplateParser().parse(template))
        except ValueError:
            raise ValueError(f"unmatched brace; {remedy}") from None
        for _, name, format_spec, conversion in parts:
            if name is not None and name not in allowed:
                raise ValueError(f"unknown placeholder {{{name}}}; {remedy}")
            if format_spec or conversion:
                raise ValueError(f"the placeholder {{{name}}} takes no ':' or '!' part; {remedy}")
        return template

    @property
    def templates(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in PLACEHOLDERS}


class SubmissionSpec(SpecSection):
    """A spec names a model, and says how to serve it."""

    always_written = """model_repo revision model_name developer_uid submission_type ranking_group
        profile hardware priority labels generation_params formatter use_chat_template reward_model
        guard_model members reward_head guard_format unsafe_labels attempt retry_token"""

    model_repo: Annotated[str, StringConstraints(min_length=1, max_length=1024)] | None = None
    """A Hugging Face repo (`owner/name`, with `@revision`, or its address), or a folder that
    the operator allows: an absolute path, or `s3://bucket/folder`. It holds a whole model or a PEFT
    LoRA adapter. A blend and an endpoint have none."""
    revision: Name | None = None
    """A branch, tag or commit of the repo. The record shows the commit that was used."""
    base_model: Annotated[str, StringConstraints(min_length=1, max_length=1024)] | None = None
    """For an adapter: its base, written like `model_repo`. By default, the one that its
    `adapter_config.json` names."""
    merge_adapter: bool = False
    """Merge the adapter into its base, even if an engine could load it as it is."""
    endpoint: SubmissionId | None = None
    """An outside model from the operator's `endpoints`, in place of a `model_repo`. It has an
    assistant's defaults, but a `temperature` of 1 and no `top_k`."""
    dedicated: bool = False
    """Give it an artifact and an engine of its own, which no other submission shares."""
    skip: tuple[Skippable, ...] = ()
    """These stages run only when `tiltyard rerun` asks for them."""
    model_name: Name | None = None
    developer_uid: Name | None = None
    """Who submitted it."""
    submission_type: SubmissionType = "chat"
    ranking_group: SubmissionId | None = None
    """Only submissions of one group meet in battles. By default `single`, or `blended`."""
    profile: Profile | None = None
    """How to quantize. By default, what suits the hardware."""
    hardware: Name | None = None
    """A class in the operator's hardware table. By default, the operator's default."""
    priority: int = Field(0, ge=-100, le=100)
    """Where GPUs are short, a higher one is deployed first."""
    labels: dict[Name, Annotated[str, StringConstraints(max_length=1000)]] = Field(
        default_factory=dict, max_length=64
    )
    generation_params: GenerationParams = GenerationParams()
    formatter: Formatter = Formatter()
    use_chat_template: bool = False
    """Format with the model's own chat template, not the formatter's templates."""
    assistant: bool = False
    """Serve it as an assistant: with its own chat template and, unless they are given, no
    stopping words, one reply for each turn, and longer token limits."""
    chat_template_kwargs: TemplateArguments = Field(default_factory=dict)
    """Variables for the chat template. Thinking is off unless `enable_thinking` is true."""
    reward_model: SubmissionId | None = "default"
    """The reward submission that picks among the replies. `default` is the operator's. With
    none, the reply with the highest mean log-probability is picked."""
    guard_model: SubmissionId | None = "default"
    """The guard submission that judges safety. `default` is the operator's. With none, the
    operator's judge does."""
    members: tuple[SubmissionId, ...] = Field((), max_length=64)
    """A blend's chat submissions. One of them, picked uniformly, answers each turn."""
    reward_head: Name | dict[Name, float] | None = None
    """For a reward model with several heads: the label of one, or a weight for each label."""
    guard_format: GuardFormat | None = None
    """For a guard model: how it is asked, and how it answers."""
    unsafe_labels: tuple[Name, ...] = Field((), max_length=256)
    """For a guard that is a classifier: the labels that mean unsafe."""

    @model_validator(mode="before")
    @classmethod
    def _read_repo_as_pasted(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(data.get("model_repo"), str):
            return data
        repo, revision = split_repo(data["model_repo"])
        if revision and data.get("revision") not in (None, revision):
            raise ValueError("model_repo and revision name different revisions; keep one")
        return {**data, "model_repo": repo, "revision": revision or data.get("revision")}

    @model_validator(mode="before")
    @classmethod
    def _fill_in_an_assistants_defaults(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if not (data.get("endpoint") or _is_true(data.get("assistant", False))):
            return data
        data = {"use_chat_template": True, **data}
        sections = ENDPOINT_DEFAULTS if data.get("endpoint") else ASSISTANT_DEFAULTS
        for section, defaults in sections.items():
            given = data.get(section, {})
            if isinstance(given, SpecSection):
                given = {name: getattr(given, name) for name in given.model_fields_set}
            if isinstance(given, dict):
                data[section] = defaults | given
        return data

    @field_validator("submission_type", "profile", "guard_format", mode="before")
    @classmethod
    def _keyword_in_any_case(cls, keyword: Any) -> Any:
        return keyword.strip().lower() if isinstance(keyword, str) else keyword

    @field_validator("skip", mode="before")
    @classmethod
    def _stages_in_any_order(cls, stages: Any) -> Any:
        stages = stages.split(",") if isinstance(stages, str) else stages
        if isinstance(stages, list | tuple) and all(isinstance(each, str) for each in stages):
            return sorted({each.strip().lower() for each in stages} - {""})
        return stages

    @field_validator("model_repo")
    @classmethod
    def _repo_or_folder(cls, repo: str | None) -> str | None:
        if repo is not None and not is_repo_or_folder(repo):
            # The value is not quoted: a pasted address may hold a token.
            raise ValueError(
                "give a Hugging Face repo as owner/name, an absolute path, or s3://bucket/folder"
            )
        return repo

    @field_validator("base_model")
    @classmethod
    def _base_as_pasted(cls, base: str | None) -> str | None:
        if base is None:
            return None
        repo, revision = split_repo(base)
        cls._repo_or_folder(repo)
        return f"{repo}@{revision}" if revision else repo

    @model_validator(mode="after")
    def _fields_suit_the_type(self) -> Self:
        kind = self.submission_type
        if kind == "blend":
            if self.model_repo:
                raise ValueError("a blend has members and no model_repo; remove model_repo")
            if len(self.members) < 2 or len(set(self.members)) < len(self.members):
                raise ValueError("a blend needs two or more members, each named once")
        elif not (self.model_repo or self.endpoint):
            raise ValueError("model_repo is missing; name a Hugging Face repo, such as owner/name")
        if kind == "guard" and not self.guard_format:
            raise ValueError(f"a guard needs guard_format: {', '.join(get_args(GuardFormat))}")
        if (self.guard_format == "classifier") != bool(self.unsafe_labels):
            raise ValueError("guard_format 'classifier' and unsafe_labels go together; give both")
        for name, owner in (
            ("members", "blend"),
            ("reward_head", "reward"),
            ("guard_format", "guard"),
            ("assistant", "chat"),
            ("endpoint", "chat"),
        ):
            if getattr(self, name) and kind != owner:
                raise ValueError(f"{name} needs submission_type '{owner}'; set it or drop {name}")
        return self

    @model_validator(mode="after")
    def _fields_suit_the_weights(self) -> Self:
        if self.endpoint and self.model_repo:
            raise ValueError("an endpoint has no model_repo; keep one of the two")
        for name in ("base_model", "merge_adapter", "dedicated"):
            if getattr(self, name) and self.endpoint:
                raise ValueError(f"{name} does not apply to an endpoint; drop {name}")
            if getattr(self, name) and not self.model_repo:
                raise ValueError(f"{name} needs a model_repo; drop {name}")
        return self

    @model_validator(mode="after")
    def _fields_suit_an_endpoint(self) -> Self:
        if not self.endpoint:
            return self
        for name in ("revision", "profile", "hardware", "priority"):
            if getattr(self, name):
                raise ValueError(f"{name} does not apply to an endpoint; drop {name}")
        if not self.use_chat_template:
            raise ValueError("use_chat_template is always true for an endpoint; drop it")
        if self.formatter.templates != Formatter().templates:
            raise ValueError("an endpoint is sent messages; drop the formatter's templates")
        return self

    @model_validator(mode="after")
    def _fields_suit_the_prompt(self) -> Self:
        if self.assistant and not self.use_chat_template:
            raise ValueError("assistant uses the chat template; drop use_chat_template: false")
        if self.assistant and self.formatter.templates != Formatter().templates:
            raise ValueError("assistant uses the chat template; drop the formatter's templates")
        step, window = self.formatter.truncation_step, self.generation_params.max_input_tokens
        if step and self.members:
            raise ValueError(
                "formatter.truncation_step does not apply to a blend; set its members'"
            )
        if step and step >= window:
            raise ValueError(
                f"formatter.truncation_step must be less than max_input_tokens, which is {window}; "
                "a quarter of that suits most chats"
            )
        templated = self.use_chat_template or self.guard_format not in (None, "classifier")
        if self.chat_template_kwargs and (self.members or not templated):
            raise ValueError(
                "chat_template_kwargs needs a model's own chat template; "
                "set assistant or use_chat_template on that model, or drop it"
            )
        return self

    @property
    def chats(self) -> bool:
        """Says whether it generates replies. Models that only score skip safety and battles."""
        return self.submission_type in ("chat", "blend")

    @property
    def skipped(self) -> tuple[Skippable, ...]:
        """These stages run only on request. An endpoint's profile is one, as calls cost money."""
        return (*self.skip, "profile") if self.endpoint else self.skip

    @property
    def group(self) -> str:
        return self.ranking_group or ("blended" if self.submission_type == "blend" else "single")


def _is_true(value: Any) -> bool:
    """Reads a flag as its field will, since a YAML file gives it as text."""
    if isinstance(value, bool):
        return value
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        return False
