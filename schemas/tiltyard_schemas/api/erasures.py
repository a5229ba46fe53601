"""The route that forgets users takes and returns these types."""

from pydantic import Field

from tiltyard_schemas.api.chat import ShortUserId
from tiltyard_schemas.envelope import Lenient
from tiltyard_schemas.strict import Strict

MAX_USERS = 1000


class ForgetRequest(Strict):
    users: tuple[ShortUserId, ...] = Field(min_length=1, max_length=MAX_USERS)
    """Each exactly as it was given as a battle's `user`."""


class Forgotten(Lenient):
    """No export has this user's text any more."""

    user: str
    pseudonym: str
    battles: int | None
    """How many battles' text was erased. Null if the reaper has yet to finish."""
