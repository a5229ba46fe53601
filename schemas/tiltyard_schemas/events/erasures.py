"""These events erase a user's text. Their subject is the user's pseudonym, and never an id."""

from tiltyard_schemas.envelope import Payload
from tiltyard_schemas.topics import Topic


class ErasureRequested(Payload, topic=Topic.ERASURES):
    """The text of the user's battles so far is to be forgotten. That of later ones is kept."""


class Erased(Payload, topic=Topic.ERASURES):
    """The reaper has written a tombstone for each of the user's battles."""

    requests: int
    """This answers so many of the user's requests."""
    battles: int
    """How many battles it found."""


class PseudonymsInherited(Payload, topic=Topic.ERASURES):
    """This installation is a copy, and holds text under the pseudonyms of the subject."""
