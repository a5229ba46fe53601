"""The gateway takes and returns these types for one chat turn."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from tiltyard_schemas.spec import Name, SpecSection
from tiltyard_schemas.strict import Strict
from tiltyard_schemas.template_arguments import TemplateArguments


def whole_characters(text: Any) -> Any:
    """Replaces a lone surrogate, such as half an emoji. JSON can carry one, and UTF-8 cannot."""
    if not isinstance(text, str) or text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


Text = Annotated[str, BeforeValidator(whole_characters)]
ShortText = Annotated[Name, BeforeValidator(whole_characters)]


def _as_user_id(given: Any) -> Any:
    return whole_characters(given if isinstance(given, str) else str(given))


UserId = Annotated[str, BeforeValidator(_as_user_id)]
"""An app's id for one of its users. The number 7 and the text "7" are the same user."""
ShortUserId = Annotated[Name, BeforeValidator(_as_user_id)]


class ChatMessage(Strict):
    sender: ShortText
    """The bot's turns are those whose sender is `bot_name`. All others are the user's."""
    message: Text


class ChatRequest(SpecSection):
    """A chat request holds the conversation that the bot is to reply to."""

    always_written = "memory prompt chat_history bot_name user_name"

    memory: Text = ""
    """The bot's persona, which is part of every prompt."""
    prompt: Text = ""
    """The scene, or example dialogue, before the first turn."""
    chat_history: tuple[ChatMessage, ...] = Field((), max_length=10_000)
    bot_name: ShortText = "Bot"
    user_name: ShortText = "User"
    chat_template_kwargs: TemplateArguments = Field(default_factory=dict)
    """Variables for the model's chat template, which override the spec's."""

    def __hash__(self) -> int:
        return hash((self.memory, self.prompt, self.chat_history, self.bot_name, self.user_name))


class ChatTurn(ChatRequest):
    """A turn is a chat request from a known user."""

    user: UserId | None = None
    """It decides which arm of a canary or an experiment answers. No model sees it."""


class ChatWarning(BaseModel):
    """A warning says how a request was changed so that it could be answered."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    code: str
    """`input_truncated`, `max_tokens_lowered`, `seed_ignored`, `unknown_fields`, `fell_back` or
    `not_running`."""
    message: str


class ChatReply(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=(), use_attribute_docstrings=True)

    model_input: str
    """The exact text that the model was given. For an endpoint, its messages as JSON."""
    model_output: str
    model_name: str
    """The id of the submission that wrote the reply: for a blend, the member."""
    reasoning: str | None = None
    """What the model thought before it replied. It is no part of `model_output`."""
    warnings: tuple[ChatWarning, ...] = ()
    kept_messages: tuple[dict[str, str], ...] | None = None
    """What truncation left of the conversation, as OpenAI's messages. Null if it left all."""
    completion_id: str | None = None
    """The id to give feedback for."""
