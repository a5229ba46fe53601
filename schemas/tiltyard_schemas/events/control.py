"""Requests on the `control` topic. Whether one is void depends only on those before it."""

from typing import Annotated

from pydantic import Field, JsonValue, StringConstraints

from tiltyard_schemas.envelope import Payload
from tiltyard_schemas.spec import SubmissionId
from tiltyard_schemas.topics import Topic

Reason = Annotated[str, StringConstraints(max_length=2000)]
OPERATOR_HOLD = "operator"


class Request(Payload):
    """A request about the submission that is its subject."""

    reason: Reason | None = None
    seen: int | None = Field(None, ge=0)
    """Set only on an automatic request: how many control events its author had seen for this
    submission. It is void if another came in between."""


class DeactivationRequested(Request, topic=Topic.CONTROL):
    """Takes a submission out of battles. After a grace period it is torn down."""

    evidence: dict[str, JsonValue] | None = None
    """For a retirement: the figures that decided it."""


class ReactivationRequested(Request, topic=Topic.CONTROL):
    """Undoes a deactivation, unless teardown has been accepted."""


class ProtectionRequested(Request, topic=Topic.CONTROL):
    """Places a hold, which keeps a submission from being retired or torn down."""

    hold: SubmissionId = OPERATOR_HOLD
    """The hold's name."""
    holder: SubmissionId | None = None
    """The submission that needs this one. The hold is then named for it, and lapses with it."""


class ReleaseRequested(Request, topic=Topic.CONTROL):
    """Removes an operator's hold."""

    hold: SubmissionId = OPERATOR_HOLD


class TeardownRequested(Request, topic=Topic.CONTROL):
    """Deletes a submission's deployments and artifact. Once accepted, it is final."""

    force: bool = False
    """Tear it down even if it is protected. That ends any experiment that it is an arm of."""


class ExperimentRequest(Payload):
    """A request about the experiment that is its subject."""


class ExperimentCreated(ExperimentRequest, topic=Topic.CONTROL):
    """Defines an experiment. It holds nothing until it starts."""

    arms: tuple[SubmissionId, ...] = Field(min_length=2, max_length=64)
    """The submissions to compare. The first is the baseline."""


class ExperimentStarted(ExperimentRequest, topic=Topic.CONTROL):
    """Holds every arm, or is void as a whole. A frozen experiment may start again."""

    arms: tuple[SubmissionId, ...] = Field(min_length=2, max_length=64)


class ExperimentFrozen(ExperimentRequest, topic=Topic.CONTROL):
    """Stops assigning users, and releases the arms."""


class ExperimentEnded(ExperimentRequest, topic=Topic.CONTROL):
    """Releases the arms for good."""


class InstallationNamed(Payload, topic=Topic.CONTROL):
    """The first service on a new bus names the installation in the subject; the first name wins.

    Resources carry that name, so installations can share a cluster and a store.
    """
