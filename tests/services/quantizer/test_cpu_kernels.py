import pickle
import subprocess
import sys

import pytest
import torch
from compressed_tensors.compressors.pack_quantized import unpack_from_int32
from hypothesis import given, settings
from hypothesis import strategies as st
from llvmlite.binding import get_host_cpu_features

from tests.services.quantizer import reference
from tests.services.quantizer.backend_contract import (
    AS_IN_0_1_0,
    SCHEMES,
    assert_matches_reference,
    assert_refuses,
    every_value,
    through,
    weights,
)
from tiltyard_quantizer.backends.cpu.backend import BLOCK_BYTES, CpuBackend
from tiltyard_quantizer.backends.cpu.kernel_cache import portable_targets
from tiltyard_quantizer.backends.cpu.prebuild import KERNELS, prebuild
from tiltyard_quantizer.inspection.headers import Tensor
from tiltyard_quantizer.planning.profiles import GROUP_SIZES, Scheme

every_kernel = pytest.mark.parametrize(
    ("dtype", "scheme"), [(d, s) for d in reference.DTYPES.values() for s in SCHEMES], ids=str
)


@every_kernel
def test_every_16_bit_value_rounds_as_in_torch(dtype, scheme):
    assert_matches_reference(CpuBackend(), every_value(dtype), scheme)


@every_kernel
def test_a_matrix_of_several_blocks_matches_torch(dtype, scheme):
    assert_matches_reference(CpuBackend(), weights(1500, 896, dtype), scheme)


@every_kernel
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_weight_that_is_not_finite_is_refused_by_name(dtype, scheme, value):
    assert_refuses(CpuBackend(), value, dtype, scheme)


@settings(max_examples=60)
@given(st.integers(1, 9), st.integers(1, 300), st.sampled_from(SCHEMES[:2]), st.integers(0, 99))
def test_8_bits_take_any_width(rows, columns, scheme, seed):
    assert_matches_reference(CpuBackend(), weights(rows, columns, torch.bfloat16, seed), scheme)


@pytest.mark.parametrize("size", GROUP_SIZES)
def test_each_group_size_packs_as_compressed_tensors_unpacks(size):
    weight, scheme = weights(20, size * 3, torch.bfloat16), Scheme("int4", size)
    assert_matches_reference(CpuBackend(), weight, scheme)
    written, rounded = through(CpuBackend(), weight, scheme)
    packed = torch.frombuffer(bytearray(written), dtype=torch.int32).view(20, -1)
    scales = torch.frombuffer(bytearray(rounded.scales), dtype=torch.bfloat16).view(20, 3)
    restored = reference.dequantize(unpack_from_int32(packed, 4, weight.shape), scales)
    error = (restored - weight.float()).norm() / weight.float().norm()
    assert rounded.relative_error == pytest.approx(error.item(), rel=1e-4)
    assert error < 0.13


@pytest.mark.parametrize(("scheme", "within"), [(SCHEMES[1], 2**-8), (SCHEMES[2], 0)], ids=str)
def test_a_groups_largest_weight_is_kept(scheme, within):
    weight = weights(200, 128, torch.bfloat16)[1:]
    restored = reference.dequantize(*reference.quantize(weight, scheme)[:2])
    errors = (restored / weight - 1).abs().where(weight.abs() == weight.abs().amax(1, True), 1)
    assert errors.amin(1).max() <= within


def test_the_search_for_fp8_scales_cuts_the_error_of_a_rows_large_weights():
    weight = torch.randn(300, 576, generator=torch.Generator().manual_seed(0))
    weight[:, ::100] *= 20

    def error(scheme):
        return through(CpuBackend(), weight.bfloat16(), scheme)[1].squared_error

    assert error(SCHEMES[1]) < 0.7 * error(AS_IN_0_1_0[0])


def test_a_row_may_be_longer_than_a_block():
    assert_matches_reference(CpuBackend(), weights(3, BLOCK_BYTES, torch.bfloat16), SCHEMES[0])


@every_kernel
def test_zeros_get_a_scale_that_a_loader_can_divide_by(dtype, scheme):
    _, rounded = through(CpuBackend(), torch.zeros(2, 128, dtype=dtype), scheme)
    assert (torch.frombuffer(bytearray(rounded.scales), dtype=dtype) > 0).all()
    assert rounded.relative_error == 0


def compiles(monkeypatch, cache):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    code = (
        "import sys; from tiltyard_quantizer.backends.cpu.kernel_cache import kernel;"
        "assert kernel('BF16', None)(b'\\xc0\\x7f', 1) == 0; print('numba' in sys.modules)"
    )
    return subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"


def test_a_kernel_is_compiled_once_and_again_if_its_file_is_damaged(monkeypatch, tmp_path):
    assert compiles(monkeypatch, tmp_path)
    assert not compiles(monkeypatch, tmp_path)
    (cached,) = tmp_path.rglob("*.o")
    cached.write_bytes(cached.read_bytes()[:-100])
    assert compiles(monkeypatch, tmp_path)


def test_kernels_run_where_no_cache_can_be_written(monkeypatch, tmp_path):
    (tmp_path / "a-file").touch()
    assert compiles(monkeypatch, tmp_path / "a-file")


_FROM_THE_IMAGE = """
import pickle, sys
from pathlib import Path
from tiltyard_quantizer.backends.cpu import kernel_cache
from tiltyard_quantizer.backends.cpu.backend import CpuBackend
from tiltyard_quantizer.backends.checked import _output
folder, target, cases = pickle.load(sys.stdin.buffer)
kernel_cache.PREBUILT, kernel_cache.portable_targets = folder, lambda: [target]
outputs = [_output(CpuBackend(), block, s, memoryview(data)) for block, s, data in cases]
pickle.dump((outputs, "numba" in sys.modules), sys.stdout.buffer)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernels",
    [(("BF16", SCHEMES[1]),), pytest.param(KERNELS, marks=pytest.mark.soak)],
    ids=["one", "all"],
)
def test_an_images_kernels_need_no_compiler_and_round_as_in_torch(monkeypatch, tmp_path, kernels):
    prebuild(tmp_path / "image", kernels)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    cases, expected = [], []
    for dtype, scheme in (kernel for kernel in kernels if kernel[1]):
        weight = every_value(reference.DTYPES[dtype])
        cases.append((Tensor("w", dtype, tuple(weight.shape)), scheme, reference.raw(weight)))
        expected.append(b"".join(map(reference.raw, reference.quantize(weight, scheme)[:2])))
    has = set(get_host_cpu_features().flatten().split(","))
    for target in portable_targets():
        given = pickle.dumps((tmp_path / "image", target, cases))
        printed = subprocess.check_output([sys.executable, "-c", _FROM_THE_IMAGE], input=given)
        lacks_a_feature = not has.issuperset(target.features.split(","))
        assert pickle.loads(printed) == (expected, lacks_a_feature), target.cpu
