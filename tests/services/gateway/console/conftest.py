"""The console's pages are audited with axe-core.

With TILTYARD_TEST_SCREENSHOTS set to a folder, `audit` saves a picture of every page there.
"""

import os

import pytest
from playwright.sync_api import expect

expect.set_options(timeout=30_000)

# Most of a full report's cost is in describing the elements that pass, and in sending that back.
FINDINGS = """async (options) => {
  const { violations } = await axe.run({ ...options, resultTypes: ["violations"] });
  return violations.map((each) => [each.id, each.impact, each.nodes[0].html]);
}"""
BY_STYLE = {
    "runOnly": ["cat.color", "cat.keyboard", "cat.tables", "cat.text-alternatives"],
    "rules": {"color-contrast-enhanced": {"enabled": False}},
}
"""The markup is the same at every width, so the second run has the rules that styles can break."""


@pytest.fixture
def audit(axe):
    """Gives a function that returns axe-core's findings on a page, wide and narrow."""

    def run(page, name):
        page.evaluate(f"() => {{ {axe} }}")
        found = []
        for width, scheme, options in ((375, "dark", BY_STYLE), (1280, "light", {})):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(color_scheme=scheme)
            if folder := os.environ.get("TILTYARD_TEST_SCREENSHOTS"):
                page.screenshot(path=f"{folder}/{name}-{width}.png", full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, name
            found += [(name, *each) for each in page.evaluate(FINDINGS, options)]
        return found

    return run
