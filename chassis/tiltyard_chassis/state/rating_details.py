"""The `rating-details` topic holds what the scorer works out besides each submission's rating."""

from typing import NamedTuple, TypeVar

from tiltyard_chassis.bus import Bus, Message
from tiltyard_chassis.state.follower import Follower, event_at_home
from tiltyard_schemas.envelope import Payload
from tiltyard_schemas.events.feedback import (
    MetricsMeasured,
    MetricTraced,
    metrics_subject,
    trace_subject,
)
from tiltyard_schemas.events.judged import GroupCombined, group_subject
from tiltyard_schemas.events.ratings import (
    ExperimentRated,
    RatingDetailed,
    VoidingsCounted,
    experiment_subject,
    voided_subject,
)
from tiltyard_schemas.topics import Topic

P = TypeVar("P", bound=Payload)


class HeadToHead(NamedTuple):
    wins: int
    losses: int
    ties: int


class RatingDetails:
    """Records are decoded only when asked for, since most are of models that are long gone."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._latest: dict[bytes | None, Message] = {}
        self._combined: dict[bytes | None, GroupCombined] = {}
        follower = Follower(bus, [Topic.RATING_DETAILS], self._take)
        self.run, self.catch_up = follower.run, follower.catch_up

    def _take(self, message: Message) -> None:
        self._latest[message.key] = message
        self._combined.pop(message.key, None)

    def _decoded(self, subject: str, kind: type[P]) -> P:
        message = self._latest.get(subject.encode())
        event = event_at_home(self._bus, message) if message else None
        return event.data if event and isinstance(event.data, kind) else kind()

    def of(self, submission_id: str) -> RatingDetailed:
        return self._decoded(submission_id, RatingDetailed)

    def combined(self, group: str) -> GroupCombined:
        """Returns the same object until the group's record changes, since each battle reads it."""
        key = (subject := group_subject(group)).encode()
        if key not in self._combined:
            self._combined[key] = self._decoded(subject, GroupCombined)
        return self._combined[key]

    def experiment(self, name: str) -> ExperimentRated:
        return self._decoded(experiment_subject(name), ExperimentRated)

    def metrics(self, split_id: str) -> MetricsMeasured:
        return self._decoded(metrics_subject(split_id), MetricsMeasured)

    def trace(self, split_id: str, metric: str) -> MetricTraced:
        return self._decoded(trace_subject(split_id, metric), MetricTraced)

    def voided(self, partition: int) -> tuple[int, ...]:
        """Returns how many of this partition's votes each voiding has matched."""
        return self._decoded(voided_subject(partition), VoidingsCounted).matched

    def head_to_head(self, submission_id: str, opponent: str) -> HeadToHead:
        if counts := self.of(submission_id).opponents.get(opponent):
            return HeadToHead(*counts)
        losses, wins, ties = self.of(opponent).opponents.get(submission_id, (0, 0, 0))
        return HeadToHead(wins, losses, ties)
