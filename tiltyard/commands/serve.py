"""`tiltyard run` starts one service, and `tiltyard up` starts all of them."""

import gc
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from tiltyard_chassis.errors import BadInputError

Home = Annotated[Path | None, typer.Option(help="The data folder. Default: ~/.tiltyard.")]
Port = Annotated[int | None, typer.Option(min=1, max=65535, help="The port to listen on.")]


def run(
    service: Annotated[
        str, typer.Argument(help="gateway, quantizer, deployer, stress, scorer or reaper.")
    ],
    port: Port = None,
    until_stdin_closes: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run one service, as a pod does."""
    # By default half the time of reading a long history goes to looking for cycles in it.
    gc.set_threshold(20_000)
    from tiltyard.services import PORTS, run_service
    from tiltyard_chassis.settings import load_settings

    if service not in PORTS:
        raise BadInputError(f"There is no service {service!r}.", f"Use one of: {', '.join(PORTS)}.")
    if until_stdin_closes:
        threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()
    run_service(service, load_settings(port=port))


def _stop_when_stdin_closes() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def up(
    home: Home = None,
    port: Port = None,
    local_root: Annotated[
        list[Path] | None,
        typer.Option(help="A folder under which models may be submitted by path. May repeat."),
    ] = None,
) -> None:
    """Run every service on this machine, until Ctrl-C."""
    from tiltyard_chassis.settings import load_settings

    given = {"home": home, "port": port, "local_roots": local_root or None}
    settings = load_settings(**given)
    if "preset" not in settings.model_fields_set:
        settings = load_settings(**given, preset="small")

    from tiltyard.supervisor import supervised

    variables = {
        "TILTYARD_HOME": str(settings.home),
        "TILTYARD_PRESET": settings.preset,
        "TILTYARD_LOCAL_ROOTS": os.pathsep.join(map(str, settings.local_roots)),
    }
    with suppress(KeyboardInterrupt), supervised(settings, variables) as supervisor:
        print(f"Tiltyard is up at {supervisor.url}, with its data in {settings.home}.")
        if home:
            print(f"For commands in another terminal: export TILTYARD_URL={supervisor.url}")
        print("Ctrl-C stops it.", flush=True)
        threading.Event().wait()
