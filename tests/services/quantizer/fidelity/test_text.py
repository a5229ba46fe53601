"""The text that fidelity is measured on."""

import json

import pytest

from tiltyard_chassis.fidelity import UnmeasurableError
from tiltyard_chassis.prompting.model_files import read_model_files
from tiltyard_quantizer.calibration import text as calibration
from tiltyard_quantizer.fidelity.text import BUILT_IN, fidelity_text, token_sequences


def conversation(number, system="Be brief."):
    turns = [system, f"What follows {number}?", f"It is {number + 1}, of course."]
    return [
        {"role": r, "content": c}
        for r, c in zip(("system", "user", "assistant"), turns, strict=True)
    ]


def save(path, conversations):
    path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in conversations))
    return path


def chosen(file=None, calibration_file=None, tokens=4096):
    warnings = []
    return fidelity_text(file, tokens, calibration_file, warnings.append), " ".join(warnings)


@pytest.fixture
def files(tiny_llama):
    return read_model_files({each.name: each.read_bytes() for each in tiny_llama.iterdir()}.get)


def test_no_built_in_sample_is_built_in_calibration_text():
    text, warnings = chosen()
    assert (len(text.samples), warnings) == (len(calibration.read_samples(BUILT_IN)), "")


def test_one_file_for_both_gives_way_to_the_built_in_text(tmp_path):
    file = save(tmp_path / "chats.jsonl", map(conversation, range(10)))
    assert chosen(file)[0].name.startswith("file:")
    text, warnings = chosen(file, file)
    assert text == chosen()[0]
    assert "leaves out 10 of 10 samples of chats.jsonl" in warnings
    assert "The built-in text is used instead" in warnings
    with pytest.raises(UnmeasurableError, match="calibration text includes"):
        chosen(None, BUILT_IN)


def test_a_sample_is_left_out_though_the_calibration_file_has_it_in_another_layout(tmp_path):
    file = save(tmp_path / "chats.jsonl", map(conversation, range(10)))
    logs = (f"USER: what follows {n}?\nBOT: It is  {n + 1}, of course.\n\n" for n in range(4))
    (tmp_path / "logs.txt").write_text("".join(logs))
    text, _ = chosen(file, tmp_path / "logs.txt")
    assert sorted(text.samples, key=str) == [conversation(n) for n in range(4, 10)]


def test_sequences_use_the_chat_template_and_keep_to_the_budget(files):
    sequences = token_sequences(chosen(tokens=2048)[0], files)
    assert 1900 < sum(map(len, sequences)) <= 2048
    assert len(sequences) >= 8
    assert all(files.tokenizer.decode(each).startswith("<|im_start|>") for each in sequences)


def test_a_long_system_turn_does_not_fill_every_sequence(files, tmp_path):
    file = save(tmp_path / "a.jsonl", (conversation(n, "Obey this rule. " * 99) for n in range(6)))
    texts = list(map(files.tokenizer.decode, token_sequences(chosen(file)[0], files)))
    assert len(texts) == 6
    assert all("<|im_start|>user\nWhat follows" in each for each in texts)


def test_copies_of_one_conversation_are_refused(files, tmp_path):
    with pytest.raises(UnmeasurableError, match="more varied"):
        token_sequences(chosen(save(tmp_path / "a.jsonl", [conversation(1)] * 9))[0], files)
