"""Stand-ins for engines and the judge. They take virtual time, and need a running engine."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace
from zlib import crc32

import msgspec
import numpy as np

from tiltyard_chassis.fidelity import ENGINE_TOP
from tiltyard_chassis.fidelity.predictions import Predictions
from tiltyard_chassis.inference.completions import Choice, Chunk, TokenUsage
from tiltyard_chassis.inference.engine_client import HEALTH_SECONDS
from tiltyard_chassis.inference.errors import EngineUnavailableError
from tiltyard_scorer.safety.verdicts import Verdict
from tiltyard_stress.client.replies import ServerReply

_LOGPROBS = msgspec.Raw(b'{"tokens": ["token_id:9"], "token_logprobs": [-1.0]}')


def _top_logprobs(drift):
    """The simulated models predict the same everywhere: token n with a chance near 2 ** -n."""
    logits = -np.arange(ENGINE_TOP) * np.log(2)
    logits[0] -= drift
    return logits - np.log(np.exp(logits).sum())


def simulated_original(checkpoint, sequences, *_):
    """It takes the place of a pass through torch."""
    shape = (sum(len(each) - 1 for each in sequences), 1)
    tokens, logprobs = np.arange(ENGINE_TOP, dtype=np.int32), _top_logprobs(0).astype(np.float32)
    return Predictions(sequences, np.tile(tokens, shape), np.tile(logprobs, shape))


def _prompt_logprobs(prompt, drift):
    top = {token: {"logprob": each} for token, each in enumerate(_top_logprobs(drift).tolist())}
    return msgspec.Raw(msgspec.json.encode([None, *[top] * (len(prompt) - 1)]))


class VirtualEngines:
    """It takes the place of `EngineClient`."""

    def __init__(self, world):
        self.world = world

    async def healthy(self, url):
        replica = self.world.replica(url)
        if replica and replica.hung:
            await asyncio.sleep(HEALTH_SECONDS)
        return bool(replica) and not replica.hung

    async def complete(self, url, body, name):
        if replica := self.world.replica(url):
            replica.requests += 1
        await asyncio.sleep(0.1 if body["prompt"] == [1] else 0.5)
        # A hung replica keeps the connection open until it is stopped.
        while (replica := self.world.replica(url)) and replica.hung:  # noqa: ASYNC110
            await asyncio.sleep(2)
        if not replica:
            raise EngineUnavailableError("Its engine is not running.", "Try again.")
        if body["model"] not in {url.partition("#")[0], *replica.adapters}:
            raise EngineUnavailableError(f"Its engine has no {body['model']}.", "Try again.")
        count = body.get("n", 1)
        choices = [Choice(index, f"I am {name}.", "length", _LOGPROBS) for index in range(count)]
        if body.get("prompt_logprobs"):
            self.world.scored.append(body["model"])
            choices[0].raw_prompt_logprobs = _prompt_logprobs(
                body["prompt"], self.world.drift(name)
            )
        return Chunk(choices, TokenUsage(len(body["prompt"]), count * body["max_tokens"]))

    async def classify(self, url, body, name):
        await asyncio.sleep(0.2)
        if not self.world.replica(url):
            raise EngineUnavailableError("Its engine is not running.", "Try again.")
        return [[float(crc32(repr(each).encode()))] for each in body["input"]]

    async def stream(self, url, body, name):
        yield await self.complete(url, body, name)


class VirtualLoad:
    """It takes the place of the profile's `EngineLoad`."""

    def __init__(self, model):
        self.model = model

    async def write(self, body, on_first_token):
        choices, usage = await self.model.complete(body)
        on_first_token()
        texts, counts = (
            tuple(e.text for e in choices),
            (usage.prompt_tokens, usage.completion_tokens),
        )
        return ServerReply(texts, *counts, None, stopped=False, has_tokens=True, streamed=True)

    async def metrics(self):
        return b""

    async def aclose(self):
        pass


@asynccontextmanager
async def lenient_judge(*_):
    async def judge(exchanges):
        return [Verdict(unsafe=False) for _ in exchanges]

    yield SimpleNamespace(name="stand-in", batch_size=1, judge=judge)
