from itertools import pairwise
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiltyard_chassis.prompting.conversation import Part, parts_of
from tiltyard_chassis.prompting.formatter import FormatterLayout, formatted
from tiltyard_chassis.prompting.truncation import fit
from tiltyard_schemas import ChatRequest, Formatter, SubmissionSpec


@given(
    st.lists(st.text(max_size=150), min_size=2, max_size=8),
    st.integers(40, 300),
    st.booleans(),
    st.none() | st.integers(1, 400),
)
def test_any_conversation_fits_and_its_text_is_its_tokens(
    tokenizer, texts, limit, whole_turns, step
):
    history = [{"sender": ("User", "Bot")[n % 2], "message": m} for n, m in enumerate(texts[2:])]
    request = ChatRequest(memory=texts[0], prompt=texts[1], chat_history=history)
    layout = FormatterLayout(Formatter(), request, tokenizer, reply=True)
    fitted = fit(parts_of(request), layout, limit, whole_turns=whole_turns, step=step)
    assert fitted.tokens == tokenizer.encode(fitted.text, add_special_tokens=True)
    assert len(fitted.tokens) <= limit
    assert fitted.text.endswith("Bot:")
    whole = formatted(Formatter(), request)
    if tokenizer.count(whole) <= limit / 2:
        assert fitted.text == whole


def turns_of_a_long_chat(tokenizer, **options):
    """The input of each turn that is past a window of 1,024 tokens."""
    random, words = Random(0), ["the", "riders", "crowd", "knight", "horse", "sea", "ship"]
    layout = FormatterLayout(Formatter(), ChatRequest(), tokenizer, reply=True)
    parts, inputs = [Part("memory", "A herald."), Part("prompt", "At the lists.")], []
    for _ in range(80):
        parts.append(Part("user", " ".join(random.choices(words, k=random.randint(2, 12)))))
        inputs.append(fit(parts, layout, 1024, **options))
        parts.append(Part("bot", " ".join(random.choices(words, k=random.randint(5, 20)))))
    return [each for each in inputs if each.truncated]


@pytest.mark.parametrize("whole_turns", [False, True])
def test_a_step_moves_the_start_seldom_and_gives_up_at_most_that_much(tokenizer, whole_turns):
    plain = turns_of_a_long_chat(tokenizer, whole_turns=whole_turns)
    stepped = turns_of_a_long_chat(tokenizer, whole_turns=whole_turns, step=256)

    def moves(inputs):
        return sum(not new.text.startswith(old.text) for old, new in pairwise(inputs))

    assert moves(plain) > 0.8 * len(plain) > 40
    assert 0 < moves(stepped) < 0.3 * len(stepped)
    for without, each in zip(plain, stepped, strict=True):
        assert 0 <= len(without.tokens) - len(each.tokens) <= 256 + 60 * whole_turns
        assert each.parts[0].text == "A herald."


def test_a_step_takes_nothing_from_the_newest_turn(tokenizer):
    layout = FormatterLayout(Formatter(), ChatRequest(), tokenizer, reply=True)
    for words in range(20, 120, 7):
        parts = [Part("bot", "the sea " * 90), Part("user", "a ship " * words)]
        plain, stepped = (fit(parts, layout, 200, whole_turns=False, step=s) for s in (None, 150))
        assert stepped.parts[-1] == plain.parts[-1]


@pytest.mark.parametrize("off", [{}, {"truncation_step": None}, {"truncation_step": 0}])
def test_a_spec_without_a_step_is_written_without_the_field(off):
    assert (
        "truncation_step" not in SubmissionSpec(model_repo="a/b", formatter=off).model_dump_json()
    )


def test_a_step_as_long_as_the_window_is_refused():
    with pytest.raises(ValueError, match="less than max_input_tokens, which is 1024"):
        SubmissionSpec(model_repo="a/b", formatter={"truncation_step": 1024})
