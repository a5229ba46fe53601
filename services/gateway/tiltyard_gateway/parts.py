"""What the gateway keeps between requests. All of it derives from the bus."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tiltyard_chassis.chat import Chat
from tiltyard_chassis.context import Context
from tiltyard_chassis.rating_details import RatingDetails
from tiltyard_chassis.tasks import alongside
from tiltyard_gateway.arena.battles import Battles
from tiltyard_gateway.arena.leaderboard import Leaderboard
from tiltyard_gateway.history import History
from tiltyard_gateway.submitting import Admissions
from tiltyard_schemas import SubmissionRecord
from tiltyard_schemas.fold.submission import Submission
from tiltyard_schemas.selection import Selection


class Parts:
    def __init__(self, context: Context, chat: Chat) -> None:
        self.context, self.chat = context, chat
        self.admissions = Admissions(context)
        self.history = History(context.bus, context.view.snapshot)
        self.details = RatingDetails(context.bus)
        self.battles = Battles(context, chat)
        self.leaderboard = Leaderboard(context.view)
        self.closing = False
        """Tells streams to end."""

    def record(self, submission: Submission) -> SubmissionRecord:
        return self.context.view.record(submission, self.context.clock.now())

    def select(self, selection: Selection) -> list[Submission]:
        """Newest first."""
        state, now = self.context.view.state, self.context.clock.now()
        among = state.live() if selection.status and "torndown" not in selection.status else state
        chosen = among if selection.selects_all else (e for e in among if selection.takes(e, now))
        return sorted(chosen, key=lambda each: (each.submitted, each.id), reverse=True)


@asynccontextmanager
async def open_parts(context: Context) -> AsyncIterator[Parts]:
    async with Chat(context) as chat:
        parts = Parts(context, chat)
        with context.view.watching(parts.leaderboard.touch):
            async with alongside(parts.history.run(), parts.details.run()):
                yield parts
