"""Requests to submissions: a chat turn, a score, a guard's verdict, a profile's trial."""

from tiltyard_chassis.chat.client import Chat, Trial, prove
from tiltyard_chassis.chat.completions import Completion
from tiltyard_chassis.chat.errors import (
    EngineError,
    EngineFullError,
    EngineTimeoutError,
    EngineUnavailableError,
    NotServingError,
    UnknownSubmissionError,
    WrongKindError,
)

__all__ = [
    "Chat",
    "Completion",
    "EngineError",
    "EngineFullError",
    "EngineTimeoutError",
    "EngineUnavailableError",
    "NotServingError",
    "Trial",
    "UnknownSubmissionError",
    "WrongKindError",
    "prove",
]
