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
from tests.simulation.world import SMALLEST, open_world, save_models
from tests.support.adapters import plain_adapter
from tests.support.engines import save_tiny_llama
from tests.support.installation import LIMITS, eventually, installation
from tests.support.latency_curves import run_virtually
from tests.support.local_hub import local_hub
from tiltyard.cli import build_app
from tiltyard_chassis.settings import Settings

RELEASES = Path(__file__).with_name("releases")
ANSWERED = (
    *("/evaluations/stories", "/evaluations/stories/transcript", "/aliases"),
    *("/aliases/production/canary", "/aliases/production/canary/metrics/retry"),
)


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


def try_an_adapter(site):
    """It shares the engine of `kept`. It is checked, evaluated, and tried as a canary."""
    client = site.client
    client.submit({"model_repo": "tests/tuned", "generation_params": LIMITS}, "tuned")
    judge = {"model_repo": "tests/judge", "submission_type": "reward", "skip": ["profile"]}
    client.submit(judge | {"generation_params": LIMITS}, "judge")
    for name in ("tuned", "judge"):
        site.wait(name)
    client.report_check("tuned", "quiz", {"accuracy": 0.75})
    questions = [f"Tell me story {number}." for number in range(4)]
    client.evaluate(questions, ["kept", "tuned"], "judge", evaluation_id="stories")
    assert client.wait_for_evaluation("stories").status == "done"
    client.promote("tuned", "production", share=0.5, metric="retry", better="lower")
    for user in range(8):
        reply = client.chat("production", "Hello", user=f"user-{user}")
        client.feedback("retry", user % 2, completion_id=reply.completion_id)
    eventually(lambda: sum(e.users for e in client.canary_metric("production", "retry").arms) == 8)
    client.rollback("production", to="kept")
    eventually(lambda: client.canary_metric("production", "retry").final)
    eventually(lambda: not client.status("tuned").holds)


def answers(site):
    """What the routes say of all that is not a submission's record, by path."""
    texts = {path: site.get("gateway", path).raise_for_status().text for path in ANSWERED}
    return {path: list(map(json.loads, text.splitlines())) for path, text in texts.items()}


def store_release(folder):
    """An embedded installation that has served, rated, failed and torn down, as it lies on disk."""
    folder.mkdir(parents=True)
    (folder / "offered.txt").write_text("".join(f"{line}\n" for line in sorted(offered())))
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        # From a hub, so that no record names a folder of this machine.
        good, repos = save_models(Path(home, "models")) / "good", {}
        named = {"base_model_name_or_path": "tests/kept"}
        repos["tests/tuned"] = plain_adapter(good, good.with_name("tuned"), r=2, **named)
        repos["tests/judge"] = good.with_name("judge")
        save_tiny_llama(repos["tests/judge"], labels=("reward",), **SMALLEST)
        hub = stack.enter_context(local_hub(good, repos=repos))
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
        try_an_adapter(site)
        client.deactivate("lost")
        client.teardown("lost")
        site.wait("lost", "torndown")
        eventually(lambda: client.status("kept").num_battles == 3)
        records = [each.model_dump(mode="json") for each in client.submissions()]
        (folder / "answers.json").write_text(json.dumps(answers(site), indent=1) + "\n")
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
