"""What the gateway adds to a chat request of 1,024 tokens, beside asking its engine directly.

The gateway is a process of its own, with SmolLM2's tokenizer. The engine answers at once, with
eight replies of 64 tokens and their log-probabilities. Every conversation has over 100 turns and
must be cut to fit. Either it goes on, by two turns a request, or all of it is new.
"""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from statistics import median

import aiohttp

from tests.support.hub import SMOL_INSTRUCT, download
from tests.support.installation import installation
from tests.support.stand import answering, completions, open_stand, stub_engine
from tiltyard_chassis.chat.small_talk import small_talk

REQUESTS, MOST_MS = 1000, 5
GATEWAY = """
import sys
from tiltyard.cli import main
from tiltyard_chassis.cluster.local import LocalCluster
real = LocalCluster.address
async def address(cluster, name):
    await real(cluster, name)
    return ENGINE
LocalCluster.address = address
sys.argv[1:] = ["run", "gateway"]
main()
"""


async def timed(session, url, body):
    data, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
    began = time.perf_counter()
    async with session.post(url, data=data, headers=headers) as response:
        answer = await response.read()
    assert response.status == 200, answer
    return (time.perf_counter() - began) * 1000


def conversations(goes_on):
    random = Random(goes_on)

    def unheard():
        talk = small_talk(random, 1000).model_dump(mode="json")
        for turn in talk["chat_history"]:
            turn["message"] += " " + "".join(random.choices("abcdefghijklmnopqrstuvwxyz", k=6))
        return talk

    body = unheard()
    for _ in range(REQUESTS + 50):
        new = unheard()
        history = [*body["chat_history"][2:], *new["chat_history"][:2]]
        body = body | {"chat_history": history} if goes_on else new
        yield body


async def measure(site, goes_on):
    replies = [(" word" * 64, [2229] * 64, [-1.0 - number] * 64) for number in range(8)]
    async with stub_engine(answering(completions(*replies))) as engine:
        async with open_stand(site.home) as stand:
            await stand.add("m", download(SMOL_INSTRUCT), engine)
        gateway = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", GATEWAY.replace("ENGINE", repr(engine.url))),
            env=site.variables(port=site.ports["gateway"]),
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            await gateway.stderr.readline()
            through, direct = [], []
            async with aiohttp.ClientSession() as session:
                for body in conversations(goes_on):
                    through.append(await timed(session, f"{site.url}/submissions/m/chat", body))
                    sent = engine.bodies.pop()
                    assert len(sent["prompt"]) > 1015, len(sent["prompt"])
                    direct.append(await timed(session, f"{engine.url}/v1/completions", sent))
        finally:
            gateway.terminate()
            await gateway.wait()
    return through[50:], direct[50:]


def main():
    missed = []
    for name, goes_on in (("a conversation that goes on", True), ("one that is all new", False)):
        with tempfile.TemporaryDirectory() as home, installation(Path(home), start=False) as site:
            through, direct = map(median, asyncio.run(measure(site, goes_on)))
        print(f"{name:30}adds {through - direct:.2f} ms to the engine's own {direct:.2f} ms")
        missed += [name] * (through - direct >= MOST_MS)
    if missed:
        sys.exit(f"Missed: under {MOST_MS} ms for {' and '.join(missed)}.")


if __name__ == "__main__":
    main()
