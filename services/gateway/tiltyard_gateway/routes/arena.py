"""These routes serve battles, votes, the leaderboard, preference data and experiments."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict

from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.prompting.conversation import Conversation
from tiltyard_gateway.arena import experiments
from tiltyard_gateway.arena.leaderboard import LeaderboardQuery
from tiltyard_gateway.arena.preferences import preferences
from tiltyard_gateway.http.auth import Operator, Submitter, Voter
from tiltyard_gateway.http.disconnects import while_connected
from tiltyard_gateway.routes.dependencies import CurrentDep, GatewayDep, find
from tiltyard_gateway.routes.openai_requests import ChatCompletionRequest
from tiltyard_gateway.state import GatewayState
from tiltyard_schemas.api.arena import (
    Battle,
    BattleRequest,
    ExperimentPlan,
    ExperimentRecord,
    GroupJudge,
    Pairing,
    PreferenceFormat,
    Revealed,
    Standing,
    Vote,
)
from tiltyard_schemas.api.selection import read_time
from tiltyard_schemas.fold.submission import Submission

router = APIRouter(tags=["arena"])

_CHUNK_CHARACTERS = 64_000


@router.post("/battles", status_code=201)
async def open_battle(
    body: BattleRequest, request: Request, caller: Voter, gateway: GatewayDep
) -> Battle:
    """Gets replies from two submissions of one ranking group, favouring uncertain ratings."""
    if body.models:
        caller.must_be("operator")
        await gateway.context.view.catch_up()
    conversation = body.conversation or _conversation_of(body.messages)
    pair = gateway.battles.pair(body.ranking_group, body.experiment, body.user, body.models)
    async with while_connected(request):
        return await gateway.battles.open(pair, conversation, body.user)


def _conversation_of(messages: object) -> Conversation:
    return ChatCompletionRequest.model_validate({"model": "", "messages": messages}).conversation


@router.get("/battles/pairing")
async def pairing(
    _: Voter,
    gateway: GatewayDep,
    response: Response,
    ranking_group: str | None = None,
    experiment: str | None = None,
    user: str | None = None,
) -> Pairing:
    """Picks a pair only, for an app that gets the replies itself. Its id can be voted on."""
    response.headers["Cache-Control"] = "no-store"
    return await gateway.battles.announce(gateway.battles.pair(ranking_group, experiment, user))


@router.post("/battles/{battle_id}/vote")
async def vote(battle_id: str, body: Vote, caller: Voter, gateway: GatewayDep) -> Revealed:
    """Reveals the models, and says whether the vote counts and which verdict stands."""
    return await gateway.battles.vote(caller, battle_id, body)


@router.get("/leaderboard")
async def leaderboard(
    query: Annotated[LeaderboardQuery, Query()],
    response: Response,
    _: Voter,
    context: CurrentDep,
    gateway: GatewayDep,
) -> list[Standing]:
    """Returns a page of the leaderboard. `X-Total-Count` gives the rows on all pages."""
    await gateway.details.catch_up()
    rows = gateway.leaderboard.rows(query)
    response.headers["X-Total-Count"] = str(len(rows))
    return [Standing(**row) for row in rows[query.offset :][: query.limit]]


@router.get("/leaderboard/judges")
async def judges(
    _: Voter, context: CurrentDep, gateway: GatewayDep, ranking_group: str | None = None
) -> list[GroupJudge]:
    """Says how well each judge agrees with people's votes, and what weight they have given it."""
    await gateway.details.catch_up()
    return gateway.leaderboard.judges(ranking_group)


class ExportQuery(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    simulated: bool = False
    """Whether to include simulated votes."""
    format: PreferenceFormat = "text"
    since: str | None = None
    """Only votes from this time on: ISO 8601, or an age such as `7d`."""


@router.get("/submissions/{name}/preferences", response_class=StreamingResponse)
async def get_preferences(
    name: str,
    query: Annotated[ExportQuery, Query()],
    caller: Submitter,
    context: CurrentDep,
    gateway: GatewayDep,
) -> Response:
    """Exports JSON Lines of `prompt`, `chosen` and `rejected`, with their models and time."""
    caller.must_own(submission := find(context, name))
    return _export(gateway, submission, query, f"{submission.id}-preferences.jsonl")


@router.get("/preferences", response_class=StreamingResponse)
async def get_all_preferences(
    query: Annotated[ExportQuery, Query()],
    caller: Submitter,
    context: CurrentDep,
    gateway: GatewayDep,
) -> Response:
    """Exports each battle of the caller's submissions once. An operator gets every battle."""
    return _export(gateway, caller.owns, query, "preferences.jsonl")


def _export(
    gateway: GatewayState,
    among: Submission | Callable[[Submission], bool],
    query: ExportQuery,
    file_name: str,
) -> Response:
    context = gateway.context
    try:
        since = None if query.since is None else read_time(query.since, context.clock.now())
    except ValueError:
        raise BadInputError(
            "`since` is not a time.", "Give one such as 2026-03-01T12:00Z, or an age, such as 7d."
        ) from None
    export = preferences(
        context, gateway.erasures, among, simulated=query.simulated, form=query.format, since=since
    )

    async def lines() -> AsyncIterator[str]:
        chunk = ""
        async with aclosing(export) as pairs:
            async for pair in pairs:
                chunk += pair.model_dump_json() + "\n"
                if len(chunk) >= _CHUNK_CHARACTERS:
                    yield chunk
                    chunk = ""
        yield chunk

    headers = {"Content-Disposition": f'attachment; filename="{file_name}"'}
    return StreamingResponse(lines(), media_type="application/jsonl", headers=headers)


@router.post("/experiments", status_code=201)
async def create_experiment(
    plan: ExperimentPlan, caller: Operator, context: CurrentDep, gateway: GatewayDep
) -> ExperimentRecord:
    """Defines an experiment. It places no holds until it is started."""
    experiment = await experiments.create(context, caller, plan)
    return experiments.report(gateway.details, experiment)


@router.get("/experiments")
async def list_experiments(
    _: Submitter, context: CurrentDep, gateway: GatewayDep
) -> list[ExperimentRecord]:
    await gateway.details.catch_up()
    every = context.view.state.control.experiments.values()
    return [experiments.report(gateway.details, each) for each in every]


@router.get("/experiments/{name}")
async def get_experiment(
    name: str, _: Submitter, context: CurrentDep, gateway: GatewayDep
) -> ExperimentRecord:
    await gateway.details.catch_up()
    return experiments.report(gateway.details, experiments.find_experiment(context, name))


@router.get("/experiments/{name}/arm")
async def assign_arm(name: str, user: str, _: Voter, gateway: GatewayDep) -> dict[str, str]:
    """Returns the submission that this user is assigned to. It is the same every time.

    From then on the user's feedback counts for that arm, so an app may route users itself.
    """
    experiment = experiments.running_experiment(gateway.context, name)
    return {"submission_id": experiment.arms[gateway.router.assign(experiment, user).arm]}


@router.post("/experiments/{name}/{step}")
async def advance_experiment(
    name: str, step: experiments.Step, caller: Operator, context: CurrentDep, gateway: GatewayDep
) -> ExperimentRecord:
    experiment = await experiments.advance(context, caller, name, step)
    return experiments.report(gateway.details, experiment)
