"""A script is a recorded conversation. It comes from a user's file, or from the built-in set."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.files.conversations import (
    COLUMNS,
    DIALOGUES,
    QUESTIONS,
    Message,
    conversation_of,
    role_of,
    text_of,
)
from tiltyard_chassis.files.tables import Table, read_table
from tiltyard_schemas.events.stress import BUILT_IN
from tiltyard_stress.client.prompts import WORDS

MAX_FILE_BYTES = 2**30
MOST_CONVERSATIONS = 5000
"""No profile replays more, so a larger file is sampled evenly."""

_SPEAKERS, _TEXTS = ("role", "from", "sender", "speaker"), ("content", "text", "message", "value")
_SESSIONS = tuple(
    f"{name}{suffix}"
    for suffix in ("_id", "")
    for name in ("conversation", "session", "chat", "thread", "conv", "convo", "dialogue", "dialog")
)
_SIDES = {
    "system": "system",
    **dict.fromkeys(("user", "customer", "client"), "user"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "user"),
    **dict.fromkeys(("assistant", "agent", "ai", "chatbot", "function_call"), "assistant"),
    **dict.fromkeys(("chatgpt", "bard", "bing"), "assistant"),
}
_BY_MESSAGE = [(speaker, text) for speaker in _SPEAKERS for text in _TEXTS]
_BY_CONVERSATION = [(name,) for name in ("chat_history", *DIALOGUES, *QUESTIONS, "chosen", "turns")]
_OPTIONAL = tuple(dict.fromkeys((*COLUMNS, *_SESSIONS, "id", "memory", "bot_name")))
_SHAPE = 'Write each line as {"messages": [{"role": "user", "content": "Hello"}, ...]}.'


class Exchange(NamedTuple):
    asked: str
    reply: str | None
    """This is the recorded reply, if there is one."""


class Script(NamedTuple):
    system: str
    exchanges: tuple[Exchange, ...]
    greeting: str = ""
    """The assistant said this before the user's first message."""


class Scripts(NamedTuple):
    source: str
    scripts: Sequence[Script]


def load_scripts(path: Path | None) -> Scripts:
    if path is None:
        return Scripts(BUILT_IN, _built_in())
    layouts = [*_BY_MESSAGE, *_BY_CONVERSATION]
    try:
        table = read_table(path, layouts, _OPTIONAL, MAX_FILE_BYTES, lists_as="messages")
    except BadInputError as error:
        if error.remedy.startswith("Name them"):
            raise BadInputError(error.cause, _SHAPE) from None
        raise
    by_message = table.layout in _BY_MESSAGE
    conversations = _grouped(table) if by_message else _one_in_each_row(table)
    if not (scripts := [each for each in map(_script, conversations) if each.exchanges]):
        raise BadInputError(f"{path} holds no message from a user.", _SHAPE)
    return Scripts(path.name, scripts)


def _one_in_each_row(table: Table) -> Iterator[list[Message]]:
    stride = -(-len(table) // MOST_CONVERSATIONS)
    for index, row in enumerate(table.rows()):
        if index % stride == 0:
            try:
                said = _chat_request(row) if row.get("chat_history") else conversation_of(row)
                yield [_with_side(each["role"], each["content"]) for each in said]
            except ValueError as error:
                raise table.error(index, f"{error}.", _SHAPE) from None


def _with_side(role: str, content: str) -> Message:
    if content and role not in _SIDES:
        raise ValueError(f"the role is {role[:40]!r}, so it is not known whose message this is")
    return {"role": _SIDES.get(role, role), "content": content}


def _chat_request(row: Mapping[str, Any]) -> list[Message]:
    """Reads the body of Tiltyard's own chat route."""
    history, bot = row["chat_history"], row.get("bot_name") or "Bot"
    try:
        turns = json.loads(history) if isinstance(history, str) else history
        said = [(turn["sender"], text_of(turn["message"])) for turn in turns]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError("chat_history is not a list of senders and messages") from None
    senders = {sender for sender, _ in said}
    if len(senders) > 1 and bot not in senders and not row.get("bot_name"):
        raise ValueError("bot_name is missing, so it is not known which sender is the model")
    system = [{"role": "system", "content": text_of(row.get(n))} for n in ("memory", "prompt")]
    return system + [{"role": "assistant" if s == bot else "user", "content": t} for s, t in said]


def _grouped(table: Table) -> Iterator[list[Message]]:
    """Reads a log with one message in each row. With no column of sessions, it is one of them."""
    speaker, text = table.layout
    key = next((name for name in _SESSIONS if name in table.columns), None)
    ids = [str(each) for each in table.columns.get("id", ())]
    if key is None and len(set(ids)) < len(ids):
        key = "id"
    sessions: dict[str, list[Message]] = {}
    session = ""
    for index, row in enumerate(table.rows()):
        try:
            message = _with_side(role_of(text_of(row[speaker])), text_of(row[text]))
        except ValueError as error:
            remedy = f"Write user, assistant or system as each {speaker}, and plain text as {text}."
            raise table.error(index, f"{error}.", remedy) from None
        # A spreadsheet may name a session only in its first row.
        if key and row[key] not in (None, ""):
            session = str(row[key]).strip()
        sessions.setdefault(session, []).append(message)
    if key is None and sum(each["role"] == "system" for each in sessions.get("", [])[1:]) > 1:
        raise BadInputError(
            "The file seems to hold several conversations, and no column tells them apart.",
            "Name that column conversation_id.",
        )
    return iter(sessions.values())


def _script(messages: list[Message]) -> Script:
    """Joins messages so that the two sides alternate, as many chat templates demand. A tool's
    result, or a system message after the start, counts as the user's."""
    system: list[str] = []
    sides: list[list[str]] = [[]]
    for message in filter(lambda each: each["content"], messages):
        if message["role"] == "system" and len(sides) == 1:
            system.append(message["content"])
            continue
        if (message["role"] == "assistant") != len(sides) % 2:
            sides.append([])
        sides[-1].append(message["content"])
    greeting, *texts = ("\n\n".join(side) for side in sides)
    replies = [*texts[1::2], None]
    return Script("\n\n".join(system), tuple(map(Exchange, texts[::2], replies)), greeting)


@cache
def _built_in() -> tuple[Script, ...]:
    """Makes 64 chats of random words, of 8 to 40 exchanges. Only their lengths matter: the median
    is 80 words for a persona, 16 for a user's message and 40 for a reply."""
    random = Random(0)

    def words(median: int, spread: float) -> str:
        count = max(2, round(median * random.lognormvariate(0, spread)))
        return " ".join(random.choices(WORDS, k=count)).capitalize() + "."

    return tuple(
        Script(
            words(80, 0.4),
            tuple(Exchange(words(16, 0.7), words(40, 0.5)) for _ in range(random.randint(8, 40))),
        )
        for _ in range(64)
    )
