"""These settings say who may use the gateway and how much, and limit chat requests."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, field_validator, model_validator

from tiltyard_chassis.settings.core import Section
from tiltyard_schemas.events.checks import CheckName
from tiltyard_schemas.spec import SubmissionId
from tiltyard_schemas.strict import Strict

AccessRole = Literal["voter", "submitter", "operator"]


class Grant(Strict):
    """A grant gives a token's bearer a role and a quota."""

    token: SecretStr = Field(min_length=16)
    role: AccessRole
    quota: int = Field(10, ge=0)
    """How many of a submitter's submissions may be pending or serving at once."""
    votes_per_day: int | None = Field(None, ge=0)
    """This replaces the setting of that name for this token."""
    checks: tuple[CheckName, ...] = ()
    """It may report these checks for any submission, and no other submitter may."""

    @model_validator(mode="after")
    def _can_report(self) -> Self:
        if self.checks and self.role == "voter":
            raise ValueError("a voter reports no checks; make it a submitter whose quota is 0")
        return self


class GatewaySettings(Section):
    """The gateway"""

    tokens: dict[SubmissionId, Grant] = Field(default_factory=dict)
    """The bearer tokens, by name. Each has `token` (16 characters or more), `role` (`voter`,
    `submitter` or `operator`), a submitter's `quota` (10), and optionally its own `votes_per_day`
    and `checks`. With none, every caller is an operator."""
    allowed_hosts: tuple[str, ...] = ()
    """The names under which the gateway is reached, besides `localhost` and IP addresses. Requests
    for any other host are refused, unless there are `tokens` and this list is empty."""
    max_request_bytes: int = Field(4 << 20, ge=1024)
    """The largest body of a request."""
    max_held_request_bytes: PositiveInt = 128 << 20
    """The total size of request bodies over 64 KiB that one replica holds at once. One token may
    take half of this."""
    request_read_seconds: PositiveFloat = 20
    """How long a request's headers may take to arrive, and then its whole body."""
    requests_per_second: float | None = Field(1000, gt=0)
    """The rate limit for each token, on each replica, with bursts of two seconds' worth."""
    votes_per_day: int | None = Field(None, ge=0)
    """The most votes of each token in any 24 hours, on all replicas together."""
    count_own_votes: bool = False
    """Count a submitter's votes in battles of their own models."""

    @field_validator("tokens")
    @classmethod
    def _each_token_once(cls, tokens: dict[str, Grant]) -> dict[str, Grant]:
        if len({grant.token.get_secret_value() for grant in tokens.values()}) < len(tokens):
            raise ValueError("two names have the same token; give each its own")
        return tokens


class ChatSettings(Section):
    """Chat"""

    chat_timeout: PositiveFloat = 120
    """Seconds that a chat turn may take, its reward step included."""
    chat_max_in_flight: PositiveInt = 256
    """Requests that one process may have open to one serving deployment. The next gets a 429."""
    chat_cached_models: PositiveInt = 128
    """Models whose tokenizers a process keeps in memory. Equal tokenizers are kept once."""
    profile_reward_in_flight: PositiveInt = 16
    """How many requests one process's profiles may have open to a reward model, which also serves
    users. Further requests wait, and the wait counts in their latency."""
