"""What a release offers. `python -m tests.compatibility.snapshot` stores this one's, once."""

import gzip
import inspect
import json
import os
import shutil
import sqlite3
import tempfile
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path

import typer

import tiltyard
import tiltyard_schemas
from tests.simulation.world import open_world, save_models
from tests.support.installation import LIMITS, eventually, installation
from tests.support.latency_curves import run_virtually
from tests.support.local_hub import local_hub
from tiltyard.cli import build_app
from tiltyard_chassis.settings import Settings

RELEASES = Path(__file__).with_name("releases")


def commands(command, words="tiltyard"):
    yield words
    for position, parameter in enumerate(command.params):
        flags = [name for name in parameter.opts if name.startswith("-")]
        yield from (f"{words} {flag}" for flag in flags or [f"<argument {position}>"])
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{words} {name}")


def routes():
    async def document():
        async with open_world(Path("/"), services=()) as world, world.gateway() as http:
            return (await http.get("/openapi.json")).json()

    described = run_virtually(document())
    for path, methods in described["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{method.upper()} {path}")
            asked = (e for e in operation.get("parameters", ()) if e["in"] == "query")
            yield from (f"{route} ?{each['name']}" for each in asked)
    for name, schema in described["components"]["schemas"].items():
        plain = name.removesuffix("-Input").removesuffix("-Output")
        yield from (f"field {plain}.{field}" for field in schema.get("properties", ()))


def names():
    for module in (tiltyard, tiltyard_schemas):
        yield from (f"{module.__name__}.{name}" for name in module.__all__)
    for name, method in inspect.getmembers(tiltyard.Client, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            parameters = enumerate(inspect.signature(method).parameters.values())
            for position, each in parameters:
                place = "" if each.kind >= each.KEYWORD_ONLY else f"{position} "
                yield f"Client.{name}({place}{each.name})"
    for name, kind in tiltyard_schemas.EVENT_TYPES.items():
        yield f"{name} on {kind.topic}"
        yield from (f"{name} {field}" for field in kind.model_fields)
    yield from (f"setting {name}" for name in Settings.model_fields)


def offered():
    return {*commands(typer.main.get_command(build_app())), *routes(), *names()}


def store_release(folder):
    """An embedded installation that has served, rated, failed and torn down, as it lies on disk."""
    folder.mkdir(parents=True)
    (folder / "offered.txt").write_text("".join(f"{line}\n" for line in sorted(offered())))
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        # From a hub, so that no record names a folder of this machine.
        hub = stack.enter_context(local_hub(save_models(Path(home, "models")) / "good"))
        os.environ["HF_ENDPOINT"] = hub.url
        site = stack.enter_context(installation(Path(home)))
        client = site.client
        for name in ("kept", "lost"):
            client.submit({"model_repo": f"tests/{name}", "generation_params": LIMITS}, name)
            site.wait(name)
        client.submit("tests/failed@no-such-revision", "failed")
        client.create_experiment("trial", ["kept", "lost"])
        for step in ("start", "freeze", "end"):
            client.advance_experiment("trial", step)
        for winner in ("a", "b", "tie"):
            client.vote(client.battle("Hello").battle_id, winner, simulated=True)
        client.promote("kept", "production")
        client.deactivate("lost")
        client.teardown("lost")
        site.wait("lost", "torndown")
        eventually(lambda: client.status("kept").num_battles == 3)
        records = [each.model_dump(mode="json") for each in client.submissions()]
        site.stop()
        (folder / "records.json").write_text(json.dumps(records, indent=1) + "\n")
        with closing(sqlite3.connect(site.settings.log_path)) as log:
            log.execute("VACUUM INTO ?", [f"{home}/whole"])
            rows = log.execute("SELECT topic, CAST(value AS TEXT) FROM records ORDER BY rowid")
            (folder / "events.tsv").write_text("".join(f"{t}\t{value}\n" for t, value in rows))
        (folder / "log.sqlite.gz").write_bytes(gzip.compress(Path(home, "whole").read_bytes()))
        shutil.copytree(site.home / "store", folder / "store")


if __name__ == "__main__":
    store_release(RELEASES / version("tiltyard"))
