"""This is the `tiltyard` command. It loads subcommands, and turns errors into exit codes."""

import errno
import sys
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from tiltyard.output import plain
from tiltyard_chassis.errors import BadInputError, TiltyardError
from tiltyard_chassis.files.disk import NO_SPACE

# Help panel -> module under `tiltyard.commands` -> its commands, each a function of the same name.
COMMANDS = {
    "Run": {"demo": ["demo"], "serve": ["up", "run"]},
    "Submit and read": {
        "submissions.plan": ["plan"],
        "submissions.submit": ["submit", "wait"],
        "submissions.read": ["status", "list", "logs", "usage"],
        "submissions.checks": ["report"],
        "submissions.engines": ["engines"],
        "submissions.chat": ["chat"],
        "submissions.evaluate": ["evaluate", "evaluation"],
        "submissions.arena": ["leaderboard", "preferences", "experiment"],
    },
    "Control": {
        "control.lifecycle": [
            *("deactivate", "reactivate", "protect", "release", "teardown"),
            *("retry", "rerun", "resubmit", "scale", "redeploy"),
        ],
        "control.aliases": ["promote", "canary", "rollback", "aliases"],
        "control.safeguards": ["pause", "resume", "void-votes"],
        "control.forget": ["forget"],
    },
    "Operate": {
        "operate.events": ["events"],
        "operate.replay": ["replay"],
        "operate.dead_letters": ["dead-letters"],
        "operate.repair": ["repair"],
        "operate.export": ["export"],
        "operate.webhooks": ["webhooks"],
        "operate.health": ["lag", "doctor", "create-topics"],
    },
    "Without a bus": {
        f"standalone.{name}": [name] for name in ("quantize", "stress", "profile", "rate", "judge")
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
    """Builds the application. Given a known command's name, it imports that command alone."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    commands = [
        (panel, module, name)
        for panel, modules in COMMANDS.items()
        for module, names in modules.items()
        for name in names
    ]
    for panel, module, name in [each for each in commands if each[2] == only] or commands:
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
        _exit_with(error)
    except OSError as error:
        if error.errno not in (*NO_SPACE, errno.EROFS):
            raise
        cause = f"Cannot write to {error.filename or 'the disk'}: {error.strerror}."
        _exit_with(TiltyardError(cause, "Use a disk that has free space, and is not read-only."))


def _exit_with(error: TiltyardError) -> NoReturn:
    print(plain(f"Error: {error.cause}\n{error.remedy}".strip()), file=sys.stderr)
    sys.exit(2 if isinstance(error, BadInputError) else 1)
