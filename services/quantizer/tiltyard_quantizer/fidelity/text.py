"""This module chooses and tokenizes the text that fidelity is measured on."""

import json
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from random import Random
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from tiltyard_chassis.errors import ModelFilesError, PromptLimitError
from tiltyard_chassis.fidelity import UnmeasurableError
from tiltyard_chassis.fidelity.predictions import repeated_tokens
from tiltyard_chassis.prompting.model_files import ModelFiles
from tiltyard_quantizer.calibration import Message
from tiltyard_quantizer.calibration import text as calibration
from tiltyard_quantizer.inspection.configs import context_length

Sample = str | list[Message]

BUILT_IN = Path(__file__).with_name("built_in.jsonl")
MAX_SEQUENCE_TOKENS = 256
"""An engine holds a prompt's logits for every token at once, in memory that it has not reserved."""
MIN_CONVERSATIONS = 4
_MAX_SAMPLES = 2048
_SENTENCE_END = re.compile(r"[.!?:\n\u3002]")
_SHORT_SYSTEM_TURN = {"role": "system", "content": "You are a helpful assistant."}
# Some templates write the date, and the reference must not change with it.
_DATE = datetime(2025, 1, 1, tzinfo=UTC)


class Text(NamedTuple):
    name: str
    """The name changes whenever the text does."""
    samples: list[Sample]
    tokens: int
    """At most this many tokens are used."""


def fidelity_text(
    file: Path | None, tokens: int, calibration_file: Path | None, warn: Callable[[str], None]
) -> Text:
    """Returns the file's text, or the built-in text, without what a profile is calibrated on."""
    fitted_to = calibration.read_samples(calibration_file or calibration.BUILT_IN)
    for path in filter(None, (file, BUILT_IN)):
        every = calibration.read_samples(path)
        # A file is often sorted by topic or date, and only part of it is used.
        drawn = Random(0).sample(every, min(len(every), _MAX_SAMPLES))
        samples = _unlike(drawn, fitted_to)
        if len(samples) < len(drawn):
            counts = f"{len(drawn) - len(samples):,} of {len(drawn):,} samples"
            warn(f"Fidelity leaves out {counts} of {path.name}, which are also calibration text.")
        if len(samples) >= MIN_CONVERSATIONS:
            digest = xxh3_64_hexdigest(json.dumps([samples, tokens]).encode())
            return Text(f"{'built-in' if path is BUILT_IN else 'file'}:{digest}", samples, tokens)
        if path is not BUILT_IN:
            warn(
                f"Fidelity needs {MIN_CONVERSATIONS} samples that are not calibration text, and "
                f"{path.name} has {len(samples)}. The built-in text is used instead."
            )
    raise UnmeasurableError(
        "The calibration text includes the text that fidelity is measured on.",
        "Give fidelity a file of other conversations.",
    )


def _unlike(samples: list[Sample], others: list[Sample]) -> list[Sample]:
    """Keeps each sample of which the others have at most half, in whatever layout or case."""
    sentences = [set(_sentences(sample)) for sample in samples]
    ours = set().union(*sentences)
    shared = {each for other in others for each in _sentences(other) if each in ours}
    return [
        sample
        for sample, its in zip(samples, sentences, strict=True)
        if 2 * sum(map(len, its & shared)) <= sum(map(len, its))
    ]


def _sentences(sample: Sample) -> Iterator[str]:
    """Skips system turns, which different conversations often share."""
    texts = [sample] if isinstance(sample, str) else [m["content"] for m in _spoken(sample)]
    for text in texts:
        yield from (" ".join(each.split()) for each in _SENTENCE_END.split(text.casefold()))


def _spoken(messages: list[Message]) -> list[Message]:
    return [each for each in messages if each["role"] != "system"] or messages


def token_sequences(text: Text, files: ModelFiles) -> list[list[int]]:
    """Returns the start of each sample, so that no two sequences are of one conversation."""
    context = (context_length(files.config) or 2**20) - 1
    length = min(MAX_SEQUENCE_TOKENS, text.tokens // (2 * MIN_CONVERSATIONS), context)
    sequences: list[list[int]] = []
    left = text.tokens
    for sample in text.samples:
        sequence = _tokens(sample, files, length)[: min(length, left)]
        if len(sequence) > repeated_tokens(sequence, sequences) + 1:
            sequences.append(sequence)
            left -= len(sequence)
        # All are padded to the longest, so very many short ones would take too much memory.
        if left < length // 4 or len(sequences) * length >= 3 * text.tokens:
            break
    if len(sequences) < MIN_CONVERSATIONS:
        raise UnmeasurableError(
            f"Fewer than {MIN_CONVERSATIONS} samples of the fidelity text differ in their first "
            f"{length} tokens.",
            "Give it more varied conversations.",
        )
    return sequences


def _tokens(sample: Sample, files: ModelFiles, length: int) -> list[int]:
    tokenizer = files.tokenizer
    if not isinstance(sample, str):
        spoken = _spoken(sample)
        # A long system turn, the sample's or the template's own, would fill every sequence.
        for messages in (sample, [_SHORT_SYSTEM_TURN, *spoken]):
            text = _templated(files, messages)
            before, found, _ = text.partition(spoken[0]["content"].strip()[:40] or "\n")
            if found and tokenizer.count(before) <= length // 2:
                return tokenizer.encode(tokenizer.keep_first(text, length))
        sample = "".join(f"{each['role']}: {each['content']}\n" for each in spoken)
    return tokenizer.encode(tokenizer.keep_first(sample, length), add_special_tokens=True)


def _templated(files: ModelFiles, messages: list[Message]) -> str:
    """Returns nothing if the model has no chat template, or if that refuses the messages."""
    arguments = {"add_generation_prompt": False, "tools": None, "documents": None}
    try:
        return files.chat_template.render(messages, _DATE, arguments)
    except PromptLimitError:
        raise
    except ModelFilesError:
        return ""
