"""An outside service, such as a benchmark harness, reports its own figures for a submission."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from tiltyard_schemas.api.chat import whole_characters
from tiltyard_schemas.envelope import Lenient, Payload
from tiltyard_schemas.topics import Topic

MAX_CHECKS, MAX_FIGURES = 32, 100
"""A submission has at most this many checks, and a check this many figures."""
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_@-]{0,63}"
"""A name has no dot, since a gate joins names with dots."""


def _folded(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise ValueError("a name is 1 to 64 letters, digits, _, - and @, as in `pass@1`")
    return name.lower()


CheckName = Annotated[
    str, AfterValidator(_folded), Field(json_schema_extra={"pattern": f"^{NAME_PATTERN}$"})
]
"""The name of a check, or of one of its figures. Case makes no difference."""


def _distinct(figures: Any) -> Any:
    if isinstance(figures, dict) and len({str(each).lower() for each in figures}) < len(figures):
        raise ValueError("two names differ only in case; rename one")
    return figures


Figures = Annotated[
    dict[CheckName, float], Field(max_length=MAX_FIGURES), BeforeValidator(_distinct)
]
_Reason = Annotated[str, Field(min_length=1, max_length=2000), BeforeValidator(whole_characters)]


class CheckReport(Lenient):
    state: Literal["running", "done", "failed"] = "done"
    """`failed` means that it could not measure. With `running`, gates wait for the next report."""
    figures: Figures = Field(default_factory=dict)
    """Numbers by name. Only a check that is `done` has them."""
    reason: _Reason | None = None
    """Why it failed, or a remark on its figures."""
    url: str | None = Field(None, pattern=r"^https?://[!-~]+$", max_length=2000)
    """A page with the details."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.state == "done" and not self.figures:
            raise ValueError("it has no figures; give some, or the state running or failed")
        if self.state != "done" and self.figures:
            raise ValueError(f"it is {self.state}, and has figures; leave them out")
        if self.state == "failed" and not self.reason:
            raise ValueError("it failed, and has no reason; give one")
        return self


class NewCheckReport(CheckReport):
    """The gateway takes a report in this form, which refuses a misspelt field."""

    model_config = ConfigDict(extra="forbid", defer_build=False)


class CheckReported(CheckReport, Payload, topic=Topic.CHECKS):
    """An outside check reports on the submission. It replaces that check's earlier report whole."""

    check: CheckName


class CheckRecord(CheckReport):
    """This is the latest report of one check, as a submission's record shows it."""

    source: str
    """Who reported it. For a token, that is `tiltyard/gateway/` and its name."""
    time: datetime

    def __str__(self) -> str:
        figures = ", ".join(f"{name} {value:.6g}" for name, value in self.figures.items())
        return (figures or self.state) + (f": {self.reason}" if self.reason else "")
