"""Runs calibration's GPU kernels against its CPU kernels, or only builds them."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tiltyard_quantizer.calibration import cpu_kernels, gpu_kernels


def check_calibration_kernels(device):
    """On `cpu` they run in Triton's interpreter. The two may break a near tie differently."""
    torch.manual_seed(0)
    reaches = -7 - torch.arange(8) / 3
    for width in (32, 128):
        groups, importance = torch.randn(9, 3, width), torch.rand(3, width)
        groups[2, 1] = 0
        arguments = (groups, importance, reaches)
        found = gpu_kernels.search_scales(*(each.to(device) for each in arguments), 7).cpu()
        assert found.isclose(cpu_kernels.search_scales(*arguments, 7)).float().mean() > 0.95
    for columns, high in ((64, 7), (37, 127)):
        weights, shares = torch.randn(columns, 45), torch.randn(columns, columns) / 10
        steps, results = (torch.rand(columns, 45) + 1) * 2 / high * weights.flip(0).sign(), []
        for kernels, where in ((cpu_kernels, "cpu"), (gpu_kernels, device)):
            targets = (weights + 0.01).to(where)
            values = torch.zeros_like(targets, dtype=torch.int8)
            given = (each.to(where) for each in (weights, steps, shares))
            kernels.round_block(targets, *given, values, high)
            assert torch.allclose(targets.cpu(), weights - values.cpu() * steps, atol=1e-5)
            results.append(values.cpu())
        assert (results[0] == results[1]).all(0).float().mean() > 0.9


def build_calibration_kernels(capability):
    search = dict.fromkeys(("groups", "importance", "reaches", "scales"), "*fp32")
    search |= {"count": "i32", "per_row": "i32"}
    rounding = dict.fromkeys(("targets", "weights", "steps", "feedback"), "*fp32")
    rounding |= {"values": "*i8", "rows": "i32"}
    searched = {"REACHES": 32, "WIDTH": 128, "GROUPS": gpu_kernels.SEARCHED_GROUPS, "HIGH": 7}
    rounded = {"COLUMNS": 64, "PADDED": 64, "ROWS": gpu_kernels.ROUNDED_ROWS, "HIGH": 7}
    for kernel, signature, constants in (
        (gpu_kernels.search_kernel, search, searched),
        (gpu_kernels.round_kernel, rounding, rounded),
    ):
        source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
        built = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        print(kernel.__name__, len(built.asm["cubin"]), "bytes of cubin")
