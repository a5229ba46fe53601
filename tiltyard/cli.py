"""The `tiltyard` command: its table of commands, and how an error becomes an exit code."""

import sys
from importlib import import_module

import typer

from tiltyard_chassis.errors import BadInputError, TiltyardError

# Help panel -> command -> the module under `tiltyard.commands` that has a function of its name.
COMMANDS = {
    "Without a bus": {
        "quantize": "quantize",
        "stress": "load",
        "profile": "load",
        "rate": "rate",
        "judge": "judge",
    },
}


def _root() -> None:
    """Take a chat model from a Hugging Face repo to a quantized, measured and rated service."""


def build_app(only: str | None = None) -> typer.Typer:
    """The application. Given a known command's name, it imports that command alone."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    known = any(only in commands for commands in COMMANDS.values())
    for panel, commands in COMMANDS.items():
        for name, module in commands.items():
            if known and name != only:
                continue
            command = getattr(import_module(f"tiltyard.commands.{module}"), name.replace("-", "_"))
            app.command(name, rich_help_panel=panel)(command)
    return app


def main() -> None:
    try:
        build_app(sys.argv[1] if len(sys.argv) > 1 else None)(prog_name="tiltyard")
    except TiltyardError as error:
        print(f"Error: {error.cause}\n{error.remedy}".strip(), file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInputError) else 1)
