"""What a test does when something real that it needs is not there."""

import os
from pathlib import Path

import pytest


def missing(reason):
    """Skip for a user, who is told why; fail in CI, where everything must be there."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party data, which is not part of this repository."""
    folder = os.environ.get("TILTYARD_TEST_SHARED")
    if not folder or not Path(folder, "data").is_dir():
        missing("needs third-party data: set TILTYARD_TEST_SHARED to the folder that holds it")
    return Path(folder).resolve()
