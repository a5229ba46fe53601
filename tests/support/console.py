"""The console's tests in a browser share these texts, and publish events as an app would."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.installation import cloud_event
from tiltyard_chassis.bus import Outgoing, partition_for
from tiltyard_chassis.runtime.clock import SystemClock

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


def say(page, message):
    page.get_by_label("Your message").fill(message)
    page.keyboard.press("Enter")
