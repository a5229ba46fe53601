"""What the gateway adds to a chat request of 1,024 tokens, beside asking its engine directly.

The gateway is a process of its own, with SmolLM2's tokenizer. The engine answers at once, with
eight replies of 64 tokens and their log-probabilities. Every conversation is new, and too long.
"""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from statistics import median, quantiles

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


async def measure(site):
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
            random, through, direct = Random(0), [], []
            async with aiohttp.ClientSession() as session:
                for _ in range(REQUESTS + 50):
                    body = small_talk(random, 1100).model_dump(mode="json")
                    through.append(await timed(session, f"{site.url}/submissions/m/chat", body))
                    sent = engine.bodies.pop()
                    assert len(sent["prompt"]) > 1015, len(sent["prompt"])
                    direct.append(await timed(session, f"{engine.url}/v1/completions", sent))
        finally:
            gateway.terminate()
            await gateway.wait()
    return through[50:], direct[50:]


def main():
    with tempfile.TemporaryDirectory() as home, installation(Path(home), start=False) as site:
        through, direct = asyncio.run(measure(site))
    for name, times in (("through the gateway", through), ("to the engine", direct)):
        print(
            f"{name:20} median {median(times):5.2f} ms, p99 {quantiles(times, n=100)[-1]:5.2f} ms"
        )
    print(f"The gateway adds {(added := median(through) - median(direct)):.2f} ms.")
    if added >= MOST_MS:
        sys.exit(f"Missed: under {MOST_MS} ms.")


if __name__ == "__main__":
    main()
