"""This module reads posted forms. They carry the conversation, so the gateway keeps no session."""

import sys
from collections.abc import Mapping
from hashlib import blake2b
from typing import Annotated

from fastapi import Depends, Request
from starlette.exceptions import HTTPException

from tiltyard_gateway.http.auth import Caller, Operator, Submitter
from tiltyard_gateway.http.errors import RefusedError
from tiltyard_schemas import ChatMessage, ChatRequest

KEY_FIELD = "idempotency_key"


async def form_of(request: Request) -> dict[str, str]:
    """Returns the posted fields, without the idempotency key."""
    return {name: text for name, text in (await _fields(request)).items() if name != KEY_FIELD}


async def _fields(request: Request) -> dict[str, str]:
    try:
        # A field needs no limit of its own: `max_request_bytes` limits the whole body.
        form = await request.form(max_files=0, max_fields=200, max_part_size=sys.maxsize)
    except HTTPException as error:
        raise RefusedError(422, error.detail, "Load the page again.") from None
    return {name: str(value).replace("\r\n", "\n") for name, value in form.items()}


async def _with_key(request: Request, caller: Caller) -> Caller:
    """The key covers all the fields, so a form that was edited and sent again is a new request."""
    fields = await _fields(request)
    if not fields.get(KEY_FIELD):
        return caller
    sent = ascii((request.url.path, sorted(fields.items())))
    return caller._replace(idempotency_key=blake2b(sent.encode(), digest_size=16).hexdigest())


async def _submitter(request: Request, caller: Submitter) -> Caller:
    return await _with_key(request, caller)


async def _operator(request: Request, caller: Operator) -> Caller:
    return await _with_key(request, caller)


PostingSubmitter = Annotated[Caller, Depends(_submitter)]
PostingOperator = Annotated[Caller, Depends(_operator)]
"""These callers carry their form's idempotency key, so posting it twice has one effect."""


def trimmed_label(line: str) -> str:
    """Turns `team = red` into `team=red`, since spaces there do not show once it is stored."""
    return "=".join(part.strip() for part in line.split("=", 1))


def conversation_in(form: Mapping[str, str]) -> ChatRequest:
    return ChatRequest.model_validate_json(form.get("conversation") or "{}")


def with_message(conversation: ChatRequest, sender: str, message: str) -> ChatRequest:
    history = (*conversation.chat_history, ChatMessage(sender=sender, message=message))
    return conversation.model_copy(update={"chat_history": history})
