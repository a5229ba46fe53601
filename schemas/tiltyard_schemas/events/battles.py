"""These events carry votes and the text that was voted on. Their subject is the battle's id."""

from typing import Literal, Self

from pydantic import Field, model_validator

from tiltyard_schemas.api.chat import ChatRequest
from tiltyard_schemas.envelope import Lenient, Payload
from tiltyard_schemas.spec import SubmissionId
from tiltyard_schemas.topics import Topic

Winner = Literal["model_a", "model_b", "tie", "tie (bothbad)"]


class BattleJudged(Payload, topic=Topic.BATTLES):
    """A vote was cast between two submissions. Only a battle's first vote counts."""

    model_a: SubmissionId
    model_b: SubmissionId
    winner: Winner
    simulated: bool = False
    """Whether a simulator cast the vote, and not a person."""

    @model_validator(mode="after")
    def _two_models(self) -> Self:
        if self.model_a == self.model_b:
            raise ValueError("model_a and model_b are the same; a battle needs two submissions")
        return self


class BattleInput(Lenient):
    """This is what one of a battle's models was given."""

    prompt: str
    """The exact text, in the model's format and after truncation. It is empty for an endpoint,
    whose chat template is not known."""
    messages: tuple[dict[str, str], ...] | None = None
    """What truncation left of the conversation. Null if `conversation` gives exactly that."""


class BattleText(Lenient):
    conversation: ChatRequest
    reply_a: str
    reply_b: str
    input_a: BattleInput | None = None
    input_b: BattleInput | None = None
    """Release 0.1.0 stored no inputs."""


class BattleOpened(Payload, topic=Topic.CONVERSATIONS):
    """Two submissions were paired in a battle. Any gateway can take its vote from this event."""

    model_a: SubmissionId
    model_b: SubmissionId
    text: BattleText | None = None
    """Absent for a pairing, and where the operator has switched off the storing of text."""
    votes_from: int = Field(0, ge=0)
    """No vote on this battle is before this offset, in its partition of `battles`."""
    pseudonym: str | None = None
    """It stands for the user whose text this is, so that the text can be forgotten."""
    erasures_seen: int = Field(0, ge=0)
    """How often that user had been forgotten when the battle began."""
