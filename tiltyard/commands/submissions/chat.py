"""`tiltyard chat` sends a submission one message, or holds a conversation."""

import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from tiltyard.client import Client, GatewayError
from tiltyard.commands.options import Name
from tiltyard.output import JsonFlag, print_result
from tiltyard_chassis.errors import BadInputError
from tiltyard_schemas import ChatMessage, ChatReply, ChatRequest

RESTART_SECONDS = 60
"""`chat` waits this long for an engine that is restarting."""


def chat(
    name: Name,
    message: Annotated[str | None, typer.Argument(help="Without one, a conversation.")] = None,
    memory: Annotated[str, typer.Option(help="The bot's persona.")] = "",
    prompt: Annotated[str, typer.Option(help="The scene before the first turn.")] = "",
    bot_name: Annotated[str, typer.Option()] = "Bot",
    user_name: Annotated[str, typer.Option()] = "User",
    as_json: JsonFlag = False,
    user: Annotated[
        str | None, typer.Option(help="Whose arm of a canary or an experiment is to answer.")
    ] = None,
) -> None:
    """Talk to a submission."""
    if as_json and message is None:
        raise BadInputError("--json prints one reply.", "Give the MESSAGE.")
    if bot_name == user_name or not all(0 < len(each) <= 200 for each in (bot_name, user_name)):
        raise BadInputError("The names cannot be used.", "Give two, of 1 to 200 characters each.")
    request = ChatRequest(memory=memory, prompt=prompt, bot_name=bot_name, user_name=user_name)
    with Client() as client:
        for text in iter(lambda: _read_line(user_name), None) if message is None else [message]:
            request = _with_turn(request, user_name, text)
            reply = _reply(client, name, request, user)
            request = _with_turn(request, bot_name, reply.model_output)
            for warning in () if as_json else reply.warnings:
                print(warning.message, file=sys.stderr)
            speaker = f"{bot_name}: " if message is None else ""
            print_result(reply, speaker + reply.model_output, as_json)


def _read_line(user_name: str) -> str | None:
    with suppress(EOFError, KeyboardInterrupt):
        return input(f"{user_name}: " if sys.stdin.isatty() else "")
    return None


def _with_turn(request: ChatRequest, sender: str, message: str) -> ChatRequest:
    history = (*request.chat_history, ChatMessage(sender=sender, message=message))
    return request.model_copy(update={"chat_history": history})


def _reply(client: Client, name: str, request: ChatRequest, user: str | None) -> ChatReply:
    deadline = time.monotonic() + RESTART_SECONDS
    while True:
        try:
            return client.chat(name, request, user=user)
        except GatewayError as error:
            if error.code != 503 or time.monotonic() > deadline:
                raise
        time.sleep(1)
