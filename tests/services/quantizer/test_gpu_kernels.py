"""Triton reads TRITON_INTERPRET as it is imported, so each check runs in a process of its own."""

import os
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.environments import ROOT
from tests.support.needs import missing


def run_python(*arguments, **variables):
    if not find_spec("triton"):
        missing("needs Triton, which exists for Linux only")
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.soak
def test_the_interpreted_kernels_write_the_artifacts_of_the_cpu():
    assert "all match" in run_python(
        "-m", "tests.services.quantizer.gpu_checks", "cpu", TRITON_INTERPRET="1"
    )


def test_on_a_gpu_the_kernels_give_the_bytes_of_plain_torch():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    assert "all match" in run_python("-m", "tests.services.quantizer.gpu_checks", "cuda:0")
    checks = ("kernels", "calibration-kernels", "calibration", "fidelity")
    run_python("-m", "benchmarks.quantize_gpu", "--only", *(f"check-{each}" for each in checks))


@pytest.mark.slow
def test_the_kernels_compile_for_sm_90(tmp_path):
    built = run_python(
        "-m", "tests.services.quantizer.gpu_checks", "sm_90", TRITON_CACHE_DIR=str(tmp_path)
    )
    assert built.count("bytes of cubin") == 13


def with_dependencies(*names):
    found, waiting = {}, list(names)
    while waiting:
        each = metadata.distribution(waiting.pop())
        if each.name not in found:
            found[each.name] = each
            needs = map(Requirement, each.requires or ())
            waiting += (n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""}))
    return found.values()


@pytest.mark.slow
def test_one_command_runs_every_gpu_check_with_only_five_packages_installed(tmp_path):
    """`-S` hides this environment, and the folder holds only those five and their dependencies."""
    for each in with_dependencies("torch", "transformers", "triton", "numba", "safetensors"):
        for top in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
            # Typer brings pydantic, but only in its later releases.
            if not (top.startswith("pydantic") or (tmp_path / top).exists()):
                Path(tmp_path, top).symlink_to(each.locate_file(top))
    assert not [name for name in ("pytest", "xxhash", "msgspec") if (tmp_path / name).exists()]
    command = ("-S", "-m", "benchmarks.quantize_gpu", "--tiny", "--device", "cpu", "--threads", "1")
    printed = run_python(
        *command, PYTHONPATH=str(tmp_path), TRITON_INTERPRET="1", HF_HUB_OFFLINE="1"
    )
    print(printed)
    assert printed.count(": passed") == 7
