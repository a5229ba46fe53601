"""`tiltyard webhooks` shows what waits for each receiver, tests receivers, and makes secrets."""

import asyncio
import secrets
from base64 import b64encode
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from tiltyard.commands.bus_access import in_context
from tiltyard.output import JsonFlag, print_list, print_result
from tiltyard_chassis.errors import BadInputError, PermanentError
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.tasks import in_background
from tiltyard_chassis.settings import Settings, load_settings
from tiltyard_chassis.settings.webhooks import SECRET_PREFIX
from tiltyard_reaper.webhooks.outbox import Outbox
from tiltyard_schemas.events.webhooks import Notice

webhooks = typer.Typer(help="List and test the receivers of webhooks.")
_NONE = "No receiver is set up."
_SET_UP = "Add one to the `webhooks` setting, and run this with the reaper's settings."


@webhooks.callback(invoke_without_command=True)
def _by_default(typed: typer.Context, as_json: JsonFlag = False) -> None:
    if typed.invoked_subcommand is None:
        list_(as_json)


@webhooks.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """List the receivers, and how many notices wait for each."""
    found = in_context(_receivers)
    rows = (
        (
            each["name"],
            each["format"],
            ", ".join(each["events"] or ["all"]),
            f"{each['waiting']:,}",
            each["waiting_since"] or "-",
        )
        for each in found
    )
    headers = ("Receiver", "Format", "Events", "Waiting", "Since")
    print_list(found, headers, rows, f"{_NONE} {_SET_UP}", as_json)


async def _receivers(context: Context) -> list[dict[str, Any]]:
    outbox = Outbox(context)
    async with in_background(outbox.run()):
        await outbox.catch_up()
    return [
        {"name": name, "format": each.format, "events": each.events, "waiting": len(times)}
        | {"waiting_since": min(times).isoformat(timespec="seconds") if times else None}
        for name, each in context.settings.webhooks.items()
        for times in [[pending.queued for pending in outbox.pending[name].values()]]
    ]


@webhooks.command("test")
def send_test(
    name: Annotated[str | None, typer.Argument(help="A receiver. By default, each.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Post a signed test message now, and show how each receiver answers."""
    settings = load_settings()
    if not settings.webhooks:
        raise BadInputError(_NONE, _SET_UP)
    if name is not None and name not in settings.webhooks:
        known = ", ".join(settings.webhooks)
        raise BadInputError(f"There is no receiver {name[:128]!r}.", f"Name one of {known}.")
    problems = asyncio.run(_post_tests(settings, [name] if name else list(settings.webhooks)))
    answers = [{"name": e, "delivered": not why, "problem": why} for e, why in problems.items()]
    text = "\n".join(f"{each} {why or 'took the test message'}." for each, why in problems.items())
    print_result(answers, text, as_json)
    if failed := [each for each, why in problems.items() if why]:
        raise PermanentError(
            f"The test message did not reach {', '.join(failed)}.",
            "Check its URL, and that the receiver has the same secret.",
        )


async def _post_tests(settings: Settings, names: list[str]) -> dict[str, str | None]:
    from tiltyard_chassis.inference.endpoints.transport import HttpTransport
    from tiltyard_reaper.webhooks.posting import post

    now, seconds = datetime.now(UTC), settings.webhook_timeout_seconds
    notice = Notice(
        id=f"msg_{secrets.token_hex(16)}",
        type="webhook.test",
        timestamp=now,
        text="This is a test of Tiltyard's webhooks.",
        data={"url": settings.console_url},
    )
    async with aclosing(HttpTransport()) as transport:
        posts = (post(transport, settings.webhooks[each], notice, now, seconds) for each in names)
        refusals = await asyncio.gather(*posts)
    return {name: each.why if each else None for name, each in zip(names, refusals, strict=True)}


@webhooks.command()
def secret(as_json: JsonFlag = False) -> None:
    """Print a new signing secret. It is stored nowhere."""
    text = SECRET_PREFIX + b64encode(secrets.token_bytes(32)).decode()
    print_result({"secret": text}, text, as_json)
