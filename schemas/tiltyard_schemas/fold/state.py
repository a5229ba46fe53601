"""The state holds an installation's submissions and the effects of its control requests."""

from collections import defaultdict
from collections.abc import Iterator

from tiltyard_schemas.envelope import Event, Payload
from tiltyard_schemas.events.checks import CheckReported
from tiltyard_schemas.events.control import TeardownRequested
from tiltyard_schemas.events.deploy import HealthChanged
from tiltyard_schemas.events.quantize import Quantized
from tiltyard_schemas.events.stages import Outcome
from tiltyard_schemas.events.submission import SubmissionCreated
from tiltyard_schemas.events.teardown import TornDown
from tiltyard_schemas.fold.archived import Archived, Recall
from tiltyard_schemas.fold.claims import Claims, SharedEngine, SharedResource
from tiltyard_schemas.fold.control import Control
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.fold.summary import Summary
from tiltyard_schemas.topics import FOLDED, PER_SUBMISSION, Topic

_CHANGE_AVAILABILITY = (SubmissionCreated, Outcome, HealthChanged, TeardownRequested, TornDown)


class State:
    """The state needs each partition's events in order. Partitions may interleave in any way."""

    def __init__(self) -> None:
        self.control = Control()
        self.claims = Claims()
        self._submissions: dict[str, Submission] = {}
        self._live: dict[str, Submission] = {}
        self._seen: set[bytes] = set()
        self._needed_by = defaultdict[str, set[str]](set)

    def apply(self, event: Event[Payload]) -> set[str]:
        """Applies an event from its home partition. Returns the ids that it may have changed."""
        self._revive(event)
        digest = event.digest
        if event.data.topic not in FOLDED or digest in self._seen:
            return set()
        self._seen.add(digest)
        if event.data.topic is Topic.CONTROL:
            return self.control.apply(event) | self._dependents(event, event.subject)
        if event.data.topic is Topic.CLAIMS:
            changed = self.claims.apply(event) or set()
            return changed.union(*(self._dependents(event, each) for each in changed))
        subject = event.subject
        if subject not in self._submissions:
            self._submissions[subject] = Submission(
                subject, self.control.controls[subject], self.get, self.claims
            )
        submission = self._submissions[subject]
        submission.apply(event)
        if submission.exists and not submission.torn_down:
            self._live[subject] = submission
        else:
            self._live.pop(subject, None)
        if submission.exists and isinstance(event.data, SubmissionCreated | Quantized):
            for need in submission.needs:
                self._needed_by[need].add(subject)
        return {subject} | self._dependents(event, subject)

    def _dependents(self, event: Event[Payload], needed: str) -> set[str]:
        """Returns the live submissions whose `outage` the event may change, through a blend too."""
        direct = self._needed_by.get(needed)
        if not direct or not isinstance(event.data, _CHANGE_AVAILABILITY):
            return set()
        every = direct.union(*(self._needed_by.get(each, ()) for each in direct))
        return every & self._live.keys()

    def archive(self, submission_id: str, summary: Summary, recall: Recall) -> None:
        """Adds a torn-down submission without applying its events. `control` is still applied."""
        controls = self.control.controls[submission_id]
        self._submissions[submission_id] = Archived(
            submission_id, controls, self.claims, summary, recall
        )

    def _revive(self, event: Event[Payload]) -> None:
        """Replays an archived submission's events before a late event about it is applied."""
        archived, topic = self._submissions.get(event.subject), event.data.topic
        if isinstance(archived, Archived) and topic in PER_SUBMISSION:
            del self._submissions[event.subject]
            for earlier in archived.recall(event.subject):
                self.apply(earlier)

    def has_seen(self, event: Event[Payload]) -> bool:
        self._revive(event)
        return event.digest in self._seen

    def conflict(self, event: Event[Payload]) -> str | None:
        """Says why an event has no effect, where its sender needs to be told."""
        created, submission = event.data, self.get(event.subject)
        if isinstance(report := event.data, CheckReported):
            if submission is None:
                return f"There is no submission {event.subject}. Name one by its id, not an alias."
            return " ".join(submission.refuses_check(report.check) or ()) or None
        if not isinstance(created, SubmissionCreated):
            return None
        if submission and created.spec != submission.spec:
            return f"The id {event.subject} is taken by another spec. Submit it under a new id."
        if created.attempt > (submission.attempt if submission else 1) and self.has_seen(event):
            return "A retry must quote the token of the last failure. Use `tiltyard retry`."
        return None

    def why_void(self, event: Event[Payload]) -> str | None:
        """Says why an applied control event had no effect, or returns None if it took effect."""
        return self.control.void.get(event.identity)

    def get(self, submission_id: str) -> Submission | None:
        submission = self._submissions.get(submission_id)
        return submission if submission and submission.exists else None

    def resolve(self, name: str) -> str:
        """Returns the id for a name. An alias wins, so no new submission can capture one."""
        alias = self.control.aliases.get(name)
        return alias.target if alias else name

    def live(self) -> list[Submission]:
        """Returns the submissions that are not torn down. A long history does not slow this."""
        return list(self._live.values())

    def placed_on(self, engine: SharedEngine) -> list[Submission]:
        """Returns the submissions that need the engine now, oldest placement first."""
        return [
            submission
            for submission_id, attempt in engine.claims
            if (submission := self.get(submission_id))
            and not submission.ended
            and (submission.attempt, submission.placement) == (attempt, engine.id)
            and submission.wanted_roles
        ]

    def left_behind(self, resource: SharedResource) -> list[tuple[Submission, int]]:
        """Returns each submission and attempt whose claim will never be needed again.

        A claim may be read before the events that led to it, so what is unknown counts as needed.
        """
        return [
            (submission, attempt)
            for submission_id, attempt in resource.claims
            if (submission := self.get(submission_id))
            and (submission.ended or _has_left(submission, attempt, resource))
        ]

    def __iter__(self) -> Iterator[Submission]:
        return iter([submission for submission in self._submissions.values() if submission.exists])


def _has_left(submission: Submission, attempt: int, resource: SharedResource) -> bool:
    if attempt > submission.attempt:
        return False
    outdated = attempt < submission.attempt
    if isinstance(resource, SharedEngine):
        return outdated or submission.failure is not None or submission.placement != resource.id
    # An artifact outlasts a failure, so that a retry finds it.
    artifact = submission.artifact
    return artifact is not None and (
        outdated or all(part.folder != resource.id for part in artifact.parts)
    )
