"""These client methods control submissions, aliases and the installation."""

from collections.abc import Mapping, Sequence
from typing import Any

from tiltyard.client.connection import Connection, segment
from tiltyard_schemas import SubmissionRecord
from tiltyard_schemas.api.arena import VotesVoided
from tiltyard_schemas.api.engines import EngineRecord
from tiltyard_schemas.api.reports import AliasRecord, BulkResult, Overview, Usage
from tiltyard_schemas.events.control import OPERATOR_HOLD


class ControlCalls(Connection):
    def act(self, name: str, action: str, **options: Any) -> SubmissionRecord:
        """Runs any of the actions below, by its name."""
        path = f"/submissions/{segment(name)}/{segment(action)}"
        return SubmissionRecord.model_validate(self._call("POST", path, options or None))

    def act_on_many(
        self, action: str, filters: Mapping[str, Any], *, dry_run: bool = False, **options: Any
    ) -> list[BulkResult]:
        """Runs an action on every match. The filters are those of `submissions`."""
        path = f"/bulk/{segment(action)}"
        results = self._call("POST", path, options or None, **filters, dry_run=dry_run)
        return list(map(BulkResult.model_validate, results))

    def deactivate(self, name: str, reason: str | None = None) -> SubmissionRecord:
        return self.act(name, "deactivate", reason=reason)

    def reactivate(self, name: str) -> SubmissionRecord:
        return self.act(name, "reactivate")

    def protect(self, name: str, hold: str = OPERATOR_HOLD) -> SubmissionRecord:
        return self.act(name, "protect", hold=hold)

    def release(self, name: str, hold: str = OPERATOR_HOLD) -> SubmissionRecord:
        return self.act(name, "release", hold=hold)

    def teardown(self, name: str, *, force: bool = False) -> SubmissionRecord:
        return self.act(name, "teardown", force=force)

    def retry(self, name: str) -> SubmissionRecord:
        return self.act(name, "retry")

    def resubmit(self, name: str) -> SubmissionRecord:
        return self.act(name, "resubmit")

    def rerun(self, name: str, stage: str) -> SubmissionRecord:
        return self.act(name, "rerun", stage=stage)

    def scale(self, name: str, min_replicas: int, max_replicas: int) -> SubmissionRecord:
        return self.act(name, "scale", min_replicas=min_replicas, max_replicas=max_replicas)

    def redeploy(self, name: str) -> SubmissionRecord:
        return self.act(name, "redeploy")

    def promote(
        self,
        name: str,
        alias: str,
        *,
        share: float | None = None,
        metric: str | None = None,
        better: str | None = None,
        zero_if_missing: bool = False,
        force: bool = False,
    ) -> SubmissionRecord:
        """Gives a submission all of an alias's users or, as a canary, a `share` such as 0.05.

        A canary is rolled back once its `metric`, for which `higher` or `lower` is `better`, is
        shown to be worse. Promoting it after a rollback takes `force`.
        """
        guard = {"metric": metric, "better": better, "zero_if_missing": zero_if_missing or None}
        options = {"share": share, **guard, "force": force or None}
        # A gateway of release 0.1.0 refuses these fields, so only those in use are sent.
        given = {field: value for field, value in options.items() if value is not None}
        return self.act(name, "promote", alias=alias, **given)

    def rollback(self, alias: str, to: str | None = None) -> AliasRecord:
        """Ends a canary, or else swaps the target with the previous one. With `to`, the id that is
        to get all the users, a repeat is safe."""
        body = None if to is None else {"to": to}
        answer = self._call("POST", f"/aliases/{segment(alias)}/rollback", body)
        return AliasRecord.model_validate(answer)

    def aliases(self) -> list[AliasRecord]:
        return list(map(AliasRecord.model_validate, self._call("GET", "/aliases")))

    def remove_alias(self, alias: str) -> AliasRecord:
        return AliasRecord.model_validate(self._call("DELETE", f"/aliases/{segment(alias)}"))

    def overview(self) -> Overview:
        return Overview.model_validate(self._call("GET", "/overview"))

    def engines(self) -> list[EngineRecord]:
        return list(map(EngineRecord.model_validate, self._call("GET", "/engines")))

    def pause(self, reason: str | None = None) -> Overview:
        return Overview.model_validate(self._call("POST", "/pause", {"reason": reason}))

    def resume(self, disregard: Sequence[str] = ()) -> Overview:
        return Overview.model_validate(self._call("POST", "/resume", {"disregard": disregard}))

    def void_votes(
        self,
        source: str | None = None,
        since: str | None = None,
        until: str = "now",
        reason: str | None = None,
        *,
        simulated: bool = False,
    ) -> VotesVoided:
        """Removes a source's votes from the ratings. Times are ISO 8601, or ages such as `2h`.

        With `simulated` it removes only simulated ones, and needs neither a source nor a time.
        """
        body: dict[str, object] = {"vote_source": source, "since": since, "until": until}
        body |= {"reason": reason} | ({"simulated": True} if simulated else {})
        return VotesVoided.model_validate(self._call("POST", "/votes/void", body))

    def usage(self, by: str = "owner", since: str | None = None, until: str = "now") -> list[Usage]:
        rows = self._call("GET", "/usage", by=by, since=since, until=until)
        return list(map(Usage.model_validate, rows))
