"""These routes create submissions, and read their records, events and logs."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from tiltyard_gateway.http.auth import Submitter
from tiltyard_gateway.routes.dependencies import CurrentDep, GatewayDep, find
from tiltyard_schemas import SubmissionRecord, SubmissionSpec
from tiltyard_schemas.api.batches import MAX_BATCH_SIZE
from tiltyard_schemas.api.reports import LogLine
from tiltyard_schemas.api.selection import Selection
from tiltyard_schemas.spec import SubmissionId
from tiltyard_schemas.strict import Strict

router = APIRouter(prefix="/submissions", tags=["submissions"])

STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class NewSubmission(SubmissionSpec):
    submission_id: SubmissionId | None = None
    """By default the model's name, with the next free `_v1`, `_v2`, ..."""

    @property
    def spec(self) -> SubmissionSpec:
        fields = {name: getattr(self, name) for name in SubmissionSpec.model_fields}
        return SubmissionSpec.model_construct(**fields)


class NewBatch(Strict):
    submissions: tuple[NewSubmission, ...] = Field(min_length=1, max_length=MAX_BATCH_SIZE)


class Listing(Selection):
    limit: int = Field(100, ge=1, le=1000)
    offset: int = Field(0, ge=0)


@router.post("", status_code=201, responses={200: {"model": SubmissionRecord}})
async def submit(
    body: NewSubmission, response: Response, caller: Submitter, gateway: GatewayDep
) -> SubmissionRecord:
    """Submits a model. Repeating a `submission_id` gets a 200 with the same spec, else a 409."""
    submission, new = await gateway.admission.submit(caller, body.spec, body.submission_id)
    response.status_code = 201 if new else 200
    return gateway.record(submission)


@router.post("/batch", status_code=201, responses={200: {"model": list[SubmissionRecord]}})
async def submit_batch(
    body: NewBatch, response: Response, caller: Submitter, gateway: GatewayDep
) -> list[SubmissionRecord]:
    """Submits several specs, or none if any is refused. It answers 200 if none of them is new."""
    batch = [(each.spec, each.submission_id) for each in body.submissions]
    admitted = await gateway.admission.submit_all(caller, batch)
    response.status_code = 201 if any(new for _, new in admitted) else 200
    return [gateway.record(submission) for submission, _ in admitted]


@router.get("")
async def list_submissions(
    listing: Annotated[Listing, Query()],
    response: Response,
    _: Submitter,
    context: CurrentDep,
    gateway: GatewayDep,
) -> list[SubmissionRecord]:
    """Lists submissions, newest first. `X-Total-Count` gives the number on all pages."""
    chosen = gateway.select(listing)
    response.headers["X-Total-Count"] = str(len(chosen))
    return [gateway.record(each) for each in chosen[listing.offset :][: listing.limit]]


@router.get("/{name}")
async def get_submission(
    name: str, _: Submitter, context: CurrentDep, gateway: GatewayDep
) -> SubmissionRecord:
    return gateway.record(find(context, name))


@router.get("/{name}/events")
async def get_events(
    name: str, caller: Submitter, context: CurrentDep, gateway: GatewayDep
) -> list[dict[str, Any]]:
    """Returns its events as CloudEvents. A request that had no effect has the reason in `void`."""
    caller.must_own(submission := find(context, name))
    state = context.view.state
    return [
        event.as_json() | ({"void": void} if (void := state.why_void(event)) else {})
        for event in await gateway.history.events(submission.id)
    ]


@router.get("/{name}/logs", response_model=list[LogLine])
async def get_logs(
    name: str,
    request: Request,
    caller: Submitter,
    context: CurrentDep,
    gateway: GatewayDep,
    after: Annotated[int, Query(ge=-1)] = -1,
    follow: bool = False,
) -> Any:
    """Returns its log. With `follow`, it streams server-sent events until the teardown."""
    caller.must_own(submission := find(context, name))
    if not follow:
        return await gateway.history.logs(submission.id, after)
    if (resumed := request.headers.get("last-event-id", "")[:18]).isdecimal():
        after = int(resumed)

    async def events() -> AsyncIterator[str]:
        lines = gateway.history.follow(
            submission.id, after, lambda: submission.torn_down or gateway.closing
        )
        async with aclosing(lines):
            async for batch in lines:
                texts = (f"id: {e.offset}\ndata: {e.model_dump_json()}\n\n" for e in batch)
                yield "".join(texts) or ":\n\n"
        if submission.torn_down:
            yield "event: end\ndata:\n\n"

    return StreamingResponse(events(), media_type="text/event-stream", headers=STREAM_HEADERS)
