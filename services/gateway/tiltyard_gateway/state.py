"""The gateway keeps this state between requests. All of it derives from the bus."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial

from tiltyard_chassis.bus import Partition
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.tasks import in_background
from tiltyard_chassis.state.erasures import Erasures
from tiltyard_chassis.state.rating_details import RatingDetails
from tiltyard_gateway.admission import Admission
from tiltyard_gateway.arena.battles import FOLLOWED, Battles
from tiltyard_gateway.arena.leaderboard import Leaderboard
from tiltyard_gateway.evaluations import EvaluationDesk
from tiltyard_gateway.history import History
from tiltyard_gateway.traffic.routing import Router
from tiltyard_schemas import SubmissionRecord
from tiltyard_schemas.api.selection import Selection
from tiltyard_schemas.fold.submission import Submission


class GatewayState:
    def __init__(self, context: Context, ends: Mapping[Partition, int]) -> None:
        self.context, self.chat = context, context.chat
        self.admission = Admission(context)
        self.evaluations = EvaluationDesk(context)
        self.history = History(context.bus, context.view.snapshot)
        self.details = RatingDetails(context.bus)
        self.erasures = Erasures(context.bus)
        self.battles = Battles(context, self.details, self.erasures, ends)
        self.leaderboard = Leaderboard(context.view, self.details)
        self.router = Router(context)
        self.redriving = asyncio.Lock()
        """A redrive holds this, so that its repeat waits and then sees it."""
        self.closing = False
        """Setting this tells open streams to end."""

    def record(self, submission: Submission) -> SubmissionRecord:
        return self.context.view.record(submission, self.context.clock.now())

    def select(self, selection: Selection) -> list[Submission]:
        """Returns the submissions that match, newest first."""
        state, now = self.context.view.state, self.context.clock.now()
        among = state.live() if selection.status and "torndown" not in selection.status else state
        chosen = among if selection.selects_all else (e for e in among if selection.takes(e, now))
        return sorted(chosen, key=lambda each: (each.submitted, each.id), reverse=True)


@asynccontextmanager
async def open_gateway_state(context: Context) -> AsyncIterator[GatewayState]:
    ends = await context.retry_forever(partial(context.bus.end_offsets, FOLLOWED))
    gateway = GatewayState(context, ends)
    followers = (
        gateway.history.run,
        gateway.details.run,
        gateway.erasures.run,
        *gateway.battles.followers,
    )
    recording = gateway.router.assignments.recording()
    with context.view.watching(gateway.leaderboard.touch):
        readers = (gateway.evaluations.registry.run(), *(run() for run in followers))
        async with in_background(*readers), recording:
            yield gateway
