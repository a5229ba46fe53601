"""This module sends a replay's turns to a deployment, formatted and truncated as its spec says."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from tiltyard_chassis.inference import scoring
from tiltyard_chassis.inference.deployed_models import DeployedModel
from tiltyard_chassis.inference.engine_client import deadline
from tiltyard_chassis.inference.model_inputs import model_input, reward_inputs
from tiltyard_chassis.inference.turns import sampling
from tiltyard_chassis.prompting.conversation import Conversation, parts_of_messages
from tiltyard_stress.conversations.replay import ReplayedTurn
from tiltyard_stress.profiling.workload import Answer
from tiltyard_stress.workloads.engine_load import EngineLoad


@dataclass(frozen=True)
class DeploymentTurns:
    """A reply has the recorded length, or else the model's limit. So neither sampling nor stopping
    words change the figures, and a submission's variations can share them."""

    model: DeployedModel
    load: EngineLoad
    reward: DeployedModel | None
    reward_slots: asyncio.Semaphore

    async def send(
        self, turn: ReplayedTurn, timeout: float, on_first_token: Callable[[], None]
    ) -> tuple[Answer, str]:
        model, tokens = self.model, self.model.limits.output_tokens
        if turn.recorded_reply:
            tokens = min(tokens, max(model.files.tokenizer.cached_count(turn.recorded_reply), 1))
        params = model.spec.generation_params.model_copy(update={"best_of": turn.best_of})
        conversation = Conversation(parts_of_messages(turn.messages))
        async with deadline(timeout, model.id):
            prompt = await model_input(model, conversation.parts, model.layout(conversation))
            body = {**sampling(params, tokens), "prompt": prompt.tokens}
            reply = await self.load.write(body, on_first_token)
            answer = Answer.of(reply)
            if self.reward and len(reply.texts) > 1:
                inputs = await reward_inputs(self.reward, conversation, reply.texts)
                async with self.reward_slots:
                    await scoring.rewards(self.reward, inputs)
        return answer, reply.texts[0]

    async def metrics(self, timeout: float) -> bytes:
        async with deadline(timeout, self.model.id):
            return await self.load.metrics()
