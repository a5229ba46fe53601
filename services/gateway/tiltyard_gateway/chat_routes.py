"""One chat turn, in the reference platform's protocol."""

from fastapi import APIRouter, Request

from tiltyard_gateway.access import Voter
from tiltyard_gateway.chat_metrics import measured
from tiltyard_gateway.dependencies import PartsDep
from tiltyard_gateway.hang_up import while_connected
from tiltyard_schemas import ChatReply, ChatRequest

router = APIRouter(tags=["chat"])


@router.post("/submissions/{name}/chat")
async def chat_turn(
    name: str, body: ChatRequest, request: Request, _: Voter, parts: PartsDep
) -> ChatReply:
    """The bot's next reply, written and picked as the submission's spec says."""
    submission = parts.chat.serving(name)
    with measured(parts.context, submission):
        async with while_connected(request):
            return await parts.chat.turn(name, body)
