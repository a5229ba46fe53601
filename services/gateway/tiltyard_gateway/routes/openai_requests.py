"""This module parses OpenAI's chat completion request into a conversation and overrides."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from tiltyard_chassis.prompting.conversation import Conversation, Part, parts_of_messages
from tiltyard_gateway.routes.openai_fields import unknown_fields
from tiltyard_schemas.api.chat import ChatWarning, ShortText, Text, UserId
from tiltyard_schemas.template_arguments import TemplateArguments

_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "best_of"),
}


class TextPart(BaseModel):
    type: Literal["text"]
    text: Text


class Message(BaseModel):
    """A past turn's `reasoning` is left out of the prompt, as chat templates leave it out."""

    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart] = Field([], fail_fast=True)
    """The content may also be a string."""
    name: ShortText | None = None
    reasoning: Any = Field(None, validation_alias=AliasChoices("reasoning", "reasoning_content"))

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name in ("tool_calls", "function_call", "audio", "tools"):
            if data.get(name):
                raise ValueError(f"{name} is not supported; leave it out")
        content = data.get("content")
        if isinstance(content, str | None):
            content = [{"type": "text", "text": content or data.get("refusal") or ""}]
        return {**data, "content": content, "name": data.get("name") or None}

    @property
    def plain(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        text = "\n".join(part.text for part in self.content)
        return {"role": role, "content": text, **({"name": self.name} if self.name else {})}


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class ChatCompletionRequest(BaseModel):
    """A sampling parameter that is left out comes from the submission's spec."""

    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True)

    model: Text
    """A submission's id, an alias, or an experiment's name."""
    messages: list[Message] = Field(min_length=1, max_length=10_000, fail_fast=True)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=1_000_000)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=10)
    best_of: int | None = Field(None, ge=1, le=16)
    """With 1, a stream carries each token as it is written."""
    n: int = Field(1, ge=1, le=16)
    """How many of the replies to return, best first."""
    max_completion_tokens: int | None = Field(None, ge=1)
    """It can lower the spec's `max_output_tokens`, and not raise it. -1 sets no limit."""
    max_tokens: int | None = Field(None, ge=1)
    stop: Annotated[list[ShortText], Field(max_length=64, fail_fast=True)] = []
    """One string or several, which add to the spec's stopping words."""
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    chat_template_kwargs: TemplateArguments = Field(default_factory=dict)
    """Variables for the model's chat template, which override the spec's."""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    """It goes to the chat template, and any but `none` turns thinking on."""
    include_reasoning: bool = True
    continue_final_message: bool = False
    """Continue the last message, which is the assistant's, instead of starting a new one."""
    add_generation_prompt: bool | None = None
    """If given, it must be the opposite of `continue_final_message`."""
    user: UserId | None = None
    """It decides which arm of a canary or an experiment answers. No model sees it."""
    safety_identifier: UserId | None = None
    """OpenAI's newer field stands in where there is no `user`."""
    ignored: SkipJsonSchema[list[str]] = []

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {name: value for name, value in data.items() if value is not None}
        data["ignored"] = unknown_fields(data, cls.model_fields.keys() - {"ignored"})
        for name in ("max_tokens", "max_completion_tokens"):
            if data.get(name) == -1:
                del data[name]
        stop = data.get("stop")
        if isinstance(stop, str | list):
            data["stop"] = [w for w in ([stop] if isinstance(stop, str) else stop) if w != ""]
        return data

    @model_validator(mode="after")
    def _ends_where_a_reply_can_start(self) -> Self:
        if self.add_generation_prompt == self.continue_final_message:
            raise ValueError(
                "add_generation_prompt must be the opposite of continue_final_message; leave it out"
            )
        if self.continue_final_message and self.messages[-1].role != "assistant":
            raise ValueError("continue_final_message needs a last message from the assistant")
        if self.continue_final_message and self.messages[-1].reasoning:
            raise ValueError("continue_final_message cannot use `reasoning`; put it in `content`")
        return self

    @property
    def conversation(self) -> Conversation:
        """Converts the messages. A side that has one name goes by it throughout."""
        memory, *turns = parts_of_messages([each.plain for each in self.messages])
        users = {t.name for t in turns if t.kind == "user" and t.name}
        latest_bot = next((t.name for t in turns[::-1] if t.kind == "bot" and t.name), "Bot")
        user = users.pop() if len(users) == 1 else "User"
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        parts, arguments = [memory, Part("prompt", ""), *turns], self.chat_template_kwargs | effort
        return Conversation(parts, latest_bot, user, arguments, self.continue_final_message)

    @property
    def warnings(self) -> list[ChatWarning]:
        message = f"These fields are unknown, and had no effect: {', '.join(self.ignored)}."
        return [ChatWarning(code="unknown_fields", message=message)] if self.ignored else []

    @property
    def overrides(self) -> dict[str, Any]:
        changes = self.model_dump(include=_SAMPLING, exclude_none=True)
        if self.top_p == 0:  # OpenAI takes this as greedy decoding; vLLM refuses it.
            changes |= {"top_p": 1.0, "temperature": 0.0}
        if limit := self.max_completion_tokens or self.max_tokens:
            changes["max_output_tokens"] = limit
        return {**changes, "stopping_words": self.stop}
