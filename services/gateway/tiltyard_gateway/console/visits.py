"""A visit has what most pages need: who asks, and a gateway whose state has caught up."""

from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Request, Response

from tiltyard_chassis.runtime.context import Context
from tiltyard_gateway.console.rendering import page
from tiltyard_gateway.http.auth import Caller, Submitter
from tiltyard_gateway.routes.dependencies import CurrentDep, GatewayDep
from tiltyard_gateway.state import GatewayState


class Visit(NamedTuple):
    request: Request
    caller: Caller
    context: Context
    gateway: GatewayState

    def page(self, template: str, code: int = 200, /, **values: Any) -> Response:
        return page(self.request, self.caller, template, code, **values)


async def _visit(
    request: Request, caller: Submitter, context: CurrentDep, gateway: GatewayDep
) -> Visit:
    return Visit(request, caller, context, gateway)


SubmitterVisit = Annotated[Visit, Depends(_visit)]
