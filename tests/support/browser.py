"""Chromium through Playwright, and axe-core from its makers' npm package."""

import shutil
import subprocess

import pytest

from tests.support.environments import TOOLS
from tests.support.needs import missing

AXE = "axe-core@4.11.0"
# Whole Chromium spends a second on each new window's toolbars, even when it is headless.
PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, PROGRAMS)), None)
    if path is None:
        missing("needs Chromium on PATH; on Debian, the package chromium-headless-shell")
    with sync_playwright() as playwright:
        opened = playwright.chromium.launch(executable_path=path, args=OFFLINE)
        yield opened
        opened.close()


@pytest.fixture(scope="session")
def axe():
    folder = TOOLS / AXE
    if not (script := folder / "node_modules/axe-core/axe.min.js").exists():
        if not shutil.which("npm"):
            missing("needs npm, to install axe-core")
        folder.mkdir(parents=True, exist_ok=True)
        quiet = ("--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts")
        subprocess.run(["npm", "install", "--prefix", folder, *quiet, AXE], check=True)
    return script.read_text()
