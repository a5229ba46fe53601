"""These routes ask for evaluations, and read and cancel them."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Body, Path, Query, Response
from fastapi.responses import StreamingResponse

from tiltyard_gateway.http.auth import Submitter
from tiltyard_gateway.routes.dependencies import ContextDep, GatewayDep
from tiltyard_schemas.api.evaluations import EvaluationRecord, JudgedConversation, NewEvaluation
from tiltyard_schemas.api.reports import LogLine
from tiltyard_schemas.events.control import Reason
from tiltyard_schemas.events.evaluation_requests import (
    EVALUATION_ID,
    MAX_PARTS,
    ConversationBatch,
    ConversationsAdded,
)
from tiltyard_schemas.fold.evaluations import EvaluationStatus
from tiltyard_schemas.strict import Strict

router = APIRouter(prefix="/evaluations", tags=["evaluations"])


class Cancellation(Strict):
    reason: Reason | None = None


@router.post("", status_code=201, responses={200: {"model": EvaluationRecord}})
async def evaluate(
    body: NewEvaluation, response: Response, caller: Submitter, gateway: GatewayDep
) -> EvaluationRecord:
    """Starts an evaluation. Repeating an id gets a 200 with the same request, else a 409."""
    evaluation, new = await gateway.evaluations.request(caller, body)
    response.status_code = 201 if new else 200
    return EvaluationRecord.of(evaluation)


@router.put("/{name}/parts/{part}")
async def add_conversations(
    name: Annotated[str, Path(pattern=EVALUATION_ID)],
    part: Annotated[int, Path(ge=1, le=MAX_PARTS)],
    body: ConversationBatch,
    caller: Submitter,
    context: ContextDep,
    gateway: GatewayDep,
) -> dict[str, int]:
    """Sends up to 850 kB of conversations ahead of a request that is too large for one body."""
    await gateway.evaluations.registry.catch_up()
    # A repeat needs no parts, and another request under the id will be refused.
    if name not in gateway.evaluations.registry.by_id:
        added = ConversationsAdded.model_construct(**dict(body), part=part)
        await context.publish(name, added, source=caller.source)
    return {"conversations": len(body.conversations)}


@router.get("")
async def list_evaluations(
    response: Response,
    _: Submitter,
    context: ContextDep,
    gateway: GatewayDep,
    candidate: str | None = None,
    status: EvaluationStatus | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    offset: Annotated[int, Query(ge=0)] = 0,
) -> list[EvaluationRecord]:
    """Lists evaluations, newest first. `X-Total-Count` gives the number on all pages."""
    among = context.view.state.resolve(candidate) if candidate else None
    chosen = await gateway.evaluations.select(among, status)
    response.headers["X-Total-Count"] = str(len(chosen))
    return [EvaluationRecord.of(each) for each in chosen[offset:][:limit]]


@router.get("/{name}")
async def get_evaluation(name: str, _: Submitter, gateway: GatewayDep) -> EvaluationRecord:
    return EvaluationRecord.of(await gateway.evaluations.find(name))


@router.post("/{name}/cancel")
async def cancel_evaluation(
    name: str,
    caller: Submitter,
    gateway: GatewayDep,
    body: Annotated[Cancellation | None, Body()] = None,
) -> EvaluationRecord:
    """Ends an evaluation, and releases what it holds. One that has ended otherwise gets a 409."""
    evaluation = await gateway.evaluations.find(name)
    await gateway.evaluations.cancel(caller, evaluation, body.reason if body else None)
    return EvaluationRecord.of(evaluation)


@router.get("/{name}/logs")
async def get_evaluation_logs(
    name: str, _: Submitter, gateway: GatewayDep, after: Annotated[int, Query(ge=-1)] = -1
) -> list[LogLine]:
    """Returns its log, in which the lines with `done` and `total` give its progress."""
    return await gateway.history.logs((await gateway.evaluations.find(name)).log_subject, after)


@router.get(
    "/{name}/transcript",
    response_class=StreamingResponse,
    responses={200: {"model": JudgedConversation, "content": {"application/x-ndjson": {}}}},
)
async def get_transcript(name: str, caller: Submitter, gateway: GatewayDep) -> StreamingResponse:
    """Streams each conversation with its replies and the judge's reasons, as JSON Lines."""
    found = await gateway.evaluations.transcript(caller, await gateway.evaluations.find(name))

    async def lines() -> AsyncIterator[str]:
        for each in found:
            yield f"{each.model_dump_json()}\n"

    return StreamingResponse(lines(), media_type="application/x-ndjson")
