"""`tiltyard forget` erases the text of users' battles."""

from typing import Annotated

import typer

from tiltyard.client import Client
from tiltyard.output import JsonFlag, counted, print_result
from tiltyard_schemas.api.erasures import Forgotten


def forget(
    users: Annotated[
        list[str],
        typer.Option("--user", help="Exactly as your app gave it as a battle's user. May repeat."),
    ],
    as_json: JsonFlag = False,
) -> None:
    """Erase the text of a user's battles. Their votes still count. This is final."""
    with Client() as client:
        forgotten = client.forget(users)
        lines = list(map(_describe, forgotten))
        if any(each.battles != 0 for each in forgotten):
            lines.append(
                "Exports and backups leave that text out from now on. Kafka erases it within a day "
                "if the topic is compacted, which `tiltyard doctor` checks."
            )
        if not as_json and client.evaluations(limit=1):
            lines.append(
                "Conversations that were uploaded for evaluations name no user, and stay for "
                "evaluation_retention_days."
            )
    print_result(forgotten, "\n".join(lines), as_json)


def _describe(each: Forgotten) -> str:
    if each.battles is None:
        return f"{each.user}: the reaper has not finished. It erases the text by itself."
    if not each.battles:
        return f"{each.user}: no text is kept under exactly this id."
    return f"{each.user}: found the text of {counted(each.battles, 'battle')}."
