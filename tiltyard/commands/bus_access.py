"""This module lets a command open the bus itself, so that it works with no service running."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, TypeVar

import typer

from tiltyard_chassis.bus import Bus, open_bus
from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.wiring import open_context
from tiltyard_chassis.settings import Settings, load_settings
from tiltyard_chassis.telemetry.logs import configure_logs
from tiltyard_schemas.api.selection import read_time

T = TypeVar("T")
Since = Annotated[str | None, typer.Option(help="A time, or an age such as 2h.")]
Subject = Annotated[
    str | None, typer.Option("--submission", "--subject", help="Only this id; not an alias.")
]


def command_settings() -> Settings:
    settings = load_settings()
    configure_logs("command", settings)
    if settings.on_kafka:
        return settings
    # Opening the embedded log expires it, and the services may keep text longer than the default.
    periods = {name for name in Settings.model_fields if name.endswith("_retention_days")}
    unset = periods - settings.model_fields_set
    return settings.model_copy(update=dict.fromkeys(unset, timedelta.max.days))


def _existing_bus_settings() -> Settings:
    settings = command_settings()
    if not settings.on_kafka and not settings.log_path.exists():
        raise BadInputError(
            f"There is no log at {settings.log_path}.",
            "Set TILTYARD_HOME or TILTYARD_BUS as the services have it.",
        )
    return settings


def on_bus(work: Callable[[Bus], Awaitable[T]]) -> T:
    async def run() -> T:
        async with open_bus(_existing_bus_settings()) as bus:
            return await work(bus)

    return asyncio.run(run())


def in_context(work: Callable[[Context], Awaitable[T]]) -> T:
    async def run() -> T:
        async with open_context("command", _existing_bus_settings()) as context:
            return await work(context)

    return asyncio.run(run())


def parse_time(text: str | None) -> datetime | None:
    try:
        return read_time(text, datetime.now(UTC)) if text else None
    except ValueError as error:
        raise BadInputError(f"{text!r} cannot be read.", f"Please {error}.") from None
