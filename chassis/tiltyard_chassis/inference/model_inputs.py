"""These functions turn conversations and texts into the token ids that a deployment is sent."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from tiltyard_chassis.errors import ModelFilesError
from tiltyard_chassis.inference.deployed_models import DeployedModel
from tiltyard_chassis.prompting.conversation import Conversation, Message, Part, parts_of_messages
from tiltyard_chassis.prompting.formatter import FormatterLayout
from tiltyard_chassis.prompting.layouts import Layout, RawTextLayout, TemplateLayout
from tiltyard_chassis.prompting.replies.reader import ReplyReader
from tiltyard_chassis.prompting.truncation import ModelInput, fit

T = TypeVar("T")

_QUICK_CHARACTERS = 30_000
"""Tokenizing more than this would block the event loop, so it is done in a thread."""
_MAX_CACHED_FRAMINGS = 32


async def _run(
    model: DeployedModel, layout: Layout, parts: Sequence[Part], work: Callable[[], T]
) -> T:
    """Runs work that lays out and tokenizes the parts, in a thread unless it will be quick."""
    if isinstance(layout, TemplateLayout):
        return await model.templates.run(model.id, layout.spent, work)
    length = sum(len(part.text) + 16 for part in parts)
    if isinstance(layout, FormatterLayout):
        length = max(length, layout.length(parts))
    return await model.context.in_thread(work) if length > _QUICK_CHARACTERS else work()


async def model_input(
    model: DeployedModel, parts: Sequence[Part], layout: Layout, limit: int | None = None
) -> ModelInput:
    """Returns an input of at least one token, truncated to the deployment's limit."""
    limit = limit or model.limits.input_tokens
    whole, step = model.spec.formatter.truncate_by_message, model.spec.formatter.truncation_step
    work = partial(fit, parts, layout, limit, whole_turns=whole, step=step)
    fitted = await _run(model, layout, parts, work)
    if 0 < len(fitted.tokens) <= limit:
        return fitted
    if fitted.tokens and not isinstance(layout, FormatterLayout):
        raise ModelFilesError(
            f"The template of {model.id} alone takes {len(fitted.tokens)} tokens of {limit}.",
            "Submit it with a higher max_input_tokens.",
        )
    # A name in the response template is too long, or every template is empty.
    named = model.files.named_tokens
    start = named.get("bos_token") or named.get("eos_token") or "\n"
    tokens = (fitted.tokens or layout.tokenizer.encode(start))[-limit:]
    return ModelInput(layout.tokenizer.decode(tokens), tokens, [], truncated=bool(fitted.tokens))


async def text_input(model: DeployedModel, text: str, limit: int | None = None) -> list[int]:
    """Returns the token ids of a text. One that is too long keeps its end."""
    layout = RawTextLayout(model.files.tokenizer)
    return (await model_input(model, [Part("user", text)], layout, limit)).tokens


async def classifier_input(model: DeployedModel, messages: Sequence[Message]) -> list[int]:
    """Returns the messages in a classifier's chat template if it uses one, or else the last."""
    if not model.spec.use_chat_template:
        return await text_input(model, messages[-1]["content"])
    conversation = Conversation(parts_of_messages(messages))
    return (await model_input(model, conversation.parts, model.scoring_layout(conversation))).tokens


async def reply_reader(
    model: DeployedModel,
    layout: FormatterLayout | TemplateLayout,
    words: Iterable[str] = (),
    continued: str | None = None,
) -> ReplyReader:
    """Returns the reader of replies to the layout's prompts. They may continue a message."""
    files = model.files
    if isinstance(layout, FormatterLayout):
        framing = layout.framing()
    elif (cached := files.framings.get(key := json.dumps(layout.arguments))) is not None:
        framing = cached
    else:
        framing = await _run(model, layout, [], lambda: layout.framing(files.markup))
        if len(files.framings) >= _MAX_CACHED_FRAMINGS:
            files.framings.clear()
        files.framings[key] = framing
    if continued is not None:
        framing = framing._replace(ending=continued, continues=True)
    return ReplyReader(words, files.tokenizer, files.markup, framing)


async def reward_inputs(
    reward: DeployedModel, conversation: Conversation, replies: Sequence[str]
) -> list[list[int]]:
    """Returns the conversation with each reply, formatted as the reward model's own spec says.

    All share what fits beside the longest reply, so none is judged with more context than another.
    """
    tokenizer, layout = reward.files.tokenizer, reward.scoring_layout(conversation)
    parts = list(conversation.parts)
    begun = parts.pop().text if conversation.continues else ""
    endings = [Part("bot", tokenizer.sanitize(begun + each)) for each in replies]
    costs = await _run(reward, layout, endings, lambda: list(map(layout.cost, endings)))
    _, longest = max(zip(costs, endings, strict=True))
    context = (await model_input(reward, [*parts, longest], layout)).parts[:-1]

    def encode() -> list[list[int]]:
        texts = [layout.render([*context, ending]) for ending in endings]
        special = layout.add_special_tokens
        return tokenizer.encode_with_shared_prefix(texts, add_special_tokens=special)

    encoded = await _run(reward, layout, [*context, longest], encode)
    return [
        tokens
        if 0 < len(tokens) <= reward.limits.input_tokens
        else (await model_input(reward, [*context, ending], layout)).tokens
        for ending, tokens in zip(endings, encoded, strict=True)
    ]
