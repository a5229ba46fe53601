"""`tiltyard demo` takes two real small models through their whole lifecycle."""

import os
import re
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tiltyard.client import Client
from tiltyard.commands.submissions.engines import print_engines
from tiltyard.output import JsonFlag, plain, print_json
from tiltyard.record_text import print_leaderboard, print_record, watching
from tiltyard_chassis.errors import PermanentError
from tiltyard_chassis.files.disk import check_writable, writing_to
from tiltyard_schemas import SubmissionRecord
from tiltyard_schemas.api.arena import Standing

LIMITS = {"max_input_tokens": 96, "max_output_tokens": 24, "best_of": 2, "temperature": 0.7}
SPECS: dict[str, dict[str, object]] = {
    "smol-instruct": {
        "model_repo": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "assistant": True,
        "generation_params": LIMITS,
    },
    "smol-base": {"model_repo": "HuggingFaceTB/SmolLM2-135M", "generation_params": LIMITS},
}
VARIATION = SPECS["smol-instruct"] | {
    "model_name": "smol-cooler",
    "generation_params": LIMITS | {"temperature": 0.2},
    "skip": ["safety"],
}
SETTINGS = 'preset = "small"\nrating_interval_seconds = 0.5\nprofile_max_batch_size = 16\n'
QUESTIONS = {
    "What is the capital of France?": "paris",
    "Which planet is known as the red planet?": "mars",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "What is the largest ocean on Earth?": "pacific",
    "What is the capital of Japan?": "tokyo",
    "What do bees make?": "honey",
    "Which language is spoken in Brazil?": "portuguese",
    "What is the tallest mountain in the world?": "everest",
    "Who painted the Mona Lisa?": "leonardo",
    "What is the capital of Italy?": "rome",
    "Which animal is called the king of the jungle?": "lion",
    "What is frozen water called?": "ice",
}
RULE = "a reply that names the right answer beats one that does not; otherwise it is a tie"
STEP_SECONDS, VOTERS = 1800, 6


def demo(
    keep: Annotated[
        bool, typer.Option("--keep", help="Tear nothing down, and run the console until Ctrl-C.")
    ] = False,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: any.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Take two real small models through their whole lifecycle, then stop the services."""
    from tiltyard.supervisor import supervised
    from tiltyard_chassis.cluster.processes import free_port
    from tiltyard_chassis.settings import load_settings

    # The demo must never reach the bus, store or cluster of a real installation.
    for name in [name for name in os.environ if name.upper().startswith("TILTYARD_")]:
        del os.environ[name]
    with ExitStack() as stack:
        with writing_to(tempfile.tempdir or "a temporary folder", "TMPDIR"):
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tiltyard-demo-")))
        check_writable(home, "TMPDIR")
        (home / "settings.toml").write_text(SETTINGS)
        os.environ["TILTYARD_HOME"] = str(home)
        _say("Starting six services, on the embedded log.")
        log = home / "services.log"
        try:
            running = supervised(load_settings(port=port or free_port()), {}, log)
            client = stack.enter_context(Client(stack.enter_context(running).url))
        except PermanentError:
            _say(log.read_text(errors="replace")[-4000:] if log.exists() else "")
            raise
        records = _run_lifecycle(client, keep=keep)
        if as_json:
            print_json(records)
        else:
            for record in records:
                print()
                print_record(record)
            print()
            print_engines(client.engines())
            print_leaderboard(client.leaderboard())
            print(f"The votes are simulated: {RULE}.")
        if keep:
            sys.stdout.flush()
            _say(f"\nThe console is at {client.url}. Ctrl-C stops it, and deletes the demo's data.")
            with suppress(KeyboardInterrupt):
                threading.Event().wait()


def _run_lifecycle(client: Client, *, keep: bool) -> list[SubmissionRecord]:
    ids = []
    # One after the other: on one machine's cores, each would slow the other's measurements.
    for name, spec in SPECS.items():
        ids.append(client.submit({**spec, "model_name": name}).submission_id)
        with watching(client) as show:
            client.wait(ids[-1], "measured", timeout=STEP_SECONDS, on_record=show)
    _say(f"\nBattles. The votes are simulated: {RULE}.")
    with ThreadPoolExecutor(VOTERS) as voters:
        for lines in voters.map(partial(_battle, client), QUESTIONS):
            _say(lines)
    loser = min(_wait_for_ratings(client), key=lambda each: each.celo_rating or 0).submission_id
    ids.append(_add_variation(client))
    if not keep:
        _say(f"\nDeactivating {loser}, which is rated lowest, and tearing it down.")
        client.deactivate(loser, "It was rated lowest in the demo's simulated votes.")
        client.teardown(loser)
        client.wait(loser, "torndown", timeout=STEP_SECONDS)
    return [client.status(each) for each in ids]


def _battle(client: Client, question: str) -> str:
    """Casts a simulated vote, and returns both replies with the winner's marked."""
    battle = client.battle(question)
    winner = simulated_vote(QUESTIONS[question], battle.reply_a, battle.reply_b)
    names, lines = client.vote(battle.battle_id, winner, simulated=True), [question]
    for side, reply in (("model_a", battle.reply_a), ("model_b", battle.reply_b)):
        lines.append(f"  {'*' if side == names.winner else ' '} {getattr(names, side)}: {reply}")
    return "\n".join(lines)


def _add_variation(client: Client) -> str:
    _say("\nA variation of the first model, at a lower temperature.")
    began, name = time.monotonic(), client.submit(VARIATION).submission_id
    with watching(client) as show:
        record = client.wait(name, "measured", timeout=STEP_SECONDS, on_record=show)
    seconds = time.monotonic() - began
    (engine,) = (each for each in client.engines() if each.name == record.deployment)
    together = " and ".join(engine.submissions)
    _say(f"After {seconds:.0f} s, the engine {engine.name} serves {together}.")
    question = next(iter(QUESTIONS))
    _say(f"{question}\n    {name}: {client.chat(name, question).model_output}")
    return name


def simulated_vote(answer: str, reply_a: str, reply_b: str) -> str:
    a, b = (bool(re.search(rf"\b{answer}", each, re.IGNORECASE)) for each in (reply_a, reply_b))
    return {(True, False): "a", (False, True): "b", (True, True): "tie"}.get((a, b), "both_bad")


def _wait_for_ratings(client: Client) -> list[Standing]:
    deadline = time.monotonic() + 120
    while any(each.num_battles < len(QUESTIONS) for each in client.leaderboard()):
        if time.monotonic() > deadline:
            raise PermanentError("The votes were not counted.", "Please report this as a bug.")
        time.sleep(0.2)
    return client.leaderboard()


def _say(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)
