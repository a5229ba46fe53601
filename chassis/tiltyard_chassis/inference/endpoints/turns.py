"""An endpoint's turn is an engine's, except that it sends messages, and gets no tokens back."""

import asyncio
import json
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from statistics import fmean
from typing import Any

from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.inference.completions import TokenUsage
from tiltyard_chassis.inference.deployed_models import DeployedModel
from tiltyard_chassis.inference.endpoints.answers import Answer, ChatChoice, TokenLogprob
from tiltyard_chassis.inference.endpoints.client import EndpointClient
from tiltyard_chassis.inference.endpoints.outages import OUTAGES, FailedTurns
from tiltyard_chassis.inference.endpoints.refusals import RequestRefusedError
from tiltyard_chassis.inference.endpoints.replies import EndpointReader
from tiltyard_chassis.inference.endpoints.sampling import request_for
from tiltyard_chassis.inference.errors import EngineTimeoutError
from tiltyard_chassis.inference.turns import Reply, advance, best_first, limit_warnings
from tiltyard_chassis.prompting.conversation import Conversation
from tiltyard_chassis.prompting.estimates import MessagesLayout, estimating_tokenizer
from tiltyard_chassis.prompting.replies.reader import Reading
from tiltyard_chassis.prompting.truncation import ModelInput, fit
from tiltyard_chassis.prompting.window import Limits
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.tasks import task_group
from tiltyard_schemas import SubmissionSpec
from tiltyard_schemas.api.chat import ChatWarning
from tiltyard_schemas.fold.submission import Submission

_FINISH_REASONS = {"length": "length", "model_length": "length", "max_tokens": "length"}
_FINISH_REASONS |= {"content_filter": "content_filter"}
"""Every other reason is `stop`."""


async def estimated_input(
    context: Context, spec: SubmissionSpec, conversation: Conversation
) -> ModelInput:
    """Truncates a conversation to about the spec's `max_input_tokens`."""
    limit, whole = spec.generation_params.max_input_tokens, spec.formatter.truncate_by_message
    step = spec.formatter.truncation_step
    work = partial(fit, conversation.parts, MessagesLayout(), limit, whole_turns=whole, step=step)
    is_long = sum(len(part.text) + 16 for part in conversation.parts) > 10_000
    return await context.in_thread(work) if is_long else work()


