"""This module reads calibration text: the built-in set, or a user's file in a common layout."""

import json
import re
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from tiltyard_chassis.errors import BadInputError, require_extra
from tiltyard_chassis.files.conversations import (
    COLUMNS,
    DIALOGUES,
    QUESTIONS,
    conversation_of,
    text_of,
)
from tiltyard_chassis.files.tables import read_table
from tiltyard_chassis.files.text import read_utf8
from tiltyard_quantizer.calibration import DEFAULT_TOKENS, Calibration, Message
from tiltyard_quantizer.planning.profiles import CALIBRATED_PROFILES

BUILT_IN = Path(__file__).with_name("built_in.jsonl")
MAX_FILE_BYTES = 2**26

_LAYOUTS = [(name,) for name in ("text", *DIALOGUES, *QUESTIONS, "chosen", "turns")]
_SHAPE = 'Write each conversation as [{"role": "user", "content": "Hello"}, ...].'


def calibration_for(
    profile: str, file: Path | None = None, tokens: int = DEFAULT_TOKENS
) -> Calibration | None:
    """Returns the profile's calibration text, or None if it needs none."""
    if profile not in CALIBRATED_PROFILES:
        return None
    require_extra("engine", f"The profile {profile}", "torch", "transformers")
    samples = read_samples(file or BUILT_IN)
    digest = xxh3_64_hexdigest(json.dumps([samples, tokens]).encode())
    return Calibration(f"{'file' if file else 'built-in'}:{digest}", samples, tokens)


def read_samples(path: Path) -> list[str | list[Message]]:
    samples: list[str | list[Message]] = []
    if path.suffix.lower() in (".txt", ".md"):
        text = text_of(read_utf8(path, MAX_FILE_BYTES).decode())
        samples += (paragraph.strip() for paragraph in re.split(r"\n\s*\n", text))
    else:
        table = read_table(path, _LAYOUTS, COLUMNS, MAX_FILE_BYTES)
        for index, row in enumerate(table.rows()):
            try:
                samples.append(_sample(row))
            except ValueError as error:
                raise table.error(index, f"{error}.", _SHAPE) from None
    if not (samples := [sample for sample in samples if sample]):
        raise BadInputError(f"{path} holds no text.", "Check that it was exported in full.")
    return samples


def _sample(row: dict[str, Any]) -> str | list[Message]:
    """A lone question is plain text. `text` gives way to a whole exchange, which it repeats."""
    messages, text = conversation_of(row), row.get("text")
    if isinstance(text, list):
        return messages or conversation_of({"messages": text})
    lone = len(messages) == 1 and not any(row.get(name) for name in DIALOGUES)
    if messages and not lone:
        return messages
    asked, text = messages[0]["content"] if lone else "", text_of(text)
    if asked and text and asked not in text and messages[0]["role"] == "user":
        return [*messages, {"role": "assistant", "content": text}]
    return text or asked
