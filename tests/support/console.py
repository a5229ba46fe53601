"""The console's tests in a browser share these texts, and publish events as an app would."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.installation import cloud_event
from tiltyard_chassis.bus import Outgoing, partition_for
from tiltyard_chassis.runtime.clock import SystemClock
from tiltyard_schemas import Topic

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
NAME = f"=1+1 {MARKUP}"
"""This is the name of the submission `odd`, which every site starts with."""


def publish(site, topic, kind, subject, **data):
    async def append(bus):
        value = cloud_event(kind, subject, **data).encode()
        await bus.append(
            [Outgoing(partition_for(bus, topic, subject), None, value, SystemClock().now())]
        )

    # Playwright keeps an event loop running in this thread.
    with ThreadPoolExecutor() as pool:
        pool.submit(site.on_bus, append).result()


async def refuse_a_vote(world, http, model):
    """Makes a dead letter in a simulation, of a vote between this model and `nobody`."""
    vote = cloud_event("BattleJudged", "b1", model_a=model, model_b="nobody", winner="tie")
    home = partition_for(world.log, Topic.BATTLES, "b1")
    world.log.append([Outgoing(home, None, vote.encode(), http.context.clock.now())])
    await world.until(lambda: http.context.view.dead_letters.letters)


def say(page, message):
    page.get_by_label("Your message").fill(message)
    page.keyboard.press("Enter")
