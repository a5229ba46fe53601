"""Truncation fits a conversation into a limit, counted in the model's own tokens."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from tiltyard_chassis.prompting.conversation import Part
from tiltyard_chassis.prompting.layouts import Layout
from tiltyard_chassis.prompting.tokenizer import MAX_CHARACTERS_PER_TOKEN

_KEEP_START = ("memory", "system")


class ModelInput(NamedTuple):
    text: str
    tokens: list[int]
    parts: list[Part]
    """These are the parts that truncation kept."""
    truncated: bool = False


def fit(
    parts: Sequence[Part], layout: Layout, limit: int, *, whole_turns: bool, step: int | None = None
) -> ModelInput:
    """Renders and tokenizes the parts, truncated if they exceed `limit` tokens.

    Memory keeps at most half and loses its end. Then the prompt and the oldest turns lose their
    start, or with `whole_turns` are dropped. The newest turn is cut, never dropped, and templates
    are never cut. A later system message is cut only once all but the newest turn are gone.
    The result exceeds the limit only if the layout does so with no parts.

    With a `step`, what the turns lose is rounded up to a multiple of that many tokens. It is
    counted from the conversation's start, so the next requests are cut at the same place.
    """
    tokenizer, longest = layout.tokenizer, (limit + 1) * MAX_CHARACTERS_PER_TOKEN
    shortened = any(len(part.text) > longest for part in parts)
    parts = [
        Part(
            kind,
            tokenizer.sanitize(text[:longest] if kind in _KEEP_START else text[-longest:]),
            name and tokenizer.sanitize(name),
        )
        for kind, text, name in parts
    ]

    def encode(kept: list[Part]) -> ModelInput:
        text = layout.render(kept)
        tokens = tokenizer.encode(text, add_special_tokens=layout.add_special_tokens)
        return ModelInput(text, tokens, kept, shortened or kept != parts)

    if _may_fit(parts, layout, limit) and len((whole := encode(parts)).tokens) <= limit:
        return whole
    budget = limit - len(encode([]).tokens)
    if step and parts and parts[0].kind == "memory":
        # A step longer than the room that memory leaves would often keep only the newest turn.
        step = min(step, max(budget - min(layout.cost(parts[0]), limit // 2), 1))
    while True:
        kept = _truncate(parts, layout, budget, limit // 2, whole_turns, step)
        result = encode(kept)
        if len(result.tokens) <= limit or not kept:
            return result
        # Tokens can merge or split where parts meet, so their costs do not quite add up.
        budget = min(budget, sum(map(layout.cost, kept))) - (len(result.tokens) - limit)


def _may_fit(parts: list[Part], layout: Layout, limit: int) -> bool:
    """Rules out a conversation that is clearly too long, without tokenizing all of it."""
    if sum(len(part.text) + 8 for part in parts) <= 4 * limit:
        return True
    # Two tokens may merge into one where parts meet.
    totals = accumulate(layout.cost(part) - 1 for part in reversed(parts))
    return all(total <= limit for total in totals)


def _truncate(
    parts: list[Part],
    layout: Layout,
    budget: int,
    memory_limit: int,
    whole_turns: bool,
    step: int | None,
) -> list[Part]:
    memory: list[Part] = []
    if parts and parts[0].kind == "memory":
        memory, parts = _cut(parts[0], layout, min(memory_limit, budget)), parts[1:]
    budget -= sum(map(layout.cost, memory))
    newest_first = list(enumerate(parts))[::-1]
    turns = [(place, part) for place, part in newest_first if part.kind != "system"]
    kept: dict[int, Part] = {}
    if system := [(place, part) for place, part in newest_first if part.kind == "system"]:
        reserved = min(layout.cost(turns[0][1]), budget // 2) if turns else 0
        kept = _take(system, layout, budget - reserved, whole_turns=False)
        budget -= sum(map(layout.cost, kept.values()))
        if kept != dict(system):
            turns = turns[:1]
    if step and turns:
        budget = _stepped([layout.cost(part) for _, part in turns], budget, step)
    kept |= _take(turns, layout, budget, whole_turns=whole_turns)
    return memory + [kept[place] for place in sorted(kept)]


def _stepped(costs: list[int], budget: int, step: int) -> int:
    """Lowers the budget until the turns, newest first, lose whole steps. The newest loses no more
    than it must."""
    excess = sum(costs) - budget
    return budget if excess <= 0 else max(budget - -excess % step, min(costs[0], budget))


def _take(
    newest_first: list[tuple[int, Part]], layout: Layout, budget: int, *, whole_turns: bool
) -> dict[int, Part]:
    """Returns the parts that the budget allows, by their places in the conversation."""
    kept: dict[int, Part] = {}
    for place, part in newest_first:
        if (cost := layout.cost(part)) > budget:
            if not (whole_turns and kept) and (shorter := _cut(part, layout, budget)):
                kept[place] = shorter[0]
            break
        kept[place] = part
        budget -= cost
    return kept


def _cut(part: Part, layout: Layout, budget: int) -> list[Part]:
    """Returns as much of the part as the budget allows, or an empty list."""
    if layout.cost(part) <= budget:
        return [part]
    keep = layout.tokenizer.keep_first if part.kind in _KEEP_START else layout.tokenizer.keep_last
    count = room = budget - layout.cost(part._replace(text=""))
    while count > 0:
        shorter = part._replace(text=keep(part.text, count))
        if (over := layout.cost(shorter) - budget) <= 0:
            return [shorter] if shorter.text else []
        count = count * room // (room + over)
    return []
