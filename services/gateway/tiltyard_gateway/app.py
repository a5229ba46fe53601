"""This module assembles the FastAPI application: its routers, middleware and error handler."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from tiltyard_chassis.errors import TiltyardError
from tiltyard_chassis.runtime.context import Context
from tiltyard_gateway.console import routes as console_routes
from tiltyard_gateway.console.rendering import error_page, is_console
from tiltyard_gateway.http.auth import Authenticator
from tiltyard_gateway.http.errors import Refusal, RefusedError, error_response
from tiltyard_gateway.http.request_guard import RequestGuard
from tiltyard_gateway.routes import (
    arena,
    chat,
    checks,
    control,
    erasures,
    evaluations,
    openai,
    operations,
    probes,
    submissions,
    traffic,
)
from tiltyard_gateway.state import open_gateway_state
from tiltyard_schemas.problems import explain

# Routes are tried in order, so those that users wait on come first.
_ROUTE_MODULES = (
    chat,
    openai,
    traffic,
    probes,
    submissions,
    control,
    operations,
    arena,
    evaluations,
    checks,
    erasures,
    console_routes,
)


@asynccontextmanager
async def open_app(context: Context) -> AsyncIterator[FastAPI]:
    app = FastAPI(
        title="Tiltyard",
        version=version("tiltyard"),
        # The docs pages would load scripts from other hosts. /openapi.json is still served.
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"model": Refusal}, "5XX": {"model": Refusal}},
    )
    app.add_middleware(RequestGuard, settings=context.settings, respond=_respond)
    for kind in (TiltyardError, RequestValidationError, ValidationError, HTTPException):
        app.add_exception_handler(kind, _handle_error)
    for module in _ROUTE_MODULES:
        app.include_router(module.router)

    app.state.authenticator = Authenticator(context.settings, context.clock)
    async with open_gateway_state(context) as app.state.gateway:
        yield app


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError | ValidationError):
        # A plain ValidationError is an event's: fields that are valid alone, but not together.
        problems = error.errors()
        if isinstance(error, RequestValidationError):
            problems = [{**each, "loc": each["loc"][1:] or each["loc"]} for each in problems]
        error = RefusedError(422, f"{explain(problems)}.", "Fix the request, and send it again.")
    elif isinstance(error, HTTPException):
        remedy = "/openapi.json describes the routes."
        error = RefusedError(error.status_code, f"{error.detail}.", remedy, headers=error.headers)
    assert isinstance(error, TiltyardError)
    return _respond(request, error)


def _respond(request: Request, error: TiltyardError) -> Response:
    return (error_page if is_console(request) else error_response)(request, error)
