"""`tiltyard promote`, `canary`, `rollback` and `aliases` manage the aliases that clients call."""

from typing import Annotated

import typer

from tiltyard.client import Client
from tiltyard.commands.options import Better, Name, ZeroIfMissing
from tiltyard.output import JsonFlag, plain, print_json, print_list, print_result
from tiltyard.traffic_text import (
    canary_text,
    percent,
    print_metric,
    print_traffic,
    print_warnings,
    read_share,
)
from tiltyard_chassis.errors import BadInputError
from tiltyard_schemas.api.reports import AliasRecord

AliasName = Annotated[str, typer.Argument(metavar="NAME", help="The alias.")]


def promote(
    name: Name,
    alias: Annotated[str, typer.Option("--as", metavar="NAME", help="The alias.")],
    as_json: JsonFlag = False,
    share: Annotated[
        str | None, typer.Option(help="Give it only this share of the users, such as 5%.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="Roll the share back if this is worse.")
    ] = None,
    better: Better = None,
    zero_if_missing: ZeroIfMissing = False,
    force: Annotated[
        bool, typer.Option("--force", help="Although its canary was rolled back.")
    ] = False,
) -> None:
    """Point an alias, or a share of its users, at a submission. Both models get holds."""
    with Client() as client:
        client.promote(
            name,
            alias,
            share=None if share is None else read_share(share),
            metric=metric,
            better=better,
            zero_if_missing=zero_if_missing,
            force=force,
        )
        _show(next(each for each in client.aliases() if each.name == alias), as_json)


def canary(
    alias: AliasName,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, the one that guards it.")
    ] = None,
    better: Better = None,
    zero_if_missing: ZeroIfMissing = False,
    as_json: JsonFlag = False,
) -> None:
    """Show an alias's canary, and how its candidate does on one of the app's metrics."""
    with Client() as client:
        record, report = client.canary(alias), None
        if name := metric or (record.guard and record.guard.metric):
            zero = zero_if_missing or None
            report = client.canary_metric(alias, name, better=better, zero_if_missing=zero)
        elif better or zero_if_missing:
            raise BadInputError("That option describes a metric.", "Add --metric NAME.")
    if as_json:
        print_json({**dict(record), "report": report})
        return
    print(plain(canary_text(record)))
    assert record.traffic
    print_traffic((record.incumbent, record.candidate), record.traffic)
    if report:
        print_metric(report)
    else:
        print_warnings(record.traffic.warnings)


def rollback(
    alias: AliasName,
    as_json: JsonFlag = False,
    to: Annotated[
        str | None,
        typer.Option(metavar="ID", help="The target that you expect. A repeat then does nothing."),
    ] = None,
) -> None:
    """End an alias's canary, or else point the alias back at its previous target."""
    with Client() as client:
        _show(client.rollback(alias, to), as_json)


def aliases(
    remove: Annotated[
        str | None, typer.Option(metavar="NAME", help="First remove this one, and its holds.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the aliases."""
    with Client() as client:
        if remove:
            client.remove_alias(remove)
        found = client.aliases()
    rows = ((each.name, each.target, each.previous or "-", _share(each)) for each in found)
    hint = "There are no aliases. Make one with: tiltyard promote ID --as NAME"
    print_list(found, ("Alias", "Target", "Previous", "Canary"), rows, hint, as_json)


def _share(alias: AliasRecord) -> str:
    return f"{alias.canary.candidate}, {percent(alias.canary.share)}" if alias.canary else "-"


def _show(alias: AliasRecord, as_json: bool) -> None:
    if alias.canary:
        undo = f"To end the canary: tiltyard rollback {alias.name} --to {alias.target}"
        print_result(alias, f"{canary_text(alias.canary)}\n{undo}", as_json)
        return
    back = f" A rollback returns it to {alias.previous}." if alias.previous else ""
    print_result(alias, f"{alias.name} points at {alias.target}.{back}", as_json)
