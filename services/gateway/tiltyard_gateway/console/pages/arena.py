"""The arena page shows two anonymous replies to each turn, and continues with the chosen one."""

from typing import Any

from fastapi import APIRouter, Request, Response

from tiltyard_chassis.errors import TiltyardError
from tiltyard_gateway.console.forms import conversation_in, form_of, with_message
from tiltyard_gateway.console.rendering import page
from tiltyard_gateway.http.auth import Caller, Voter
from tiltyard_gateway.http.errors import RefusedError, status_of
from tiltyard_gateway.routes.dependencies import GatewayDep
from tiltyard_schemas import ChatRequest
from tiltyard_schemas.api.arena import Battle, Vote

router = APIRouter(prefix="/console/arena")


def _arena(request: Request, caller: Caller, conversation: ChatRequest, **more: Any) -> Response:
    values = {"battle": None, "revealed": None, "problem": None, "unsent": ""} | more
    return page(request, caller, "arena", 200, conversation=conversation, **values)


@router.get("")
async def begin(request: Request, caller: Voter, gateway: GatewayDep) -> Response:
    try:
        gateway.battles.pair()
    except RefusedError as error:
        return _arena(request, caller, ChatRequest(), problem=error)
    return _arena(request, caller, ChatRequest())


@router.post("")
async def ask(request: Request, caller: Voter, gateway: GatewayDep) -> Response:
    form = await form_of(request)
    before, message = conversation_in(form), form.get("message", "")
    asked = with_message(before, before.user_name, message)
    try:
        battle = await gateway.battles.open(gateway.battles.pair(), asked, caller.name)
    except TiltyardError as error:
        return _arena(request, caller, before, problem=error, unsent=message)
    return _arena(request, caller, asked, battle=battle)


@router.post("/vote")
async def vote(request: Request, caller: Voter, gateway: GatewayDep) -> Response:
    form = await form_of(request)
    conversation, battle = conversation_in(form), Battle.model_validate_json(form.get("battle", ""))
    cast = Vote.model_validate({"winner": form.get("winner")})
    try:
        revealed = await gateway.battles.vote(caller, battle.battle_id, cast)
    except TiltyardError as error:
        if status_of(error)[0] == 404 and conversation.chat_history:
            # The battle has expired, so the message that opened it is offered again.
            *earlier, last = conversation.chat_history
            before = conversation.model_copy(update={"chat_history": tuple(earlier)})
            return _arena(request, caller, before, problem=error, unsent=last.message)
        return _arena(request, caller, conversation, battle=battle, problem=error)
    chosen = battle.reply_b if cast.winner == "model_b" else battle.reply_a
    continued = with_message(conversation, conversation.bot_name, chosen)
    return _arena(request, caller, continued, revealed=revealed)
