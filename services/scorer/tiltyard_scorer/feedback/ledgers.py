"""This fold turns the `feedback` topic into a ledger for each split that is not final."""

import re
from collections.abc import Mapping
from hashlib import blake2b

import msgspec

from tiltyard_schemas import Event, FeedbackGiven, Payload, UnreadableError, UsersAssigned
from tiltyard_schemas.completion_ids import assignment_in, is_completion_id, unit_of
from tiltyard_schemas.fold.splits import Split
from tiltyard_scorer.feedback.ledger import DIGEST_BYTES, Ledger, Value

_PSEUDONYM = re.compile(r"[0-9a-f]{32}")


def checked(event: Event[Payload]) -> Event[Payload]:
    """Refuses feedback that is about neither a completion nor a user."""
    known = is_completion_id(event.subject) or _PSEUDONYM.fullmatch(event.subject)
    if isinstance(event.data, FeedbackGiven) and not known:
        raise UnreadableError(
            "The subject is neither a completion's id nor a user's pseudonym. "
            "Send one of those, and never a user's own id."
        )
    return event


class Ledgers(msgspec.Struct):
    max_users: int
    by_split: dict[str, Ledger] = {}
    offset: int = 0
    """The ledgers stand for exactly the records before this offset."""
    last: tuple[int, bytes] | None = None
    """The offset and digest of the last record, which identify the bus."""

    def apply(self, splits: Mapping[str, Split], event: Event[Payload], sent: float) -> None:
        """Applies an event to the splits, by key, that were running when it was sent."""
        data, subject = event.data, event.subject
        if isinstance(data, UsersAssigned):
            if (split := splits.get(subject)) and (ledger := self._open(split, sent)):
                for unit in data.units:
                    row = ledger.assign(split, unit, data.step, data.arm)
                    if data.fell_back and row is not None:
                        ledger.note_fallback(row)
        elif isinstance(data, FeedbackGiven) and (assignment := assignment_in(subject)):
            key, step, arm, unit = assignment
            if (split := splits.get(key)) and (ledger := self._open(split, sent)):
                digest = blake2b(subject.encode(), digest_size=DIGEST_BYTES).digest()
                value = Value(data.metric, data.value, digest)
                ledger.add_for_completion(split, unit, step, arm, value)
        elif isinstance(data, FeedbackGiven) and not is_completion_id(subject):
            value = Value(data.metric, data.value, event.digest[:DIGEST_BYTES])
            for split in splits.values():
                if ledger := self._open(split, sent):
                    ledger.add_for_user(split, unit_of(subject), value, sent)

    def _open(self, split: Split, sent: float) -> Ledger | None:
        if split.stopped_at(sent):
            return None
        if split.id not in self.by_split:
            self.by_split[split.id] = Ledger(self.max_users)
        ledger = self.by_split[split.id]
        ledger.settle(split, sent)
        return ledger
