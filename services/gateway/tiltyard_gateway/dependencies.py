"""What routes are given, and how they find a submission."""

from typing import Annotated

from fastapi import Depends, Request

from tiltyard_chassis.chat import Chat
from tiltyard_chassis.context import Context
from tiltyard_gateway.refusals import RefusedError
from tiltyard_schemas.fold.submission import Submission


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


async def _current(request: Request) -> Context:
    context = await _context(request)
    await context.view.catch_up()
    return context


async def _chat(request: Request) -> Chat:
    chat: Chat = request.app.state.chat
    return chat


ContextDep = Annotated[Context, Depends(_context)]
"""Its view may be a moment behind, but it answers while the bus is down."""
CurrentDep = Annotated[Context, Depends(_current)]
"""Its view has caught up, so a caller reads its own writes on any replica."""
ChatDep = Annotated[Chat, Depends(_chat)]


def find(context: Context, name: str) -> Submission:
    """By id or alias."""
    state = context.view.state
    if submission := state.get(state.resolve(name)):
        return submission
    cause = f"There is no submission {name[:200]!r}."
    if refusal := context.view.last_refusal.get(name):
        raise RefusedError(404, f"{cause} A record about it was refused.", refusal.reason)
    raise RefusedError(404, cause, "See `tiltyard list` for those that there are.")
