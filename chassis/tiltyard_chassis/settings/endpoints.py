"""These settings name the outside chat servers that a spec may submit, and hold their keys."""

from collections.abc import Mapping
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import (
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)

from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.settings.core import AbsolutePath, Section
from tiltyard_schemas.spec import Name, SubmissionId
from tiltyard_schemas.strict import Strict

CHAT_ROUTE = "/chat/completions"
_OWN_FIELDS = {
    *("model", "messages", "stream", "stream_options", "n"),
    *("max_tokens", "max_completion_tokens"),
}


class Endpoint(Strict):
    """An endpoint is one model on an OpenAI-compatible chat server."""

    url: str = Field(repr=False)
    """The base URL, as OpenAI's clients take it. One with no path gets `/v1`."""
    model: Name
    """The model to ask that server for."""
    api_key: SecretStr | None = None
    """Sent as a bearer token."""
    api_key_file: AbsolutePath | None = None
    """A file that holds the key. It is read for each request, so a new key needs no restart."""
    extra_body: dict[str, JsonValue] = Field(default_factory=dict, repr=False)
    """More fields for every request, such as `reasoning_effort`. A spec's own fields win."""

    @field_validator("url")
    @classmethod
    def _an_http_address(cls, url: str) -> str:
        # No message quotes the value, which may hold a key.
        try:
            parts = urlsplit(url := url.strip())
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or len(url.split()) > 1:
            raise ValueError("give the server's base URL, such as https://host/v1")
        if "@" in parts.netloc:
            raise ValueError("it holds a login; give the key as api_key")
        return url

    @field_validator("api_key")
    @classmethod
    def _as_pasted(cls, key: SecretStr | None) -> SecretStr | None:
        text = bare_key(key.get_secret_value()) if key else ""
        return SecretStr(text) if text else None

    @field_validator("extra_body")
    @classmethod
    def _none_of_our_fields(cls, body: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(_OWN_FIELDS & body.keys()):
            raise ValueError(f"Tiltyard sets {taken[0]} itself; leave it out")
        return body

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if self.api_key and self.api_key_file:
            raise ValueError("it has both api_key and api_key_file; keep one")
        return self

    def url_of(self, route: str) -> str:
        parts = urlsplit(self.url)
        path = parts.path.rstrip("/") or "/v1"
        return parts._replace(path=path.removesuffix(CHAT_ROUTE) + route, fragment="").geturl()


def bare_key(text: str) -> str:
    """Returns a key without what was pasted around it. Raises ValueError if it is no key."""
    key = text.lstrip("\ufeff").strip().removeprefix("Bearer ").strip()
    if not (key.isascii() and key.isprintable()):
        raise ValueError("a key is one line of ASCII characters")
    return key


class EndpointSettings(Section):
    """Outside endpoints"""

    endpoints: dict[SubmissionId, Endpoint] = Field(default_factory=dict)
    """By name, the [outside models](endpoints.md) that the spec `{"endpoint": "NAME"}` submits."""
    endpoint_probe_seconds: PositiveFloat = 300
    """How often a healthy endpoint gets a health probe, which costs about 30 tokens."""
    endpoint_timeout_seconds: PositiveFloat = 30
    """How long that probe may take."""
    endpoint_max_in_flight: PositiveInt = 256
    """Requests that one process may have open to one endpoint. The next gets a 429."""
    endpoint_profile_max_batch_size: PositiveInt = 16
    """The most requests that an endpoint's profile puts in flight."""
    endpoint_profile_samples: PositiveInt = 32
    """The most requests that an endpoint's profile measures at each level."""


def endpoint_named(endpoints: Mapping[str, Endpoint], name: str) -> Endpoint:
    if name in endpoints:
        return endpoints[name]
    known = f"Name one of {', '.join(sorted(endpoints))}, or ask" if endpoints else "Ask"
    raise BadInputError(
        f"There is no endpoint {name[:128]!r}{'' if endpoints else ': none is set up'}.",
        f"{known} the operator to add it to the `endpoints` setting.",
    )
