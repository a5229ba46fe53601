"""Tiltyard's Python client. The names exported here, and by `tiltyard_schemas`, are stable."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tiltyard.client import Client, GateMissedError, GatewayError
    from tiltyard_chassis.errors import BadInputError, TiltyardError

__all__ = ["BadInputError", "Client", "GateMissedError", "GatewayError", "TiltyardError"]


def __getattr__(name: str) -> Any:
    """Imported on first use, because the commands that need no client must start quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'tiltyard' has no attribute {name!r}")
    ours = name not in ("BadInputError", "TiltyardError")
    return getattr(import_module("tiltyard.client" if ours else "tiltyard_chassis.errors"), name)
