"""These client methods send an app's feedback, and read it for canaries and experiments."""

from math import isfinite

from tiltyard.client.connection import Connection, segment
from tiltyard_chassis.errors import BadInputError
from tiltyard_schemas.api.traffic import CanaryRecord, FeedbackReceipt, MetricReport


class TrafficCalls(Connection):
    def feedback(
        self,
        metric: str,
        value: float,
        *,
        completion_id: str | None = None,
        user: str | None = None,
        id: str | None = None,
    ) -> FeedbackReceipt:
        """Gives a number for a completion or for a user. With `id`, a user's is safe to repeat."""
        if not isfinite(value):
            raise BadInputError(f"The value of {metric} is {value}.", "Send a finite number.")
        about = {"completion_id": completion_id, "user": user, "id": id}
        body = {"metric": metric, "value": float(value), **about}
        return FeedbackReceipt.model_validate(self._call("POST", "/feedback", body))

    def canary(self, alias: str) -> CanaryRecord:
        """Returns the alias's running canary, or else its last."""
        return CanaryRecord.model_validate(self._call("GET", f"/aliases/{segment(alias)}/canary"))

    def canary_metric(
        self,
        alias: str,
        metric: str,
        *,
        better: str | None = None,
        zero_if_missing: bool | None = None,
        history: bool = False,
    ) -> MetricReport:
        """Compares a canary's candidate with its incumbent. `better` is `higher` or `lower`."""
        path = f"/aliases/{segment(alias)}/canary/metrics/{segment(metric)}"
        query = {"better": better, "zero_if_missing": zero_if_missing, "history": history}
        return MetricReport.model_validate(self._call("GET", path, **query))

    def experiment_metric(
        self,
        name: str,
        metric: str,
        *,
        better: str | None = None,
        zero_if_missing: bool = False,
        history: bool = False,
    ) -> MetricReport:
        """Compares each arm with the baseline. `better` is `higher` or `lower`."""
        path = f"/experiments/{segment(name)}/metrics/{segment(metric)}"
        query = {"better": better, "zero_if_missing": zero_if_missing, "history": history}
        return MetricReport.model_validate(self._call("GET", path, **query))
