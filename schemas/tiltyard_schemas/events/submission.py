"""A submission begins with this event."""

from pydantic import Field

from tiltyard_schemas.envelope import Payload
from tiltyard_schemas.spec import SubmissionSpec
from tiltyard_schemas.strict import Strict
from tiltyard_schemas.topics import Topic


class SubmissionCreated(SubmissionSpec, Payload, topic=Topic.SUBMISSION_CREATED):
    """This event submits a model. The subject is its id; the first spec for an id is final."""

    model_config = Strict.model_config

    attempt: int = Field(1, ge=1)
    """Above 1, this retries a failed submission."""
    retry_token: str | None = None
    """For a retry: the token in the last attempt's failure."""

    @classmethod
    def of(
        cls, spec: SubmissionSpec, attempt: int = 1, retry_token: str | None = None
    ) -> "SubmissionCreated":
        return cls(**dict(spec), attempt=attempt, retry_token=retry_token)

    @property
    def spec(self) -> SubmissionSpec:
        fields = {name: getattr(self, name) for name in SubmissionSpec.model_fields}
        return SubmissionSpec.model_construct(**fields)
