"""The gateway's application: its routers, and what stands before them."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tiltyard_chassis.chat import Chat
from tiltyard_chassis.context import Context
from tiltyard_chassis.errors import TiltyardError
from tiltyard_gateway import chat_routes, openai_routes, probe_routes
from tiltyard_gateway.access import Doorkeeper
from tiltyard_gateway.guard import Guard
from tiltyard_gateway.refusals import Refusal, RefusedError, answer
from tiltyard_schemas.problems import explain

ROUTERS: list[APIRouter] = [
    probe_routes.router,
    chat_routes.router,
    openai_routes.router,
]


@asynccontextmanager
async def open_app(context: Context) -> AsyncIterator[FastAPI]:
    app = FastAPI(
        title="Tiltyard",
        version=version("tiltyard"),
        # Their pages load scripts from other hosts. /openapi.json is there.
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"model": Refusal}, "5XX": {"model": Refusal}},
    )
    app.add_middleware(Guard, settings=context.settings)
    for kind in (TiltyardError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    for router in ROUTERS:
        app.include_router(router)

    async with AsyncExitStack() as parts:
        app.state.context = context
        app.state.doorkeeper = Doorkeeper(context.settings, context.clock)
        app.state.chat = await parts.enter_async_context(Chat(context))
        yield app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        problems = [{**each, "loc": each["loc"][1:] or each["loc"]} for each in error.errors()]
        error = RefusedError(422, f"{explain(problems)}.", "Mend the request, and send it again.")
    elif isinstance(error, HTTPException):
        remedy = "/openapi.json describes the routes."
        error = RefusedError(error.status_code, f"{error.detail}.", remedy, headers=error.headers)
    assert isinstance(error, TiltyardError)
    return answer(request, error)
