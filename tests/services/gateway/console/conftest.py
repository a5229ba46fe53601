"""These fixtures open the console in Chromium, on real services and engines.

With TILTYARD_TEST_SCREENSHOTS set to a folder, `audit` saves a picture of every page there.
"""

import os

import pytest
from playwright.sync_api import expect

from tests.support.console import NAME
from tests.support.installation import installation
from tests.support.virtual import TOKENS
from tiltyard import Client

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def site_settings():
    """A module overrides this fixture to change its site's settings."""
    return {}


@pytest.fixture(scope="module")
def site(tmp_path_factory, site_settings):
    settings = {"tokens": TOKENS, "profile_batches": "1,2,4"} | site_settings
    with installation(tmp_path_factory.mktemp("console"), **settings) as started:
        started.client = Client(started.url, TOKENS["op"]["token"])
        started.client.submit(started.tiny() | {"model_name": NAME}, "odd")
        started.wait("odd")
        yield started


@pytest.fixture
def page(browser, site):
    context = browser.new_context(base_url=site.url)
    opened = context.new_page()
    opened.errors = []
    opened.on("console", lambda line: line.type == "error" and opened.errors.append(line.text))
    opened.on("pageerror", lambda error: opened.errors.append(str(error)))
    opened.on(
        "request", lambda sent: sent.url.startswith(site.url) or opened.errors.append(sent.url)
    )
    opened.goto("/")
    opened.get_by_label("Your token").fill(TOKENS["op"]["token"])
    opened.keyboard.press("Enter")
    expect(opened.get_by_role("heading", level=1)).to_have_text("Leaderboard")
    yield opened
    context.close()


@pytest.fixture
def audit(axe):
    """Gives a function that returns axe-core's findings on a page, wide and narrow."""

    def run(page, name):
        page.evaluate(axe)
        found = []
        for width, scheme in ((1280, "light"), (375, "dark")):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(color_scheme=scheme)
            if folder := os.environ.get("TILTYARD_TEST_SCREENSHOTS"):
                page.screenshot(path=f"{folder}/{name}-{width}.png", full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, name
            violations = page.evaluate("axe.run()")["violations"]
            found += [(name, e["id"], e["impact"], e["nodes"][0]["html"]) for e in violations]
        return found

    return run
