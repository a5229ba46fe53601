"""What `truncation_step` gains on real vLLM, and how much context it gives up.

The built-in conversations are replayed from the turn at which each outgrows a 1,024-token window,
with one reply to a turn. The two specs take turns on one engine, so that drift meets both alike.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections import Counter
from contextlib import aclosing
from pathlib import Path

from tests.support.chat_fixture import open_chat_fixture
from tests.support.hub import SMOL_INSTRUCT, download
from tests.support.vllm import vllm
from tiltyard_chassis.inference.model_inputs import model_input
from tiltyard_chassis.prompting.conversation import Conversation, parts_of_messages
from tiltyard_stress.conversations.cache_hits import counters_in
from tiltyard_stress.conversations.replay import Session
from tiltyard_stress.conversations.scripts import load_scripts
from tiltyard_stress.workloads.engine_load import EngineLoad
from tiltyard_stress.workloads.turns import DeploymentTurns

WINDOW, STEP, USERS = 1024, 256, 4
LEAST_HIT_RATE, LEAST_GAIN = 0.6, 1.25


async def inputs_of(model, script):
    """Yields the model's input at each of the script's turns."""
    session = Session(script, 0, model.context.random)
    while not session.ended:
        conversation = Conversation(parts_of_messages(session.turn(1).messages))
        yield await model_input(model, conversation.parts, model.layout(conversation))
        session.advance("")


async def replay(model, starts, turns):
    """Returns the totals of the turns after each user's first, which fills the cache."""
    sessions = [Session(script, start, model.context.random) for script, start in starts]
    async with aclosing(EngineLoad(model)) as load:
        sender = DeploymentTurns(model, load, None, asyncio.Semaphore())

        async def converse(session, count):
            for _ in range(count):
                _, text = await sender.send(session.turn(1), 600, lambda: None)
                session.advance(text)

        await asyncio.gather(*(converse(each, 1) for each in sessions))
        before, began = counters_in(await load.metrics()), time.perf_counter()
        await asyncio.gather(*(converse(each, turns) for each in sessions))
        seconds, after = time.perf_counter() - began, counters_in(await load.metrics())
    hit, queried = after.hit - before.hit, after.queried - before.queried
    print(
        f"{model.id:8}{len(sessions) * turns} turns in {seconds:.1f} s, {hit / queried:.0%} cached"
    )
    return Counter(turns=len(sessions) * turns, seconds=seconds, hit=hit, queried=queried)


async def compare(fixture, folder, server, options):
    params = {"max_input_tokens": WINDOW, "max_output_tokens": options.output_tokens, "best_of": 1}
    models = []
    for name, step in (("plain", None), ("stepped", STEP)):
        spec = {"generation_params": params, "formatter": {"truncation_step": step}}
        await fixture.add(name, folder, server, **spec)
        models.append(await fixture.chat.model(fixture.chat.serving(name), "profiler"))

    starts, kept = [], {model.id: [] for model in models}
    for script in load_scripts(None).scripts[:32]:
        for model in models:
            cut = [len(each.tokens) async for each in inputs_of(model, script) if each.truncated]
            kept[model.id] += cut
        if len(cut) > options.turns:
            starts.append((script, len(script.exchanges) - len(cut)))

    totals = {model.id: Counter() for model in models}
    for block in range(options.blocks):
        for model in models[:: -1 if block % 2 else 1]:
            totals[model.id] += await replay(model, starts[block * USERS :][:USERS], options.turns)

    print(f"\n{'':8}{'cached':>8}{'turns a second':>16}{'prompt tokens: mean':>22}{'least':>8}")
    for name, total in totals.items():
        print(
            f"{name:8}{total['hit'] / total['queried']:>8.1%}"
            f"{total['turns'] / total['seconds']:>16.3f}"
            f"{sum(kept[name]) / len(kept[name]):>22.0f}{min(kept[name]):>8}"
        )
    plain, stepped = totals.values()
    return stepped["hit"] / stepped["queried"], plain["seconds"] / stepped["seconds"]


async def measure(folder, server, options):
    with tempfile.TemporaryDirectory() as home:
        async with open_chat_fixture(Path(home)) as fixture:
            return await compare(fixture, folder, server, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=7, help="measured in each conversation")
    parser.add_argument("--blocks", type=int, default=2, help=f"of {USERS} conversations")
    parser.add_argument("--output-tokens", type=int, default=16)
    options, folder = parser.parse_args(), download(SMOL_INSTRUCT)
    window = WINDOW + options.output_tokens
    with vllm(folder, "--kv-cache-memory-bytes", "2G", max_model_len=window) as server:
        hit_rate, gain = asyncio.run(measure(folder, server, options))
    print(f"\nWith the step, {gain:.2f} times as many turns; the target is {LEAST_GAIN}.")
    if hit_rate < LEAST_HIT_RATE or gain < LEAST_GAIN:
        sys.exit(f"Missed: {LEAST_HIT_RATE:.0%} cached, and {LEAST_GAIN} times as many turns.")


if __name__ == "__main__":
    main()
