"""What every backend must do, as functions that the CPU's tests and the GPU's both call."""

import io
from math import isclose

import torch

from tests.services.quantizer import reference
from tiltyard_chassis.errors import BadInputError
from tiltyard_quantizer.inspection.headers import Tensor
from tiltyard_quantizer.planning.profiles import Scheme

SCHEMES = [Scheme("int8"), Scheme("fp8"), Scheme("int4", 128)]
AS_IN_0_1_0 = [scheme._replace(absmax_scales=True) for scheme in SCHEMES[1:]]


class BytesReader(io.BytesIO):
    def fill(self, buffer):
        assert self.readinto(buffer) == len(buffer)


def through(backend, weight, scheme):
    tensor = Tensor("layer.weight", reference.NAMES[weight.dtype], tuple(weight.shape), "a-file")
    written = io.BytesIO()
    rounded = backend.quantize(tensor, scheme, BytesReader(reference.raw(weight)), written.write)
    return written.getvalue(), rounded


def assert_matches_reference(backend, weight, scheme):
    values, scales, error = reference.quantize(weight, scheme)
    written, rounded = through(backend, weight, scheme)
    assert bytes(rounded.scales) == reference.raw(scales)
    assert written == reference.raw(values)
    assert isclose(rounded.relative_error, error.item(), rel_tol=1e-3, abs_tol=1e-7)


def assert_refuses(backend, value, dtype, scheme):
    weight = weights(9, 256, dtype)
    weight[-1, -1] = value
    said = ""
    try:  # A GPU machine may have no pytest.
        through(backend, weight, scheme)
    except BadInputError as error:
        said = error.cause
    assert "layer.weight in a-file holds NaN or infinite" in said


def weights(rows, columns, dtype, seed=0):
    """Rows of very different sizes, the first all zeros."""
    random = torch.Generator().manual_seed(seed)
    weight = torch.randn(rows, columns, generator=random)
    weight *= 10 ** (torch.rand(rows, 1, generator=random) * 6 - 6)
    weight[0] = 0
    return weight.to(dtype)


def every_value(dtype):
    """Each finite 16-bit pattern twice: among its neighbours, and shuffled within a few octaves."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16)
    values = values.view(torch.float16 if dtype == torch.float16 else torch.bfloat16).to(dtype)
    values = values.nan_to_num(0, 0, 0).view(-1, 2048)
    order = torch.randperm(2048, generator=torch.Generator().manual_seed(0))
    return torch.cat([values, values[:, order]]).view(-1, 256)
