"""The `tiltyard` command: its table of commands, and how an error becomes an exit code."""

import sys
from importlib import import_module
from typing import Annotated

import typer

from tiltyard.output import plain
from tiltyard_chassis.errors import BadInputError, TiltyardError

# Help panel -> command -> the module under `tiltyard.commands` that has a function of its name.
COMMANDS = {
    "Run": {"demo": "demo", "up": "serve", "run": "serve"},
    "Submit and read": {
        **dict.fromkeys(("submit", "wait"), "submit"),
        **dict.fromkeys(("status", "list", "logs", "chat", "usage"), "read"),
        **dict.fromkeys(("leaderboard", "preferences", "experiment"), "arena"),
    },
    "Control": {
        **dict.fromkeys(("deactivate", "reactivate", "protect", "release", "teardown"), "control"),
        **dict.fromkeys(("retry", "rerun", "resubmit", "scale", "redeploy"), "control"),
        **dict.fromkeys(("promote", "rollback", "aliases"), "production"),
        **dict.fromkeys(("pause", "resume", "void-votes"), "production"),
    },
    "Operate": dict.fromkeys(
        ("events", "replay", "dead-letters", "lag", "doctor", "create-topics"), "operate"
    ),
    "Without a bus": {
        "quantize": "quantize",
        "stress": "load",
        "profile": "load",
        "rate": "rate",
        "judge": "judge",
    },
}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("tiltyard"))
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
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
            function = "list_" if name == "list" else name.replace("-", "_")
            command = getattr(import_module(f"tiltyard.commands.{module}"), function)
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name, rich_help_panel=panel)
            else:
                app.command(name, rich_help_panel=panel)(command)
    return app


def main() -> None:
    try:
        build_app(sys.argv[1] if len(sys.argv) > 1 else None)(prog_name="tiltyard")
    except TiltyardError as error:
        print(plain(f"Error: {error.cause}\n{error.remedy}".strip()), file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInputError) else 1)
