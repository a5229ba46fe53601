"""This route forgets users. It takes their ids in the body, which no proxy logs."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, Response

from tiltyard_chassis.pseudonyms import pseudonym
from tiltyard_chassis.state.erasures import Erasures
from tiltyard_chassis.state.view import ChangeFeed
from tiltyard_gateway.http.auth import Operator
from tiltyard_gateway.routes.dependencies import GatewayDep
from tiltyard_schemas.api.erasures import ForgetRequest, Forgotten
from tiltyard_schemas.events.erasures import ErasureRequested

router = APIRouter(tags=["erasures"])

WAIT_SECONDS = 20


@router.post("/users/forget", responses={202: {"model": list[Forgotten]}})
async def forget(
    body: ForgetRequest, response: Response, caller: Operator, gateway: GatewayDep
) -> list[Forgotten]:
    """Takes the users' text out of every export at once, and has the reaper erase it.

    It answers 202 if the reaper has not finished within 20 seconds. It is safe to repeat.
    """
    context, erasures = gateway.context, gateway.erasures
    await erasures.catch_up()
    installations = (context.installation, *sorted(erasures.inherited))
    names = {user: [pseudonym(each, user) for each in installations] for user in body.users}
    every = [name for some in names.values() for name in some]
    await context.publish_all(
        [context.event(name, ErasureRequested(), source=caller.source) for name in every]
    )
    await erasures.catch_up()
    if not await _wait_for_reaper(erasures, every):
        response.status_code = 202

    def battles(some: list[str]) -> int | None:
        answers = list(filter(None, map(erasures.erased, some)))
        return sum(each.battles for each in answers) if len(answers) == len(some) else None

    return [
        Forgotten(user=u, pseudonym=some[0], battles=battles(some)) for u, some in names.items()
    ]


async def _wait_for_reaper(erasures: Erasures, names: list[str]) -> bool:
    erasures.feeds.append(feed := ChangeFeed())
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(WAIT_SECONDS):
                while not erasures.unfinished.isdisjoint(names):
                    await feed.next()
    finally:
        erasures.feeds.remove(feed)
    return erasures.unfinished.isdisjoint(names)
