"""Requests to submissions: a chat turn, a score, a guard's verdict, a profile's trial."""

from tiltyard_chassis.chat.client import Chat
from tiltyard_chassis.chat.completions import Completion
from tiltyard_chassis.chat.errors import (
    EngineError,
    EngineFullError,
    EngineTimeoutError,
    EngineUnavailableError,
    ModelFilesError,
    NotServingError,
    UnknownSubmissionError,
    WrongKindError,
)
from tiltyard_chassis.chat.proof import prove
from tiltyard_chassis.chat.trial import Trial
from tiltyard_chassis.chat.turns import Reply, Turn

__all__ = [
    "Chat",
    "Completion",
    "EngineError",
    "EngineFullError",
    "EngineTimeoutError",
    "EngineUnavailableError",
    "ModelFilesError",
    "NotServingError",
    "Reply",
    "Trial",
    "Turn",
    "UnknownSubmissionError",
    "WrongKindError",
    "prove",
]
