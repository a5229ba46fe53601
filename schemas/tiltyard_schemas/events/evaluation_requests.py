"""These events ask for an evaluation. They hold users' text, so their topic expires."""

import re
from collections.abc import Sequence
from hashlib import blake2b
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator

from tiltyard_schemas.api.chat import ChatRequest, Text, whole_characters
from tiltyard_schemas.envelope import Lenient, Payload
from tiltyard_schemas.spec import ID_RULE, SubmissionId
from tiltyard_schemas.strict import Strict
from tiltyard_schemas.topics import Topic

MAX_CANDIDATES, MAX_CONVERSATIONS, MAX_PARTS = 64, 10_000, 100
MAX_RUBRIC_CHARACTERS = 20_000
PART_BYTES = 850_000
"""This many bytes of conversations fit one event, beside a rubric."""

EVALUATION_ID = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"
EVALUATION_ID_RULE = ID_RULE.replace("128", "100")
EvaluationId = Annotated[str, StringConstraints(pattern=EVALUATION_ID)]
Upload = Annotated[str, StringConstraints(max_length=128)]
Rubric = Annotated[
    str,
    StringConstraints(min_length=1, max_length=MAX_RUBRIC_CHARACTERS),
    BeforeValidator(whole_characters),
]


class RoleMessage(Lenient):
    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class Messages(Strict):
    """This is a conversation as OpenAI writes it. Its system messages become the memory."""

    messages: list[RoleMessage] = Field(fail_fast=True)


def _as_chat_request(given: Any) -> Any:
    if isinstance(given, str):
        given = {"messages": [{"role": "user", "content": given}]}
    if not (isinstance(given, dict) and "messages" in given):
        return given
    messages, senders = (
        Messages.model_validate(given).messages,
        {"user": "User", "assistant": "Bot"},
    )
    spoken = [each for each in messages if each.role in senders]
    return {
        "memory": "\n".join(each.content for each in messages if each.role not in senders),
        "chat_history": [{"sender": senders[e.role], "message": e.content} for e in spoken],
    }


def _ending_with_the_user(request: ChatRequest) -> ChatRequest:
    """A logged conversation ends with the reply that was given then. Candidates give their own."""
    history = list(request.chat_history)
    while history and history[-1].sender == request.bot_name:
        history.pop()
    if not any(each.message.strip() for each in history):
        raise ValueError("the user says nothing in it")
    request = request.model_copy(update={"chat_history": tuple(history)})
    if (size := _size(request)) > PART_BYTES:
        raise ValueError(f"it takes {size:,} bytes; keep a conversation to {PART_BYTES:,}")
    return request


def _size(conversation: ChatRequest) -> int:
    return len(conversation.model_dump_json().encode()) + 1


HeldOutConversation = Annotated[
    ChatRequest,
    AfterValidator(_ending_with_the_user),
    BeforeValidator(_as_chat_request, json_schema_input_type=ChatRequest | Messages | str),
]


class ConversationBatch(Strict):
    conversations: tuple[HeldOutConversation, ...] = Field(min_length=1, fail_fast=True)
    upload: Upload = ""
    """It must equal the request's `upload`."""


class ConversationsAdded(ConversationBatch, Payload, topic=Topic.EVALUATION_REQUESTS):
    """These conversations are one part of a request, with the same source, that follows."""

    part: int = Field(ge=1, le=MAX_PARTS)


class EvaluationSpec(Strict):
    """This says whom to evaluate, on what, and who judges."""

    candidates: tuple[SubmissionId, ...] = Field(min_length=1, max_length=MAX_CANDIDATES)
    """Chat submissions or blends, by id or alias. One that is pending is waited for."""
    judge: SubmissionId
    """A reward or chat submission, by id or alias, or else one of the operator's endpoints."""
    baseline: SubmissionId | None = None
    """This candidate is rated 1000, and is in every round. It need not be listed as one."""
    rubric: Rubric | None = None
    """For a chat judge: what makes a reply better. It replaces the default rubric."""
    top: int = Field(1, ge=1, le=MAX_CANDIDATES)
    """The evaluation stops once this many first places are settled."""
    stop_early: bool = True
    """If false, every candidate is judged on every conversation."""
    conversations: tuple[HeldOutConversation, ...] = Field((), fail_fast=True)
    """Each is a chat request, OpenAI's `{"messages": [...]}`, or one message of the user's."""
    parts: int = Field(0, ge=0, le=MAX_PARTS)
    """So many more batches of conversations were sent ahead, numbered from 1."""
    upload: Upload = ""
    """A name that only those parts share, such as a digest of their file."""

    @model_validator(mode="after")
    def _has_something_to_compare(self) -> Self:
        if not (self.conversations or self.parts):
            raise ValueError("there are no conversations; give some, or send them ahead as parts")
        if len({*self.candidates, self.baseline} - {None}) < 2:
            raise ValueError("there is nothing to compare; give two candidates, or a baseline")
        return self

    @property
    def digest(self) -> str:
        return digest_of(self.model_dump_json(include=set(EvaluationSpec.model_fields)))

    @property
    def conversations_digest(self) -> str:
        return digest_of(self.model_dump_json(include={"conversations", "parts", "upload"}))


class EvaluationRequested(EvaluationSpec, Payload, topic=Topic.EVALUATION_REQUESTS):
    """This request starts an evaluation, whose id is the subject. The first for an id is final."""


def is_evaluation_id(text: str) -> bool:
    return re.fullmatch(EVALUATION_ID, text) is not None


def digest_of(*texts: str) -> str:
    return blake2b(repr(texts).encode(), digest_size=12).hexdigest()


def conversation_id(conversation: ChatRequest) -> str:
    """The same conversation has the same id in every evaluation, whatever file it came from."""
    return digest_of(conversation.model_dump_json())


def as_events(spec: EvaluationSpec) -> tuple[list[ConversationsAdded], EvaluationRequested]:
    """Returns the request, and the further parts that it needs to fit the bus."""
    fields = {name: getattr(spec, name) for name in EvaluationSpec.model_fields}
    batches = _in_batches(spec.conversations)
    if len(batches) < 2:
        return [], EvaluationRequested.model_construct(**fields)
    if spec.parts + len(batches) > MAX_PARTS:
        raise ValueError(f"the conversations take over {MAX_PARTS * PART_BYTES:,} bytes")
    upload = spec.upload if spec.parts else digest_of(*map(conversation_id, spec.conversations))
    parts = [
        ConversationsAdded.model_construct(conversations=tuple(each), upload=upload, part=number)
        for number, each in enumerate(batches, spec.parts + 1)
    ]
    fields |= {"conversations": (), "parts": parts[-1].part, "upload": upload}
    return parts, EvaluationRequested.model_construct(**fields)


def _in_batches(conversations: Sequence[ChatRequest]) -> list[list[ChatRequest]]:
    """Splits the conversations into batches that each fit an event."""
    batches: list[list[ChatRequest]] = []
    room = 0
    for each in conversations:
        if (size := _size(each)) > room:
            batches.append([])
            room = PART_BYTES
        batches[-1].append(each)
        room -= size
    return batches
