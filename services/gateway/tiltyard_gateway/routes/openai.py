"""These routes implement OpenAI's chat API, so that its clients work unchanged."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from itertools import cycle, islice
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.background import BackgroundTask

from tiltyard_chassis.errors import TiltyardError
from tiltyard_chassis.inference.chat import Chat
from tiltyard_chassis.inference.endpoints.turns import EndpointTurn
from tiltyard_chassis.inference.turns import Reply, Turn
from tiltyard_chassis.runtime.context import Context
from tiltyard_gateway.http.auth import Voter
from tiltyard_gateway.http.chat_metrics import measured
from tiltyard_gateway.http.disconnects import while_connected
from tiltyard_gateway.http.errors import openai_error
from tiltyard_gateway.routes.dependencies import ContextDep, GatewayDep
from tiltyard_gateway.routes.openai_requests import ChatCompletionRequest
from tiltyard_gateway.routes.submissions import STREAM_HEADERS
from tiltyard_gateway.traffic.routing import default_model
from tiltyard_schemas.fold.submission import Submission

router = APIRouter(prefix="/v1", tags=["openai"])
Json = dict[str, Any]


class _Piece(NamedTuple):
    turn: Turn | EndpointTurn
    choice: int
    reply: Reply


@router.get("/models")
async def list_models(_: Voter, context: ContextDep) -> Json:
    """Lists the submissions that serve chat now, their aliases, and the running experiments."""
    state = context.view.state
    running = (each.name for each in state.control.experiments.values() if each.status == "running")
    names = sorted({*(each.id for each in state.live()), *state.control.aliases, *running})
    found = ((name, state.get(default_model(state, name))) for name in names)
    models = [_model(name, it) for name, it in found if it and it.serving and it.spec.chats]
    return {"object": "list", "data": models}


@router.get("/models/{name}")
async def get_model(name: str, _: Voter, gateway: GatewayDep) -> Json:
    return _model(name, gateway.chat.serving(default_model(gateway.context.view.state, name)))


def _model(name: str, submission: Submission) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": int(submission.submitted.timestamp()),
        "owned_by": submission.spec.developer_uid or "tiltyard",
    }


@router.post("/chat/completions")
async def create_chat_completion(
    body: ChatCompletionRequest, request: Request, _: Voter, gateway: GatewayDep
) -> Response:
    """Generates a reply. `model` names the submission that wrote it: for a blend, the member."""
    context, chat = gateway.context, gateway.chat

    async def begin(submission: Submission) -> tuple[_Piece, AsyncGenerator[_Piece]]:
        pieces = _pieces(body, submission, context, chat)
        return await anext(pieces), pieces

    # Wait for the first piece before responding, so that an early failure gets its own status,
    # or another model's answer.
    async with while_connected(request):
        routed = await gateway.router.answer(body.model, body.user or body.safety_identifier, begin)
    first, pieces = routed.result
    head = {
        "id": routed.completion_id,
        "created": int(context.clock.now().timestamp()),
        "model": first.turn.writer.id,
    }
    warnings = [
        each.model_dump() for each in (*first.turn.warnings, *body.warnings, *routed.warnings)
    ]
    notes = {"warnings": warnings} if warnings else {}
    headers = {"X-Tiltyard-Warnings": ", ".join(e["code"] for e in warnings)} if warnings else {}
    if body.stream:
        return StreamingResponse(
            _events({**head, "object": "chat.completion.chunk"}, notes, body, first, pieces),
            media_type="text/event-stream",
            headers={**STREAM_HEADERS, **headers},
            background=BackgroundTask(_close, pieces),
        )
    replies = [first.reply, *[piece.reply async for piece in pieces]]
    choices = [
        _choice(index, reply.finish_reason, message=_message(reply, body))
        for index, reply in enumerate(replies)
    ]
    usage = _usage(first.turn, sum(reply.tokens for reply in replies))
    answer = {**head, "object": "chat.completion", "choices": choices, "usage": usage, **notes}
    return JSONResponse(answer, headers=headers)


def _message(reply: Reply, body: ChatCompletionRequest) -> Json:
    """As in vLLM, the content is null if the model did not get past its reasoning."""
    content = None if reply.reasoning and not reply.text else reply.text
    reasoning = reply.reasoning if body.include_reasoning else None
    return {"role": "assistant", "content": content, "reasoning": reasoning or None}


async def _pieces(
    body: ChatCompletionRequest, submission: Submission, context: Context, chat: Chat
) -> AsyncGenerator[_Piece]:
    """Yields whole replies, or streams a single reply if that is requested and possible."""
    with measured(context, submission):
        async with chat.deadline(submission.id):
            turn = await chat.prepare(
                submission,
                body.conversation,
                seed=body.seed,
                overrides=body.overrides,
                at_least=body.n,
            )
            live = body.stream and turn.streams and body.n == 1
            ranked = [] if live else await turn.ranked()
        if live:
            async with aclosing(turn.stream(context.settings.chat_timeout)) as stream:
                async for reply in stream:
                    yield _Piece(turn, 0, reply)
    # At temperature 0, one reply stands for all.
    for index, reply in enumerate(islice(cycle(ranked), body.n)):
        yield _Piece(turn, index, reply)


async def _close(pieces: AsyncGenerator[_Piece]) -> None:
    await pieces.aclose()


async def _events(
    head: Json, notes: Json, body: ChatCompletionRequest, first: _Piece, rest: AsyncIterator[_Piece]
) -> AsyncIterator[str]:
    def chunk(index: int, delta: Json, finish_reason: str | None = None, **more: Any) -> str:
        return _event({**head, "choices": [_choice(index, finish_reason, delta=delta)], **more})

    opening = {"role": "assistant", "content": ""}
    yield "".join(chunk(index, opening, **notes) for index in range(body.n))
    piece: _Piece | None = first
    written = 0
    try:
        while piece:
            if piece.reply.reasoning and body.include_reasoning:
                yield chunk(piece.choice, {"reasoning": piece.reply.reasoning})
            if piece.reply.text:
                yield chunk(piece.choice, {"content": piece.reply.text})
            if piece.reply.finish_reason:
                yield chunk(piece.choice, {}, piece.reply.finish_reason)
            written += piece.reply.tokens
            piece = await anext(rest, None)
    except TiltyardError as error:
        yield _event({"error": openai_error(error)})
        return
    if body.stream_options.include_usage:
        yield _event({**head, "choices": [], "usage": _usage(first.turn, written)})
    yield "data: [DONE]\n\n"


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _choice(index: int, finish_reason: str | None, **content: Json) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(turn: Turn | EndpointTurn, written: int) -> Json:
    """Counts the tokens of the returned replies, but not of discarded best-of candidates."""
    read = turn.input_tokens
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
