import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiltyard_stress.client.replies import (
    ReplyError,
    holds_a_token,
    read_reply,
    read_stream,
    read_whole,
)

STREAM = (
    b': ping\n\ndata: {"choices": [{"index": 0, "text": ""}]}\n\n'
    b'data: {"choices": [{"index": 0, "text": "data: \\"x\\"\\n"}], "usage": null}\n\n'
    b'data: {"choices": [{"index": 0, "text": "y", "finish_reason": "length"}]}\n\n'
    b'data: {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}\n\n'
    b"data: [DONE]\n\n"
)


@pytest.mark.parametrize(
    "body",
    [
        STREAM,
        STREAM.replace(b"\n\n", b"\r\n\r\n"),
        STREAM.replace(b"\ndata: ", b"\nevent: completion\ndata:"),
        STREAM.removesuffix(b"data: [DONE]\n\n"),
        STREAM.replace(b"\n\n", b"\r\r"),
        STREAM.replace(b"\n\n", b"\n"),
        b"\xef\xbb\xbf" + STREAM.removeprefix(b": ping\n\n"),
        b"\nretry: 10\nid: 1\ndata:\n\ndata: ping\n\n" + STREAM + b"data: {after the end\n\n",
        STREAM.replace(b'{"choices": ', b'{\ndata: "choices": '),
        STREAM.replace(b'"choices": []', b'"choices": null').replace(b'"index": 0, ', b""),
        re.sub(rb'"text": ("[^y]*?"|"y")([,}])', rb'"delta": {"content": \1}\2', STREAM),
    ],
)
def test_streams_read_alike_however_they_are_framed(body):
    reply = read_reply(body)
    assert (reply.texts, reply.output_tokens) == (('data: "x"\ny',), 2)
    assert holds_a_token(body)


@pytest.mark.parametrize("reason", [b"error", b"abort", b"ERROR"])
def test_a_reply_that_ends_in_an_error_is_a_failure(reason):
    whole = b'{"choices": [{"message": {"content": "Hi"}, "finish_reason": "%s"}]}' % reason
    for body in (STREAM.replace(b"length", reason), whole):
        with pytest.raises(ReplyError, match="ended in"):
            read_reply(body)


@pytest.mark.parametrize(
    "event",
    [
        b'data: {"error": {"message": "No room"}}',
        b'data: {"object": "error", "message": "No room"}',
        b'event: error\r\ndata: {"message": "No room"}',
        b"event:error\ndata: No room",
        b'error: {"message": "No room"}',
    ],
)
def test_an_error_in_a_stream_is_quoted_however_it_is_sent(event):
    with pytest.raises(ReplyError, match="reported an error: No room") as error:
        read_reply(STREAM.replace(b"data: [DONE]", event + b"\n\ndata: [DONE]"))
    assert error.value.remedy


@pytest.mark.parametrize(
    ("delta", "is_token"),
    [
        (b'{"role": "assistant", "content": ""}', False),
        (b'{"role": "assistant", "content": null, "tool_calls": []}', False),
        (b'{"reasoning_content": "Hm"}', True),
        (b'{"reasoning": "Hm"}', True),
        (b'{"content": [{"type": "text", "text": "Hi"}]}', True),
    ],
)
def test_a_role_is_no_first_token_and_reasoning_is_one(delta, is_token):
    assert holds_a_token(b'data: {"choices": [{"delta": %s}]}\n\n' % delta) == is_token


@pytest.mark.parametrize(
    "count",
    [
        b'2, "prompt_tokens_details": {"cached_tokens": 8}}',
        b'2, "prompt_cache_hit_tokens": 8}',
        b'2}, "timings": {"cache_n": 8}',
    ],
)
def test_cached_tokens_are_read_under_each_servers_name(count):
    assert read_reply(STREAM.replace(b"2}", count)).cached_tokens == 8


def test_a_stream_cut_anywhere_before_its_last_token_is_a_failure():
    for end in range(STREAM.index(b'"length"}]}') + 10):
        with pytest.raises(ReplyError, match="dropped"):
            read_stream(STREAM[:end])


def test_a_garbled_event_in_the_middle_is_a_failure():
    with pytest.raises(ReplyError, match="not a completion"):
        read_stream(STREAM.replace(b', "usage": null}', b""))


def test_the_first_token_is_the_first_whole_event_with_text():
    first = next(end for end in range(len(STREAM)) if holds_a_token(STREAM[:end]))
    assert STREAM[:first].endswith(b'"usage": null}\n')


@given(st.integers(0, len(STREAM)), st.binary(max_size=12))
def test_damage_raises_nothing_but_a_message(at, damage):
    body = STREAM[:at] + damage + STREAM[at + len(damage) :]
    holds_a_token(body)
    for read, text in ((read_stream, body), (read_whole, body[at:])):
        try:
            read(text)
        except ReplyError as error:
            assert error.remedy  # noqa: PT017
