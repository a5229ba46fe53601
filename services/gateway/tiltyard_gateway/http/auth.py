"""This module authenticates and rate-limits callers. Each role includes those before it."""

from hashlib import sha256
from typing import Annotated, NamedTuple, get_args
from urllib.parse import unquote

from fastapi import Depends, Request

from tiltyard_chassis.runtime.clock import Clock
from tiltyard_chassis.settings import Settings
from tiltyard_chassis.settings.gateway import AccessRole
from tiltyard_gateway.http.errors import RefusedError
from tiltyard_schemas.fold.submission import Submission

COOKIE = "tiltyard_token"
ROLES: tuple[AccessRole, ...] = get_args(AccessRole)


def source_of(name: str | None) -> str:
    return f"tiltyard/gateway/{name}" if name else "tiltyard/gateway"


class Caller(NamedTuple):
    name: str | None
    """The name is None if the gateway has no tokens."""
    role: AccessRole
    quota: int | None = None
    idempotency_key: str | None = None
    """This is the `id` of the events that the request publishes, so a repeat is a duplicate."""

    @property
    def source(self) -> str:
        """Returns the `source` of the events that are published for this caller."""
        return source_of(self.name)

    def is_at_least(self, role: AccessRole) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)

    def owns(self, submission: Submission) -> bool:
        mine = self.role == "submitter" and submission.summary.developer_uid == self.name
        return mine or self.role == "operator"

    def must_be(self, role: AccessRole) -> None:
        if not self.is_at_least(role):
            raise RefusedError(
                403, f"This needs the role {role}, and yours is {self.role}.", "Ask an operator."
            )

    def must_own(self, submission: Submission) -> None:
        if not self.owns(submission):
            raise RefusedError(
                403, f"{submission.id} is not yours.", "Ask its submitter, or an operator."
            )


class Authenticator:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        # Tokens are looked up by digest, so a lookup's timing reveals nothing about them.
        self._callers = {
            _digest(grant.token.get_secret_value()): Caller(
                name, grant.role, grant.quota if grant.role == "submitter" else None
            )
            for name, grant in settings.tokens.items()
        }
        self._clock, self._rate = clock, settings.requests_per_second
        self._buckets: dict[str | None, tuple[float, float]] = {}

    def caller(self, token: str | None) -> Caller:
        if not self._callers:
            return Caller(None, "operator")
        if caller := self._callers.get(_digest(token or "")):
            return caller
        raise RefusedError(
            401,
            "The token is not known here." if token else "This gateway needs a token.",
            "Set TILTYARD_TOKEN, or send the header `Authorization: Bearer TOKEN`.",
            headers={"WWW-Authenticate": "Bearer"},
        )

    def admit(self, request: Request) -> Caller:
        """Authenticates the request and charges its caller's rate. A second call is free."""
        caller: Caller | None = getattr(request.state, "caller", None)
        if caller is None:
            caller = request.state.caller = self.caller(token_of(request))
            self.rate_limit(caller.name)
        return caller

    def rate_limit(self, name: str | None) -> None:
        """Charges a request to a token bucket, or raises a 429. Callers with no name share one."""
        if self._rate is None:
            return
        now, burst = self._clock.monotonic(), max(2 * self._rate, 1)
        left, updated = self._buckets.get(name, (burst, now))
        left = min(burst, left + (now - updated) * self._rate)
        if left < 1:
            raise RefusedError(
                429,
                f"You have sent more than {self._rate:g} requests a second.",
                "Slow down, or ask an operator to raise requests_per_second.",
                headers={"Retry-After": "1"},
            )
        self._buckets[name] = (left - 1, now)


def _digest(token: str) -> bytes:
    return sha256(token.encode(errors="replace")).digest()


def token_of(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    return unquote(request.cookies.get(COOKIE, "")) or None


class RequireRole:
    """A route declares the role that it needs through this dependency."""

    def __init__(self, role: AccessRole) -> None:
        self.role = role

    async def __call__(self, request: Request) -> Caller:
        authenticator: Authenticator = request.app.state.authenticator
        caller = authenticator.admit(request)
        caller.must_be(self.role)
        return caller


Voter = Annotated[Caller, Depends(RequireRole("voter"))]
Submitter = Annotated[Caller, Depends(RequireRole("submitter"))]
Operator = Annotated[Caller, Depends(RequireRole("operator"))]
