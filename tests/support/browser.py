"""Chromium through Playwright, and axe-core from its makers' npm package."""

import shutil
import subprocess

import pytest

from tests.support.environments import TOOLS
from tests.support.needs import missing

AXE = "axe-core@4.11.0"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        missing("needs Chromium on PATH; on Debian, the package chromium")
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
