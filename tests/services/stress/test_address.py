import pytest

from tiltyard_chassis.errors import BadInputError
from tiltyard_stress.standalone.address import bearer_token, parse_address


def api_root(text):
    return parse_address(text).roots[0]


@pytest.mark.parametrize(
    "route", ["", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions", "/v1/models \n"]
)
@pytest.mark.parametrize("base", ["http://127.0.0.1:8000", "https://[::1]/team/llama"])
def test_an_address_is_taken_with_or_without_its_route(base, route):
    assert str(api_root(base + route)) == f"{base}/v1"


def test_the_scheme_may_be_left_out_and_a_query_is_kept():
    assert str(api_root("localhost:8000?version=2")) == "http://localhost:8000/v1?version=2"


@pytest.mark.parametrize(
    "text", ["", "http://", "ftp://host", "host:port", "a b", "a..b", "http://me:secret@host"]
)
def test_an_unusable_address_is_refused_and_not_quoted(text):
    with pytest.raises(BadInputError) as refusal:
        api_root(text)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("key", ["a\r\nHost: b", "\u201ckey\u201d"])
def test_a_key_that_would_break_its_header_is_refused(key):
    with pytest.raises(BadInputError):
        bearer_token(key)
