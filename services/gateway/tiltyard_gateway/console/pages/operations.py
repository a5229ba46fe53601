"""The operations page shows lag, cost, unhealthy submissions and dead letters, with controls."""

from datetime import timedelta
from typing import Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Request, Response

from tiltyard_chassis.bus.consumer_groups import lags
from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.state.dead_letters import listed, redrive, refused_record
from tiltyard_gateway.arena import experiments
from tiltyard_gateway.console.deadlines import deadline_in, deadline_of, overdue
from tiltyard_gateway.console.forms import PostingOperator, form_of
from tiltyard_gateway.console.rendering import page, redirect
from tiltyard_gateway.engines import engines_of
from tiltyard_gateway.http.auth import Caller, Operator
from tiltyard_gateway.redrives import outcomes
from tiltyard_gateway.routes import control as control_routes
from tiltyard_gateway.routes import operations as operation_routes
from tiltyard_gateway.routes.dependencies import CurrentDep, GatewayDep
from tiltyard_gateway.usage import usage
from tiltyard_schemas.fold.control import experiment_hold

router = APIRouter(prefix="/console/operations")

LETTERS, COST_DAYS = 50, 7


@router.get("")
async def operations(
    request: Request, caller: Operator, context: CurrentDep, gateway: GatewayDep
) -> Response:
    state, now, letters = context.view.state, context.clock.now(), listed(context.view.dead_letters)
    every, shown = state.control.experiments.values(), letters[::-1][:LETTERS]
    arms = filter(None, map(state.get, {arm for each in every for arm in each.arms}))
    return page(
        request,
        caller,
        "operations",
        overview=operation_routes.overview_of(context),
        overdue=overdue(context) if state.control.paused else [],
        engines=engines_of(state),
        lags=await lags(context.bus),
        costs=usage(state, "owner", now - timedelta(days=COST_DAYS), now),
        days=COST_DAYS,
        troubled=[gateway.record(each) for each in state.live() if each.blocked or each.outage],
        aliases=control_routes.aliases_of(context),
        experiments=[experiments.report(gateway.details, each) for each in every],
        deadlines={each.id: deadline_of(context, each) for each in arms},
        letters=shown,
        outcomes=await outcomes(context, [each.id for each in shown]),
        more_letters=max(len(letters) - LETTERS, 0),
    )


@router.post("/pause")
async def pause(caller: PostingOperator, context: CurrentDep) -> Response:
    await operation_routes.pause(caller, context)
    return redirect(router.prefix)


@router.post("/resume")
async def resume(caller: PostingOperator, context: CurrentDep) -> Response:
    await operation_routes.resume(caller, context)
    return redirect(router.prefix)


@router.post("/aliases/{name}/rollback")
async def rollback(
    name: str, request: Request, caller: PostingOperator, context: CurrentDep
) -> Response:
    target = control_routes.Rollback(to=(await form_of(request)).get("to"))
    await control_routes.rollback(name, caller, context, target)
    return redirect(router.prefix)


def _origin(name: str, *, back: bool) -> str:
    """Returns the page on which an experiment's step was chosen."""
    return f"/console/experiments/{name}" if back else router.prefix


@router.get("/experiments/{name}/{step}")
async def confirm_step(
    name: str,
    step: Literal["freeze", "end"],
    request: Request,
    caller: Operator,
    context: CurrentDep,
    back: bool = False,
) -> Response:
    """Both steps release the arms, so this page says which of them will then be deleted."""
    experiment, hold = experiments.find_experiment(context, name), experiment_hold(name)
    grace = deadline_in(context, context.settings.grace_seconds)
    deadlines = {
        arm.id: grace if arm.controls.holds == {hold} else deadline_of(context, arm)
        for arm in filter(None, map(context.view.state.get, experiment.arms))
        if arm.controls.deactivation
    }
    values: dict[str, Any] = {"experiment": experiment, "step": step, "deadlines": deadlines}
    values["origin"] = _origin(name, back=back)
    return page(request, caller, "experiment_step", 200, **values, settings=context.settings)


@router.post("/experiments/{name}/{step}")
async def advance(
    name: str,
    step: experiments.Step,
    caller: PostingOperator,
    context: CurrentDep,
    back: bool = False,
) -> Response:
    await experiments.advance(context, caller, name, step)
    return redirect(_origin(name, back=back))


async def _letter(
    request: Request, caller: Caller, context: Context, name: str, **refused: str
) -> Response:
    """`refused` has the `text` and the `problem` of a correction that could not be sent."""
    letter, value = await refused_record(context, name)
    values = {"text": value.decode(errors="replace"), "problem": None} | refused
    outcome = (await outcomes(context, [name])).get(name)
    code, about = 422 if refused else 200, {"name": name, "reason": letter.reason}
    return page(request, caller, "dead_letter", code, outcome=outcome, **about, **values)


@router.get("/dead-letters/{name}")
async def dead_letter(
    name: str, request: Request, caller: Operator, context: CurrentDep
) -> Response:
    return await _letter(request, caller, context, name)


@router.post("/dead-letters/{name}")
async def send_again(
    name: str, request: Request, caller: PostingOperator, context: CurrentDep, gateway: GatewayDep
) -> Response:
    text = (await form_of(request)).get("record", "")
    try:
        async with gateway.redriving:
            await context.view.catch_up()
            await redrive(context, name, text.encode(), key=caller.idempotency_key)
    except BadInputError as error:
        return await _letter(request, caller, context, name, text=text, problem=error.cause)
    return redirect(f"{router.prefix}/dead-letters/{quote(name)}")
