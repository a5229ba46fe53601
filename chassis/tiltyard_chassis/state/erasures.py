"""This follower knows which users were forgotten, and so which stored text must not be shown.

A battle records how many requests about its user its gateway had seen when it began. It is
forgotten once there are more, so one that is in flight is forgotten too, and no clock is read.
"""

from dataclasses import dataclass, field
from datetime import datetime

from tiltyard_chassis.bus import Bus, Message
from tiltyard_chassis.state.follower import Follower, event_at_home
from tiltyard_chassis.state.view import ChangeFeed
from tiltyard_schemas.events.erasures import Erased, ErasureRequested, PseudonymsInherited
from tiltyard_schemas.topics import Topic


@dataclass(slots=True)
class _User:
    requests: set[str] = field(default_factory=set)
    erased: Erased | None = None


class Erasures:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._users: dict[str, _User] = {}
        self.unfinished: set[str] = set()
        """The reaper has yet to answer a request about these pseudonyms."""
        self.last_request: datetime | None = None
        self.inherited: set[str] = set()
        """This installation is a copy of these."""
        self.feeds: list[ChangeFeed] = []
        """Each is woken after every event."""
        follower = Follower(bus, [Topic.ERASURES], self._take)
        self.run, self.catch_up = follower.run, follower.catch_up

    def requests(self, pseudonym: str | None) -> int:
        user = self._users.get(pseudonym or "")
        return len(user.requests) if user else 0

    def forgets(self, pseudonym: str | None, requests_seen: int) -> bool:
        return self.requests(pseudonym) > requests_seen

    def erased(self, pseudonym: str) -> Erased | None:
        """Returns the reaper's answer, unless a later request has none yet."""
        user = self._users.get(pseudonym)
        return user.erased if user and pseudonym not in self.unfinished else None

    def _take(self, message: Message) -> None:
        if (event := event_at_home(self._bus, message)) is None:
            return
        if isinstance(event.data, PseudonymsInherited):
            self.inherited.add(event.subject)
            return
        user = self._users.setdefault(event.subject, _User())
        match event.data:
            case ErasureRequested():
                user.requests.add(event.id)
                self.last_request = max(event.time, self.last_request or event.time)
            case Erased() as erased if not user.erased or erased.requests > user.erased.requests:
                user.erased = erased
        if len(user.requests) > (user.erased.requests if user.erased else 0):
            self.unfinished.add(event.subject)
        else:
            self.unfinished.discard(event.subject)
        for feed in self.feeds:
            feed.add(set())
