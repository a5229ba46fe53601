"""This module tokenizes calibration text with the model's own chat template and tokenizer."""

import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path
from random import Random
from typing import Any

from transformers import AutoTokenizer

from tiltyard_chassis.errors import BadInputError, ModelFilesError, PromptLimitError
from tiltyard_quantizer.calibration import Calibration, Message
from tiltyard_quantizer.inspection.checkpoint import ModelCheckpoint
from tiltyard_quantizer.inspection.configs import context_length

MAX_SEQUENCE_TOKENS = 1024
ROW_TOKENS = 256
# Some templates write today's date, which must not change the artifact.
_TEMPLATE_DATE = datetime(2025, 1, 1, tzinfo=UTC)


def longest_sequence(checkpoint: ModelCheckpoint) -> int:
    # Some encoders reserve two of their positions.
    return min(MAX_SEQUENCE_TOKENS, (context_length(checkpoint.config) or 2**20) - 2)


def token_sequences(
    checkpoint: ModelCheckpoint, config: Any, calibration: Calibration
) -> list[list[int]]:
    tokenizer = _tokenizer(checkpoint, config)
    max_length = longest_sequence(checkpoint)
    # A file is often sorted by topic or date, and only part of it is used.
    samples = Random(0).sample(calibration.samples, len(calibration.samples))
    sequences, left = [], calibration.tokens
    for sequence in _chunks(tokenizer, samples, max_length):
        sequences.append(sequence[:left])
        if (left := left - len(sequence)) <= 0:
            break
    return sequences


def packed_rows(sequences: list[list[int]], shortest: int) -> list[list[int]]:
    """Returns rows of one length, which run as a batch with no padding.

    Each row starts as a sequence does, since a model treats its first token unlike any other. The
    other sequences fill the rows' ends. Fewer tokens than there are rows are left over.
    """
    total, longest = sum(map(len, sequences)), max(map(len, sequences))
    count = -(-total // max(longest, shortest))
    length, by_length = total // count, sorted(sequences, key=len, reverse=True)
    starts = by_length[:count]
    filler = chain(*by_length[count:], *(start[length:] for start in starts))
    return [[*start[:length], *islice(filler, max(length - len(start), 0))] for start in starts]


def _tokenizer(checkpoint: ModelCheckpoint, config: Any) -> Any:
    if not any(
        name.startswith(("tokenizer.", "vocab.", "spiece.")) for name in checkpoint.auxiliary_files
    ):
        raise BadInputError(
            f"{checkpoint.source.name} has no tokenizer, which calibration needs.",
            "Save its tokenizer beside it, or use a profile that needs no calibration.",
        )
    with tempfile.TemporaryDirectory(prefix="tiltyard-tokenizer-") as folder:
        for name, data in checkpoint.auxiliary_files.items():
            if "/" not in name:
                Path(folder, name).write_bytes(data)
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _chunks(
    tokenizer: Any, samples: list[str | list[Message]], max_length: int
) -> Iterator[list[int]]:
    for sample in samples:
        text = sample if isinstance(sample, str) else _templated(tokenizer, sample)
        # A chat template writes its own special tokens.
        special = isinstance(sample, str) or text is None
        if text is None:
            text = "".join(f"{m['role']}: {m['content']}\n" for m in sample if isinstance(m, dict))
        ids = tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
        yield from (ids[start : start + max_length] for start in range(0, len(ids), max_length))


def _templated(tokenizer: Any, messages: list[Message]) -> str | None:
    from tiltyard_chassis.prompting.chat_template import ChatTemplate  # It needs pydantic.

    named = {n: text for n, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
    arguments = {"add_generation_prompt": False, "tools": None, "documents": None}
    try:
        template = ChatTemplate(tokenizer.get_chat_template(), named)
        return template.render(messages, _TEMPLATE_DATE, arguments)
    except PromptLimitError:
        raise
    except (ValueError, ModelFilesError):  # There is no template, or it fails on these messages.
        return None
