"""These functions normalize a server's URL and API key, as users paste them."""

import re
from typing import Literal, NamedTuple

from yarl import URL

from tiltyard_chassis.errors import BadInputError

Api = Literal["completions", "chat"]
PATHS: dict[Api, str] = {"completions": "/completions", "chat": "/chat/completions"}
_ROUTE = re.compile(r"(/chat/completions|/completions|/models|/metrics)?$")
_VERSION = re.compile(r"/v\d")


class Address(NamedTuple):
    roots: tuple[URL, ...]
    """The API is under one of these, and the likeliest comes first."""
    api: Api | None
    """This is the API whose route the address ends in."""


def parse_address(text: str) -> Address:
    """Reads a server's address, in which the scheme, `/v1` and a route are optional."""
    text = text.strip()
    # The address is never quoted: it may hold a secret.
    unusable = BadInputError(
        "The server's address is not an HTTP URL.", "Give one like http://127.0.0.1:8000."
    )
    try:
        url = URL(text if "://" in text else f"http://{text}")
        (url.raw_host or "").encode("idna")
    except ValueError:
        raise unusable from None
    if url.scheme not in ("http", "https") or not url.host or re.search(r"\s", url.host):
        raise unusable
    if url.user or url.password:
        raise BadInputError(
            "The server's address holds a user name or a password.", "Give the key with --api-key."
        )
    path = url.raw_path.rstrip("/")
    base = _ROUTE.sub("", path, count=1)
    if base.endswith("/v1"):
        bases = [base]
    elif base != path or _VERSION.search(base):
        bases = [base, f"{base}/v1"]
    else:
        bases = [f"{base}/v1", base]
    roots = tuple(url.with_path(each, encoded=True, keep_query=True) for each in bases)
    return Address(roots, next((a for a, end in PATHS.items() if path == base + end), None))


def bearer_token(api_key: str | None) -> str | None:
    key = re.sub(r"(?i)^bearer\s+", "", (api_key or "").strip())
    if not re.fullmatch(r"[\x20-\x7e]*", key):
        raise BadInputError(
            "The API key has a line break or a character that a header cannot carry.",
            "Copy the key again.",
        )
    return key or None
