"""Every module of `tests/support` is a plugin, so its fixtures serve all tests."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("DO_NOT_TRACK", "1")
for name in list(os.environ):
    if name.startswith("TILTYARD_") and not name.startswith("TILTYARD_TEST_"):
        del os.environ[name]

pytest_plugins = [
    f"tests.support.{path.stem}" for path in sorted(Path(__file__).parent.glob("support/*.py"))
]

pytest.register_assert_rewrite("tests.support", "tests.simulation")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
