"""These client methods submit, read, chat with and wait for submissions."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tiltyard.client.connection import Connection, segment
from tiltyard.client.gates import Gate, GateMissedError, needed_by, parse_gate, unreported
from tiltyard_chassis.errors import BadInputError, TransientError
from tiltyard_schemas import ChatMessage, ChatReply, ChatRequest, SubmissionRecord, SubmissionSpec
from tiltyard_schemas.api.reports import LogLine
from tiltyard_schemas.events.checks import CheckRecord

GOALS = ("deployed", "measured", "rated", "torndown")
POLL_SECONDS = 0.5
OUTAGE_SECONDS = 120
"""`wait` keeps polling for this long after the gateway stops answering."""

Spec = str | SubmissionSpec | Mapping[str, Any]


def as_conversation(message: str | ChatRequest) -> ChatRequest:
    if isinstance(message, ChatRequest):
        return message
    return ChatRequest(chat_history=(ChatMessage(sender="User", message=message),))


def _body(spec: Spec, submission_id: str | None) -> dict[str, Any]:
    if isinstance(spec, SubmissionSpec):
        spec = spec.model_dump(mode="json")
    body = {"model_repo": spec} if isinstance(spec, str) else dict(spec)
    return body if submission_id is None else body | {"submission_id": submission_id}


class SubmissionCalls(Connection):
    def submit(self, spec: Spec, submission_id: str | None = None) -> SubmissionRecord:
        """Submits a spec, or just a repo. With an id, the call is idempotent."""
        answer = self._call("POST", "/submissions", _body(spec, submission_id))
        return SubmissionRecord.model_validate(answer)

    def submit_batch(self, specs: Sequence[Spec] | Mapping[str, Spec]) -> list[SubmissionRecord]:
        """Submits all the specs, or none if any is refused. Given by id, the call is idempotent."""
        named = specs.items() if isinstance(specs, Mapping) else ((None, each) for each in specs)
        body = {"submissions": [_body(spec, name) for name, spec in named]}
        answer = self._call("POST", "/submissions/batch", body)
        return list(map(SubmissionRecord.model_validate, answer))

    def status(self, name: str) -> SubmissionRecord:
        return SubmissionRecord.model_validate(self._call("GET", f"/submissions/{segment(name)}"))

    def submissions(self, limit: int | None = None, **filters: Any) -> list[SubmissionRecord]:
        """Lists submissions, newest first, filtered by any of `status`, `owner`, `label`,
        `submission_type`, `older_than` and `newer_than`."""
        pages = self._pages("/submissions", limit, filters)
        return list(map(SubmissionRecord.model_validate, pages))

    def events(self, name: str) -> list[dict[str, Any]]:
        return list(self._call("GET", f"/submissions/{segment(name)}/events"))

    def logs(self, name: str, after: int = -1) -> list[LogLine]:
        lines = self._call("GET", f"/submissions/{segment(name)}/logs", after=after)
        return list(map(LogLine.model_validate, lines))

    def follow_logs(self, name: str, after: int = -1) -> Iterator[LogLine]:
        """Yields log lines until the submission is torn down."""
        while True:
            path = f"/submissions/{segment(name)}/logs"
            with self._stream("GET", path, follow=True, after=after) as response:
                pending = b""
                # Not iter_lines, which also splits at separators that JSON leaves in its strings.
                for chunk in response.iter_bytes():
                    *lines, pending = (pending + chunk).split(b"\n")
                    for text in lines:
                        if text == b"event: end":
                            return
                        if text.startswith(b"data: "):
                            yield (line := LogLine.model_validate_json(text[6:]))
                            after = line.offset
            self._pause(POLL_SECONDS)

    def chat(self, name: str, message: str | ChatRequest, *, user: str | None = None) -> ChatReply:
        """Returns a reply. `user` decides which arm of a canary or an experiment writes it."""
        body = as_conversation(message).model_dump(mode="json")
        body |= {} if user is None else {"user": user}
        answer = self._call("POST", f"/submissions/{segment(name)}/chat", body)
        return ChatReply.model_validate(answer)

    def report_check(
        self,
        name: str,
        check: str,
        figures: Mapping[str, float] | None = None,
        *,
        failed: str | None = None,
        running: bool = False,
        url: str | None = None,
    ) -> CheckRecord:
        """Puts an outside check's figures on the record, in place of its earlier report. It may
        instead say why the check `failed`, or that it is `running`."""
        state = "failed" if failed is not None else "running" if running else "done"
        # NumPy's numbers are not JSON. As text, NaN reaches the gateway, whose refusal names it.
        numbers = {key: repr(float(value)) for key, value in (figures or {}).items()}
        body = {"state": state, "figures": numbers, "reason": failed and failed[:2000], "url": url}
        path = f"/submissions/{segment(name)}/checks/{segment(check)}"
        return CheckRecord.model_validate(self._call("PUT", path, body))

    def wait(
        self,
        name: str,
        until: str | None = None,
        *,
        require: Sequence[str] = (),
        timeout: float | None = None,
        on_record: Callable[[SubmissionRecord], None] | None = None,
        began: float | None = None,
    ) -> SubmissionRecord:
        """Waits until it is `deployed`, `measured`, `rated` or `torndown`; by default, for what
        the gates need. It also waits for the outside checks that they name.

        Raises GateMissedError if it fails, misses a gate, or takes too long.

        The timeout runs from `began`, a reading of `time.monotonic()`, so that waits can share one.
        """
        gates = [parse_gate(text) for text in ([require] if isinstance(require, str) else require)]
        goal = check_goal(until or needed_by(gates))
        answered = time.monotonic()
        began = answered if began is None else began
        record = self.status(name)
        while True:
            if on_record:
                on_record(record)
            reached = _reached(record, goal)
            awaited = _awaited_checks(record, gates) if goal != "torndown" else []
            if reached and not awaited:
                break
            if timeout is not None and time.monotonic() - began >= timeout:
                if reached:
                    cause = f"{record.submission_id} had no result of the check {awaited[0]}"
                    remedy = "Check its name, and that its service runs."
                    raise _missed(record, f"{cause} within {timeout:g} s.", remedy)
                at = f"{record.status}, at {record.stage}" if record.stage else record.status
                cause = f"{record.submission_id} was not {goal} within {timeout:g} s: it is {at}."
                raise _missed(record, cause, "Wait again, or see its log.")
            self._pause(POLL_SECONDS)
            try:
                record, answered = self.status(record.submission_id), time.monotonic()
            except TransientError:
                if time.monotonic() - answered > OUTAGE_SECONDS:
                    raise
        if misses := [miss for gate in gates if (miss := gate.miss(record))]:
            cause = f"{record.submission_id} missed {' and '.join(misses)}."
            raise _missed(record, cause, f"See `tiltyard status {record.submission_id}`.")
        return record


def check_goal(goal: str) -> str:
    if goal.lower() not in GOALS:
        raise BadInputError(f"Cannot wait for {goal!r}.", f"Use one of: {', '.join(GOALS)}.")
    return goal.lower()


def _reached(record: SubmissionRecord, goal: str) -> bool:
    """Tells whether the submission has reached the goal. Raises if it never will."""
    name = record.submission_id
    if goal == "torndown":
        return record.status == "torndown"
    if record.status == "failed" and (failure := record.failure):
        raise _missed(record, f"{name} failed at {failure.stage}. {failure.cause}", failure.remedy)
    if record.status in ("tearing_down", "torndown"):
        raise _missed(record, f"{name} is {record.status}.", "Resubmit it.")
    if goal == "rated" and not record.spec.chats:
        raise _missed(record, f"{name} does not battle.", "Wait for `measured` instead.")
    if record.status == "pending":
        return False
    if goal == "deployed":
        return not record.unhealthy
    if goal == "rated":
        return record.settled and record.rating is not None and not record.rating.flag
    for failure in filter(None, (stage.failure for stage in record.stages)):
        cause = f"The {failure.stage} stage of {name} failed. {failure.cause}"
        raise _missed(record, cause, failure.remedy)
    return record.settled


def _awaited_checks(record: SubmissionRecord, gates: Sequence[Gate]) -> list[str]:
    """Returns the gates' outside checks that have no result yet. Raises if one has failed."""
    for name, report in record.checks.items():
        if report.state == "failed" and any(gate.check == name for gate in gates):
            cause = f"The check {name} of {record.submission_id} failed. {report.reason}"
            raise _missed(record, cause, f"See {report.url}." if report.url else "Run it again.")
    return unreported(record, gates)


def _missed(record: SubmissionRecord, cause: str, remedy: str) -> GateMissedError:
    error = GateMissedError(cause, remedy)
    error.record = record
    return error
