"""Every module of `tests/support` is a plugin, so its fixtures serve all tests."""

import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("DO_NOT_TRACK", "1")
# The tests share the cores, and a numerical library's idle threads would spin on them.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(name, "1")
for name in list(os.environ):
    if name.startswith("TILTYARD_") and not name.startswith("TILTYARD_TEST_"):
        del os.environ[name]

# With torch imported, each look for cycles passes over a million objects.
gc.set_threshold(20_000)

pytest_plugins = [
    f"tests.support.{path.stem}" for path in sorted(Path(__file__).parent.glob("support/*.py"))
]

pytest.register_assert_rewrite(
    "tests.support", "tests.simulation", "tests.chassis.inference.adapter_conformance"
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

_SERVER_FIXTURES = {"kafka", "s3", "kubernetes", "browser", "smol_instruct", "servers"}
_SERVER_HELPERS = {"installation", "capped_site", "vllm", "program", "promtool"}
_LONGEST_FILES = (
    *("test_on_kubernetes", "test_on_kafka", "test_seeds", "test_rolling_upgrade"),
    *("test_conformance", "test_in_a_browser", "test_schemathesis", "test_production"),
    *("test_pages", "test_gpu_kernels", "test_export"),
)


def _servers_of(item):
    """The servers that a test takes as fixtures, or that its parameters or its name ask for."""
    parameters = getattr(getattr(item, "callspec", None), "params", {}).values()
    words = {str(each).partition(",")[0] for each in parameters}
    if "kserve" in item.name:
        words.add("kubernetes")
    return _SERVER_FIXTURES & {*item.fixturenames, *words}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests that need a server, and arranges the tests for `--dist=loadgroup`.

    A worker keeps its servers to the end, and even idle ones take CPU time. So the tests that need
    the API server go to one worker, and the rest of those that need Kafka to another. The others
    go by file, the long files first so that none ends the run.
    """
    for item in items:
        needs = _servers_of(item)
        if needs or _SERVER_HELPERS & vars(item.module).keys():
            item.add_marker("server")
        heavy = (name for name in ("kubernetes", "kafka") if name in needs)
        item.add_marker(pytest.mark.xdist_group(next(heavy, item.module.__name__)))
    order = {name: rank for rank, name in enumerate(_LONGEST_FILES)}
    items.sort(key=lambda item: order.get(item.path.stem, len(order)))
