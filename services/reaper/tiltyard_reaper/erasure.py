"""This controller erases the text of forgotten users, by a tombstone for each of their battles."""

import asyncio
from collections import Counter
from contextlib import aclosing
from datetime import timedelta
from math import inf

import msgspec

from tiltyard_chassis.bus import Message, Partition, tombstone
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.controller import control
from tiltyard_chassis.runtime.tasks import in_background
from tiltyard_chassis.state.erasures import Erasures
from tiltyard_chassis.state.follower import scan
from tiltyard_chassis.state.view import ChangeFeed
from tiltyard_schemas.events.erasures import Erased
from tiltyard_schemas.topics import Topic

WATCH_AFTER_REQUEST = timedelta(days=1)
"""For this long new records are read too, since a gateway may have had a battle in flight."""
FIRST_COMPACTION_SECONDS = 600
_REST_PER_SCAN = 3
"""After reading all the text it rests this many times as long, so that requests share a scan."""


class _Owner(msgspec.Struct):
    pseudonym: str | None = None
    erasures_seen: int = 0


class _Battle(msgspec.Struct):
    data: _Owner


async def keep_erasing(context: Context) -> None:
    erasures, feed = Erasures(context.bus), ChangeFeed()
    erasures.feeds.append(feed)
    async with in_background(erasures.run()):
        await control(context, Eraser(context, erasures).reconcile, feed)


class Eraser:
    def __init__(self, context: Context, erasures: Erasures) -> None:
        self._context, self._erasures = context, erasures
        self._read_until: dict[Partition, int] = {}
        self._found = Counter[str]()
        """How many battles it has found for each pseudonym that it has yet to answer."""
        self._rest_until = -inf
        self._compact_every = context.settings.erasure_lag_seconds / 4
        first = min(FIRST_COMPACTION_SECONDS, self._compact_every)
        self._compact_at = context.clock.monotonic() + first

    async def reconcile(self) -> float:
        context, erasures, clock = self._context, self._erasures, self._context.clock
        await erasures.catch_up()
        if (began := clock.monotonic()) < self._rest_until:
            return self._rest_until - began
        asked = {each: erasures.requests(each) for each in sorted(erasures.unfinished)}
        last, found = erasures.last_request, Counter[str]()
        if asked or (last and clock.now() - last < WATCH_AFTER_REQUEST):
            found = await self._tombstone({} if asked else self._read_until)
            self._found.update({e: found[e] for e in found.keys() & erasures.unfinished})
        if asked:
            self._rest_until = clock.monotonic() + _REST_PER_SCAN * (clock.monotonic() - began)
        if asked or found:
            self._compact_at = -inf
        if clock.monotonic() >= self._compact_at:
            await context.bus.compact(Topic.CONVERSATIONS)
            self._compact_at = clock.monotonic() + self._compact_every
        answers = {name: Erased(requests=n, battles=self._found[name]) for name, n in asked.items()}
        await context.publish_all([context.event(*each) for each in answers.items()])
        for name in answers:
            del self._found[name]
        return self._compact_at - clock.monotonic()

    async def _tombstone(self, start: dict[Partition, int]) -> Counter[str]:
        """Writes each tombstone that is missing. Returns their number for each pseudonym."""
        bus, forgotten = self._context.bus, dict[tuple[Partition, bytes], str]()
        ends = await bus.end_offsets([Topic.CONVERSATIONS])
        async with aclosing(scan(bus, dict.fromkeys(ends, 0) | start, ends)) as batches:
            async for batch in batches:
                for each in batch:
                    if each.key and not each.value:
                        forgotten.pop((each.partition, each.key), None)
                    elif each.key and (name := self._forgotten_owner(each)):
                        forgotten[each.partition, each.key] = name
                await asyncio.sleep(0)
        if forgotten:
            now = self._context.clock.now()
            await bus.append([tombstone(partition, key, now) for partition, key in forgotten])
        self._read_until = ends
        return Counter(forgotten.values())

    def _forgotten_owner(self, message: Message) -> str | None:
        """Decodes only what it needs, since it reads all the text that is kept."""
        try:
            owner = msgspec.json.decode(message.value, type=_Battle).data
        except (ValueError, RecursionError):
            return None
        forgotten = self._erasures.forgets(owner.pseudonym, owner.erasures_seen)
        return owner.pseudonym if forgotten else None
