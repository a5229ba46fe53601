"""`tiltyard status`, `list`, `logs` and `usage` report on submissions."""

from contextlib import suppress
from typing import Annotated

import typer

from tiltyard.client import Client
from tiltyard.commands import options
from tiltyard.commands.options import Name
from tiltyard.output import (
    JsonFlag,
    figure,
    money,
    plain,
    print_json,
    print_list,
    print_table,
    quantity,
)
from tiltyard.record_text import format_battles, print_record, status_of
from tiltyard_schemas import SubmissionRecord
from tiltyard_schemas.api.reports import LogLine


def status(name: Name, as_json: JsonFlag = False) -> None:
    """Show a submission's record."""
    with Client() as client:
        print_record(client.status(name), as_json)


def list_(
    status: options.Statuses = None,
    owner: options.Owner = None,
    label: options.Labels = None,
    older_than: options.OlderThan = None,
    newer_than: options.NewerThan = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the newest this many.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List submissions, newest first."""
    filters = options.filters_of(status, owner, label, older_than, newer_than)
    with Client() as client:
        records = client.submissions(limit, **filters)
    headers = ("Id", "Status", "Owner", "Submitted", "Size", "Rating", "Battles")
    hint = (
        "No submission matches."
        if filters
        else "There are no submissions. Try: tiltyard submit REPO"
    )
    print_list(records, headers, map(_list_row, records), hint, as_json)


def _list_row(record: SubmissionRecord) -> tuple[str, ...]:
    flag = record.rating and record.rating.flag
    return (
        record.submission_id,
        status_of(record),
        record.developer_uid or "-",
        f"{record.timestamp:%Y-%m-%d %H:%M}",
        record.model_size or "-",
        figure(record.celo_rating, ".0f") + (f" ({flag})" if flag else ""),
        format_battles(record.num_battles, record.rating.num_simulated if record.rating else 0),
    )


def logs(
    name: Name,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Follow until it is torn down, or Ctrl-C.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a submission's own log."""
    lines: list[LogLine] = []
    with Client() as client, suppress(KeyboardInterrupt):
        for line in client.follow_logs(name) if follow else client.logs(name):
            if as_json:
                lines.append(line)
            elif line.done is None:
                text = f"{line.time:%H:%M:%S} {line.level:<7} {line.stage or '':<15} {line.message}"
                print(plain(text), flush=True)
    if as_json:
        print_json(lines)


def usage(
    by: Annotated[str, typer.Option(help="owner, stage, label or label:NAME.")] = "owner",
    since: Annotated[str | None, typer.Option(help="A time, or an age such as 7d.")] = None,
    until: Annotated[str, typer.Option(help="A time, or an age.")] = "now",
    as_json: JsonFlag = False,
) -> None:
    """Total GPU-hours, cost and storage, and what early retirement saved."""
    with Client() as client:
        totals = client.usage(by, since, until)
    if as_json:
        print_json(totals)
        return
    if not totals:
        print("Nothing was used in that period.")
        return
    rows = (
        (
            each.key,
            str(each.submissions),
            quantity(each.gpu_hours),
            money(each.cost) + "+" * bool(each.cost and each.unpriced_gpu_hours),
            quantity(each.storage_bytes / 1e9),
            quantity(each.gpu_hours_saved),
        )
        for each in totals
    )
    print_table((by, "Submissions", "GPU-hours", "Cost", "Storage, GB", "GPU-hours saved"), rows)
    if any(each.cost and each.unpriced_gpu_hours for each in totals):
        print("+ Some of these GPU-hours have no price.")