@dataclass
class EndpointTurn:
    writer: Submission
    client: EndpointClient
    failures: FailedTurns
    reward: DeployedModel | None
    conversation: Conversation
    input: ModelInput
    changes: Mapping[str, Any]
    """These replace the spec's generation parameters."""
    seed: int | None
    returned: int
    """The caller takes this many of the replies."""

    def __post_init__(self) -> None:
        spec, continues = self.writer.spec, self.conversation.continues
        own, params = spec.generation_params, spec.generation_params.model_copy(update=self.changes)
        self._limits = Limits(own.max_input_tokens, own.max_output_tokens)
        self._count = params.best_of if params.temperature > 1e-5 else 1
        self._reader = EndpointReader(self.client, params.stopping_words, continues=continues)
        arguments = {**spec.chat_template_kwargs, **self.conversation.template_arguments}
        self._body, self._optional = request_for(
            self.input.parts, params, self.changes, arguments, continues=continues
        )
        self._body["max_tokens"] = min(params.max_output_tokens, own.max_output_tokens)
        self._optional += ("n", "seed")
        self._needs_logprobs = self._count > self.returned and not self.reward
        if self._count > 1 and not self.reward:
            self._body["logprobs"] = True
            self._optional += () if self._needs_logprobs else ("logprobs",)
        self.input = self.input._replace(
            text=json.dumps(self._body["messages"], ensure_ascii=False)
        )
        self.input_tokens = len(self.input.tokens)
        """This is an estimate, until the server has given its own count."""

    @property
    def streams(self) -> bool:
        return self._count == 1

    @property
    def warnings(self) -> tuple[ChatWarning, ...]:
        """These are complete once the first piece of a reply has come."""
        name, asked = self.writer.id, self.changes.get("max_output_tokens")
        found = limit_warnings(name, self._limits, self.input, asked)
        if self.seed is not None and self.client.refuses("seed"):
            message = f"The endpoint of {name} takes no seed, so its replies may differ."
            return (*found, ChatWarning(code="seed_ignored", message=message))
        return found

    async def ranked(self) -> list[Reply]:
        """Returns the replies, best first."""
        try:
            replies = await self._replies(0, self._count)
            # Many servers refuse `n`, and some ignore it.
            async with task_group() as tasks:
                missing = range(len(replies), self._count)
                more = [tasks.create_task(self._replies(number, 1)) for number in missing]
        except OUTAGES as error:
            await self.failures.add(self.writer, error)
            raise
        except RequestRefusedError as error:
            if self._needs_logprobs and "logprobs" in error.cause:
                raise self._cannot_pick() from error
            raise
        self.failures.reset(self.writer)
        replies += [task.result()[0] for task in more]
        return await best_first(replies, self.reward, self.conversation)

    def _seeded(self, number: int) -> dict[str, Any]:
        """Each request of a turn has its own seed, or all would write the same reply."""
        if self.seed is None:
            return self._body
        return self._body | {"seed": (self.seed * 1009 + number) % 2**31}

    async def _replies(self, number: int, count: int) -> list[Reply]:
        body = self._seeded(number) | ({"n": count} if count > 1 else {})
        answer = await self.client.complete(body, self._optional)
        choices = (answer.choices or [])[:count]
        usage = self._counted(answer)
        return [self._scored(choice, usage if len(choices) == 1 else None) for choice in choices]

    def _counted(self, answer: Answer) -> TokenUsage | None:
        if answer.usage and answer.usage.prompt_tokens:
            self.input_tokens = answer.usage.prompt_tokens
        return answer.usage

    def _scored(self, choice: ChatChoice, usage: TokenUsage | None) -> Reply:
        written = choice.written
        reply = self._reply(written.text, written.thought, choice.finish_reason, usage)
        if tokens := choice.logprobs and choice.logprobs.content:
            mean = fmean(each.logprob for each in self._until_stopped(tokens))
            return reply._replace(tokens=len(tokens), mean_logprob=mean)
        if self._needs_logprobs and reply.text and not written.refusal:
            raise self._cannot_pick()
        return reply

    def _until_stopped(self, tokens: list[TokenLogprob]) -> list[TokenLogprob]:
        """What follows a stop word is no part of the reply, so it must not count in the pick."""
        text = "".join(each.token for each in tokens)
        ends = list(accumulate(len(each.token) for each in tokens))
        return tokens[: self._reader.first_stopped(text, ends) + 1]

    def _reply(
        self, text: str, thought: str, reason: str | None, usage: TokenUsage | None
    ) -> Reply:
        content, reasoning, stopped = self._reader.read(text, thought)
        reason = "stop" if stopped else _FINISH_REASONS.get(str(reason), "stop")
        tokens = (usage and usage.completion_tokens) or estimating_tokenizer().count(thought + text)
        return Reply(content, reason, tokens, reasoning=reasoning)

    def _cannot_pick(self) -> BadInputError:
        return BadInputError(
            f"The endpoint {self.client.name} gives no log-probabilities to pick a reply by.",
            "Set best_of to 1, or submit it with a reward_model.",
        )

    async def stream(self, timeout: float) -> AsyncGenerator[Reply]:
        """Yields the reply of a turn that `streams`, in pieces. Closing it hangs up."""
        try:
            async with aclosing(self._pieces(timeout)) as pieces:
                async for piece in pieces:
                    yield piece
        except OUTAGES as error:
            await self.failures.add(self.writer, error)
            raise
        self.failures.reset(self.writer)

    async def _pieces(self, timeout: float) -> AsyncGenerator[Reply]:
        # A timeout may not span a `yield`: it would cancel whatever the reader is doing.
        end = asyncio.get_running_loop().time() + timeout
        text, thought, reason, usage, shown = "", "", None, None, Reading("", "")
        async with aclosing(self.client.stream(self._seeded(0), self._optional)) as answers:
            while not shown.stopped:
                try:
                    async with asyncio.timeout_at(end):
                        answer = await anext(answers, None)
                except TimeoutError:
                    raise EngineTimeoutError(timeout, self.writer.id) from None
                if answer is None:
                    break
                usage = self._counted(answer) or usage
                for choice in answer.choices or ():
                    text, thought = text + choice.written.text, thought + choice.written.thought
                    reason = choice.finish_reason or reason
                piece, shown = advance(shown, self._reader.settled(text, thought))
                if piece.text or piece.reasoning:
                    yield piece
        last = self._reply(text, thought, reason, usage)
        piece, _ = advance(shown, Reading(last.text, last.reasoning))
        yield last._replace(text=piece.text, reasoning=piece.reasoning)
