"""Several commands share these arguments and options."""

from typing import Annotated, Any

import typer

Name = Annotated[str, typer.Argument(metavar="ID", help="A submission's id, or an alias.")]
NameOrFilters = Annotated[
    str | None, typer.Argument(metavar="[ID]", help="An id or an alias. Or give filters.")
]
Reason = Annotated[str | None, typer.Option(help="Why, for the record.")]

_FILTERS = "Filters"
Statuses = Annotated[
    list[str] | None,
    typer.Option("--status", help="Any of these statuses. May repeat.", rich_help_panel=_FILTERS),
]
Owner = Annotated[str | None, typer.Option(help="Its developer_uid.", rich_help_panel=_FILTERS)]
Labels = Annotated[
    list[str] | None,
    typer.Option("--label", help="NAME=VALUE, or NAME. May repeat.", rich_help_panel=_FILTERS),
]
OlderThan = Annotated[str | None, typer.Option(help="Such as 7d.", rich_help_panel=_FILTERS)]
NewerThan = Annotated[str | None, typer.Option(help="Such as 12h.", rich_help_panel=_FILTERS)]
Better = Annotated[
    str | None, typer.Option(metavar="higher|lower", help="Which way the metric is better.")
]
ZeroIfMissing = Annotated[
    bool, typer.Option("--zero-if-missing", help="Count a user with no value of the metric as 0.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would happen.")]


def statuses_of(given: list[str] | None) -> list[str] | None:
    return [each.strip().lower() for text in given or () for each in text.split(",")] or None


def filters_of(
    status: list[str] | None,
    owner: str | None,
    label: list[str] | None,
    older_than: str | None,
    newer_than: str | None,
) -> dict[str, Any]:
    filters = {"status": statuses_of(status), "owner": owner, "label": label or None}
    filters |= {"older_than": older_than, "newer_than": newer_than}
    return {name: value for name, value in filters.items() if value is not None}
