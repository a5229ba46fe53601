"""These commands control submissions. Those that take filters act on many at once."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tiltyard.client import Client
from tiltyard.commands import options
from tiltyard.commands.options import Name, Reason
from tiltyard.output import JsonFlag, counted, plain, print_json, print_result, print_table
from tiltyard.record_text import status_of
from tiltyard_chassis.errors import BadInputError
from tiltyard_schemas import SubmissionRecord
from tiltyard_schemas.events.control import OPERATOR_HOLD
from tiltyard_schemas.pipeline import rerun_names

Hold = Annotated[str, typer.Option(help="The hold's name.")]


def _on_one_or_many(action: Callable[..., None]) -> Callable[..., None]:
    """Builds a command from a function that declares only an action's options and help."""

    def command(
        name: options.NameOrFilters = None,
        status: options.Statuses = None,
        owner: options.Owner = None,
        label: options.Labels = None,
        older_than: options.OlderThan = None,
        newer_than: options.NewerThan = None,
        dry_run: options.DryRun = False,
        reason: Reason = None,
        as_json: JsonFlag = False,
        **action_options: Any,
    ) -> None:
        filters = options.filters_of(status, owner, label, older_than, newer_than)
        if (name is None) == (not filters):
            raise BadInputError(
                f"{action.__name__} takes either an ID or filters.",
                "Give an ID, or filters such as --status inactive --older-than 7d.",
            )
        with Client() as client:
            if name is not None and not dry_run:
                _report(client.act(name, action.__name__, reason=reason, **action_options), as_json)
                if action.__name__ in ("rerun", "redeploy") and not as_json:
                    print(
                        plain(f"The {action.__name__} was requested: see `tiltyard logs {name}`.")
                    )
                return
            chosen = filters or {"submission_id": client.status(str(name)).submission_id}
            results = client.act_on_many(
                action.__name__, chosen, dry_run=dry_run, reason=reason, **action_options
            )
        if as_json:
            print_json(results)
            return
        if not results:
            print("No submission matches.")
            return
        did = "Would be done" if dry_run else "Done"
        rows = ((each.submission_id, each.status, each.reason or did) for each in results)
        print_table(("Id", "Status", action.__name__.title()), rows)
        done = sum(each.done for each in results)
        print(f"{did} for {done:,} of {counted(len(results), 'submission')}.")

    shared = list(inspect.signature(command).parameters.values())[:-1]
    parameters = [*shared, *inspect.signature(action).parameters.values()]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    command.__doc__ = action.__doc__
    return command


def _report(record: SubmissionRecord, as_json: bool) -> None:
    holds = f", held by {', '.join(record.holds)}" if record.holds else ""
    print_result(record, f"{record.submission_id} is {status_of(record)}{holds}.", as_json)


@_on_one_or_many
def deactivate() -> None:
    """Take a submission out of battles. After a grace period it is torn down."""


@_on_one_or_many
def reactivate() -> None:
    """Undo a deactivation or a retirement."""


@_on_one_or_many
def protect(*, hold: Hold = OPERATOR_HOLD) -> None:
    """Place a hold, which protects a submission from retirement and teardown."""


@_on_one_or_many
def release(*, hold: Hold = OPERATOR_HOLD) -> None:
    """Remove a hold."""


@_on_one_or_many
def teardown(
    *, force: Annotated[bool, typer.Option("--force", help="Even if it is protected.")] = False
) -> None:
    """Delete a submission's deployments and artifact. This is final."""


@_on_one_or_many
def rerun(
    *, stage: Annotated[str, typer.Option(help=f"One of: {', '.join(rerun_names())}.")]
) -> None:
    """Measure again, keeping the id and its battles."""


@_on_one_or_many
def redeploy() -> None:
    """Restart a submission's engine on the image that is configured now."""


def retry(name: Name, as_json: JsonFlag = False) -> None:
    """Try a failed submission again."""
    with Client() as client:
        _report(client.retry(name), as_json)


def resubmit(name: Name, as_json: JsonFlag = False) -> None:
    """Submit the same spec under a new id."""
    with Client() as client:
        _report(client.resubmit(name), as_json)


def scale(
    name: Name,
    low: Annotated[int | None, typer.Option("--min", min=1, help="Minimum replicas.")] = None,
    high: Annotated[int | None, typer.Option("--max", min=1, help="Maximum replicas.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Set a submission's replicas. The GPU budget is charged for the maximum."""
    if low is None and high is None:
        raise BadInputError("No number of replicas is given.", "Add --min, --max or both.")
    with Client() as client:
        now = client.status(name)
        low = low or min(now.min_replicas, high or 1)
        record = client.scale(now.submission_id, low, high or max(now.max_replicas, low))
    least = "" if low == record.max_replicas else f"{low} to "
    text = f"{record.submission_id} will have {least}{counted(record.max_replicas, 'replica')}."
    print_result(record, text, as_json)
