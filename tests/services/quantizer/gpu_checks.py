"""Runs the GPU kernels, or only builds them. The argument is `cpu`, `cuda:N` or `sm_NN`."""

import re
import sys
import tempfile
from itertools import product
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.services.quantizer.backend_contract import (
    AS_IN_0_1_0,
    SCHEMES,
    assert_matches_reference,
    assert_refuses,
    every_value,
    weights,
)
from tests.services.quantizer.gpu_calibration_checks import build_calibration_kernels
from tests.services.quantizer.reference import DTYPES
from tiltyard_quantizer.backends.gpu import backend as gpu_backend
from tiltyard_quantizer.backends.gpu.kernels import MAX_GROUP_SIZE, launch_for, quantize_kernel
from tiltyard_quantizer.inspection.checkpoint import inspect
from tiltyard_quantizer.planning.plan import make_plan
from tiltyard_quantizer.planning.profiles import Scheme
from tiltyard_quantizer.sources.folder import FolderSource


def check_backend(device):
    # Small blocks, so that the ring of slots goes round.
    backend = gpu_backend.GpuBackend(device, block_bytes=2**15)
    for dtype, scheme in product(DTYPES.values(), SCHEMES):
        assert_matches_reference(backend, every_value(dtype), scheme)
        assert_matches_reference(backend, weights(77, 896, dtype), scheme)
        for value in (float("nan"), float("inf"), -float("inf")):
            assert_refuses(backend, value, dtype, scheme)
    for columns, scheme in [
        *product((1, 37, 13824, MAX_GROUP_SIZE + 1), SCHEMES[:2]),
        (576, Scheme("int4", 64)),
        (96, Scheme("int4", 32)),
        *product([256], AS_IN_0_1_0),
    ]:
        assert_matches_reference(backend, weights(5, columns, torch.bfloat16), scheme)


def check_artifacts(device, folder):
    """Unlike the other checks, this needs Tiltyard's own dependencies."""
    from tests.support.engines import save_tiny_llama
    from tiltyard_quantizer.writing.artifact import RunOptions
    from tiltyard_quantizer.writing.destination import quantize_into

    backend = gpu_backend.GpuBackend(device)
    asked = []
    gpu_backend.GpuBackend = lambda name: asked.append(name) or backend
    checkpoint = inspect(FolderSource(save_tiny_llama(folder / "source")))
    for profile in ("w8a8", "fp8", "w4a16"):
        plan = make_plan(checkpoint, profile)
        on_cpu = quantize_into(plan, folder / f"cpu-{profile}", RunOptions(device="cpu"))
        on_gpu = quantize_into(plan, folder / f"gpu-{profile}", RunOptions(device="cuda:0"))
        assert (on_gpu["files"], on_gpu["device"]) == (on_cpu["files"], "cuda:0")
    assert asked == ["cuda:0"] * 3


def build(capability):
    wide = [("BF16", scheme, 13824) for scheme in SCHEMES[:2]]
    for dtype, scheme, columns in [*product(DTYPES, SCHEMES, [5120]), *wide]:
        launch, bits = launch_for(dtype, scheme, columns), "*i32" if dtype == "F32" else "*i16"
        signature = {"source": bits, "values": "*i8", "scales": bits, "sums": "*fp64"}
        signature |= {"groups": "i32", **dict.fromkeys(launch.constants, "constexpr")}
        aligned = {(position,): [["tt.divisibility", 16]] for position in range(4)}
        kernel = triton.compile(
            ASTSource(quantize_kernel, signature, launch.constants, aligned),
            target=GPUTarget("cuda", capability, 32),
            options={"num_warps": launch.warps, "enable_fp_fusion": False},
        )
        ptx = kernel.asm["ptx"]
        assert f".target sm_{capability}" in ptx
        assert "ld.global.v4" in ptx, "the weights are not loaded 16 bytes at a time"
        assert not re.search(r"(div|rcp)\.(full|approx)", ptx), "a division is not exact"
        print(dtype, scheme, columns, len(kernel.asm["cubin"]), "bytes of cubin")


if __name__ == "__main__":
    if sys.argv[1].startswith("sm_"):
        build(int(sys.argv[1][3:]))
        build_calibration_kernels(int(sys.argv[1][3:]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            check_artifacts(sys.argv[1], Path(scratch))
        print("all match")
