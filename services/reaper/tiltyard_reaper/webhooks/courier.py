"""Each receiver has a courier of its own, so one that is dead delays no other."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import structlog
from prometheus_client import Counter

from tiltyard_chassis.inference.endpoints.transport import Transport
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.telemetry.metrics import ALERTS
from tiltyard_reaper.webhooks.outbox import Outbox, Pending
from tiltyard_reaper.webhooks.posting import Refusal, post

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 2, 900
GONE = 410
"""With this status a receiver says that it wants no more."""

ATTEMPTS = Counter("tiltyard_webhook_attempts", "Posts of webhooks.", ["receiver", "outcome"])

log = structlog.get_logger()


class _Backoff(NamedTuple):
    pause: float = 0
    until: float = 0


class Courier:
    """It posts one notice at a time, the oldest that is due. Each has its own backoff, so one that
    the receiver always refuses holds up no other."""

    def __init__(self, context: Context, outbox: Outbox, transport: Transport, name: str) -> None:
        self._context, self._outbox, self._transport, self._name = context, outbox, transport, name
        self._backoffs: dict[str, _Backoff] = {}
        self._queued = asyncio.Event()
        self.wake = self._queued.set
        for outcome in ("delivered", "failed", "dropped"):
            ATTEMPTS.labels(name, outcome)

    async def run(self) -> None:
        while True:
            self._queued.clear()
            now, pending = self._context.clock.monotonic(), self._outbox.pending[self._name]
            waits = {each: self._backoffs.get(each, _Backoff()).until - now for each in pending}
            if due := next((each for each, wait in waits.items() if wait <= 0), None):
                await self._attempt(pending[due])
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(min(waits.values(), default=None)):
                    await self._queued.wait()

    async def _attempt(self, pending: Pending) -> None:
        context, settings, notice = self._context, self._context.settings, pending.notice
        webhook, seconds = settings.webhooks[self._name], settings.webhook_timeout_seconds
        refusal = await post(self._transport, webhook, notice, context.clock.now(), seconds)
        if refusal is None:
            ATTEMPTS.labels(self._name, "delivered").inc()
            # The receiver is up, so what has waited for it goes now.
            self._backoffs = {each: _Backoff(old.pause) for each, old in self._backoffs.items()}
        elif refusal.status == GONE or self._too_old(pending):
            ATTEMPTS.labels(self._name, "dropped").inc()
            ALERTS.labels("webhook").inc()
            log.error(f"Dropped the webhook {notice.id}: the receiver {self._name} {refusal.why}.")
        else:
            await self._back_off(notice.id, refusal)
            return
        self._backoffs.pop(notice.id, None)
        settle = partial(self._outbox.settle, self._name, notice, delivered=refusal is None)
        await context.retry_forever(settle)

    def _too_old(self, pending: Pending) -> bool:
        limit = self._context.settings.webhook_retry_seconds
        age = (self._context.clock.now() - pending.queued).total_seconds()
        return limit is not None and age >= limit

    async def _back_off(self, message_id: str, refusal: Refusal) -> None:
        context, last = self._context, self._backoffs.get(message_id, _Backoff())
        ATTEMPTS.labels(self._name, "failed").inc()
        log.warning(f"The webhook receiver {self._name} {refusal.why}. Trying {message_id} again.")
        pause = min(max(2 * last.pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
        until = context.clock.monotonic() + pause * context.random.uniform(0.5, 1)
        self._backoffs[message_id] = _Backoff(pause, until)
        if refusal.retry_after:
            # The limit is the receiver's, so every notice waits for it.
            await context.clock.sleep(refusal.retry_after)
