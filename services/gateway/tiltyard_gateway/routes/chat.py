"""This route serves one chat turn, in the reference platform's protocol."""

from fastapi import APIRouter, Request

from tiltyard_gateway.http.auth import Voter
from tiltyard_gateway.http.chat_metrics import measured
from tiltyard_gateway.http.disconnects import while_connected
from tiltyard_gateway.routes.dependencies import GatewayDep
from tiltyard_schemas import ChatReply
from tiltyard_schemas.api.chat import ChatTurn
from tiltyard_schemas.fold.submission import Submission

router = APIRouter(tags=["chat"])


@router.post("/submissions/{name}/chat")
async def chat_turn(
    name: str, body: ChatTurn, request: Request, _: Voter, gateway: GatewayDep
) -> ChatReply:
    """Returns the bot's next reply, generated and picked as the submission's spec says."""

    async def ask(submission: Submission) -> ChatReply:
        with measured(gateway.context, submission):
            return await gateway.chat.turn(submission.id, body)

    async with while_connected(request):
        reply, completion_id, warnings = await gateway.router.answer(name, body.user, ask)
    return reply.model_copy(
        update={"completion_id": completion_id, "warnings": (*reply.warnings, *warnings)}
    )
