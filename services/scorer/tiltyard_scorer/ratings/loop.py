"""Every replica counts votes and publishes the counts, and one of them fits the ratings."""

from collections.abc import Awaitable, Callable
from functools import partial

from tiltyard_chassis.bus.consumer_groups import RATINGS_GROUP
from tiltyard_chassis.runtime.context import Context
from tiltyard_chassis.runtime.tasks import in_background
from tiltyard_chassis.state.rating_details import RatingDetails
from tiltyard_schemas.topics import Topic
from tiltyard_scorer.ratings.counting import VoteCounter
from tiltyard_scorer.ratings.fitter import Fitter
from tiltyard_scorer.ratings.judged.combiner import Combiner
from tiltyard_scorer.ratings.published import PublishedTallies

PAUSE_FACTOR = 4
"""While votes come in, a fit is followed by a pause this many times as long, left for counting."""
IDLE_SECONDS = 0.5


async def keep_ratings(context: Context, details: RatingDetails) -> None:
    """Runs on every replica of the scorer, until cancelled."""
    published = PublishedTallies(context.bus)
    combiner = Combiner(context, details)
    counting = VoteCounter(context, published, details)
    fitter = Fitter(context, published, details, combiner)

    context.health.consumers["votes"] = lambda: counting.positions

    async def publish_and_fit() -> None:
        await counting.publish()
        if counting.leads:
            await fitter.refit()

    with context.view.watching(fitter.touch):
        repeating = _repeat(context, publish_and_fit, counting)
        readers = (each.run() for each in (published, combiner, counting))
        async with in_background(*readers, counting.keep_saved(), repeating):
            if context.settings.on_kafka:
                from tiltyard_scorer.ratings.faust_app import feed_from_faust

                await feed_from_faust(context, RATINGS_GROUP, counting)
            else:
                await context.retry_forever(partial(feed_from_bus, context, counting))


async def feed_from_bus(context: Context, counting: VoteCounter) -> None:
    async with context.bus.subscribe(RATINGS_GROUP, [Topic.BATTLES]) as subscription:
        while True:
            messages = await subscription.poll(1)
            counting.assign(subscription.assignment)
            if messages:
                ends = {each.partition: each.offset + 1 for each in messages}
                await counting.wait_until_counted(ends)
                await subscription.commit(ends)


async def _repeat(
    context: Context, work: Callable[[], Awaitable[None]], counting: VoteCounter
) -> None:
    clock, interval = context.clock, context.settings.rating_interval_seconds
    while True:
        began = clock.monotonic()
        await context.retry_forever(work)
        took = clock.monotonic() - began
        pause_end = clock.monotonic() + min(PAUSE_FACTOR * took, 5 * interval)
        await clock.sleep(interval)
        while clock.monotonic() < min(pause_end, counting.last_counted + IDLE_SECONDS):
            await clock.sleep(IDLE_SECONDS)
