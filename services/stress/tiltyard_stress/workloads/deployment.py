"""A deployment is profiled with whole turns, reward step included, at its own token limits."""

import asyncio
from collections.abc import Callable
from itertools import cycle
from random import Random

from tiltyard_chassis.inference import scoring
from tiltyard_chassis.inference.deployed_models import DeployedModel
from tiltyard_chassis.inference.engine_client import deadline
from tiltyard_chassis.inference.turns import sampling
from tiltyard_stress.profiling.workload import Answer
from tiltyard_stress.workloads.engine_load import EngineLoad

_STARTS = 4096


class DistinctPrompts:
    """Prompts are random tokens. Their first tokens differ, so a prefix cache cannot help."""

    def __init__(self, deployment: DeployedModel, random: Random) -> None:
        self._tokens = deployment.files.tokenizer.ordinary_ids
        self._random = random
        self._firsts = cycle(random.sample(self._tokens, len(self._tokens)))
        self._pool: list[int] = []

    def make(self, length: int) -> list[int]:
        return [next(self._firsts), *self.filler(length - 1)]

    def filler(self, length: int) -> list[int]:
        # Slicing a pool takes microseconds; drawing each token would cost as much as the request.
        if (lacking := _STARTS + length - len(self._pool)) > 0:
            self._pool += self._random.choices(self._tokens, k=lacking)
        start = self._random.randrange(_STARTS)
        return self._pool[start : start + length]


class DeploymentWorkload:
    """A reward or guard model is asked for one verdict, which counts as one token."""

    def __init__(
        self,
        model: DeployedModel,
        load: EngineLoad,
        reward: DeployedModel | None,
        reward_slots: asyncio.Semaphore,
        random: Random,
    ) -> None:
        self._model, self._load = model, load
        self._prompts = DistinctPrompts(model, random)
        self._reward = (reward, DistinctPrompts(reward, random)) if reward else None
        self._reward_slots = reward_slots
        self._sampling = (
            sampling(model.spec.generation_params, model.limits.output_tokens)
            if model.spec.chats
            else {"n": 1, "max_tokens": 1, "temperature": 0}
        )
        self.input_tokens = model.limits.input_tokens
        self.output_tokens: int = self._sampling["max_tokens"]
        self.best_of: int = self._sampling["n"]

    def prompt(self) -> list[int]:
        return self._prompts.make(self.input_tokens)

    async def send(
        self, prompt: list[int], *, timeout: float, on_first_token: Callable[[], None]
    ) -> Answer | None:
        """Raises unless the engine did all the work that was asked. Cancelling hangs up."""
        async with deadline(timeout, self._model.id):
            if self._model.classifies:
                await self._model.logits([prompt])
                on_first_token()
                return None
            reply = await self._load.write({**self._sampling, "prompt": prompt}, on_first_token)
            answer = Answer.of(reply)
            if self._reward and self.best_of > 1:
                await self._score(*self._reward)
        return answer

    async def _score(self, reward: DeployedModel, prompts: DistinctPrompts) -> None:
        """As in a real turn, the inputs share a conversation and differ in the reply."""
        length = min(reward.limits.input_tokens, self.input_tokens + self.output_tokens)
        reply = min(self.output_tokens, length - 1)
        conversation = prompts.make(length - reply)
        inputs = [conversation + prompts.filler(reply) for _ in range(self.best_of)]
        async with self._reward_slots:
            await scoring.rewards(reward, inputs)
