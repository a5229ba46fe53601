"""Every GPU check and benchmark of the quantizer: `python -m benchmarks.quantize_gpu`.

It needs a checkout, torch, transformers, Triton, numba and safetensors, and no network. The checks
compare the GPU's results with the CPU's. The benchmarks take a synthetic 13B from host memory
through the GPU and back, with no disk, and need about 50 GB of host memory.
"""

# ruff: noqa: E402

import argparse
import sys
import time
import traceback
from functools import cache
from math import inf
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "chassis"), str(ROOT / "services/quantizer")]

import torch

from benchmarks.llama_files import LLAMA_13B
from benchmarks.memory_model import Cursor, MemoryModel
from tests.services.quantizer import gpu_checks, gpu_model_checks, reference
from tests.services.quantizer.gpu_calibration_checks import check_calibration_kernels
from tiltyard_quantizer import calibration, fidelity
from tiltyard_quantizer.backends.gpu.backend import GpuBackend
from tiltyard_quantizer.fidelity.forward import predict
from tiltyard_quantizer.fidelity.weights import Weights
from tiltyard_quantizer.inspection.headers import Tensor
from tiltyard_quantizer.planning.profiles import CALIBRATED_PROFILES, Scheme
from tiltyard_quantizer.threads import in_threads, usable_cores

TARGET_SECONDS = 5
SCHEMES = {"w8a8": Scheme("int8"), "fp8": Scheme("fp8"), "w4a16": Scheme("int4", 128)}
TINY = {"hidden": 128, "inner": 128, "layers": 1, "heads": 2, "kv_heads": 1}
SMALL = {"hidden": 512, "inner": 1408, "layers": 4, "heads": 8, "kv_heads": 4}
TINY_TOKENS = 512


def ways(device, scheme):
    backend = GpuBackend(device)

    def triton(job):
        tensor = Tensor(job.name, "BF16", tuple(job.weight.shape))
        backend.quantize(tensor, scheme, Cursor(job.weight), Cursor(job.output).write)

    def plain_torch(job):
        values, scales, _ = reference.quantize(job.weight.to(device), scheme)
        job.output[: values.nbytes].copy_(values.view(-1).view(torch.uint8))
        scales.cpu()

    def bare_copy(job):
        size = job.weight.numel() * scheme.bits // 8
        job.output[:size].copy_(job.weight.to(device).view(-1).view(torch.uint8)[:size])

    return {"Triton backend": triton, "plain torch": plain_torch, "bare copy": bare_copy}


def time_plain(model, device, threads, target):
    jobs = [
        SimpleNamespace(name=name, weight=weight, output=torch.ones(size, dtype=torch.uint8))
        for name, weight in model.weights.items()
        for size in [weight.numel() if "_proj" in name else weight.nbytes]
    ]
    slowest = 0
    for profile, scheme in SCHEMES.items():
        for name, way in ways(device, scheme).items():

            def carry(job, way=way):
                if "_proj" in job.name:
                    way(job)
                else:
                    job.output.copy_(job.weight.view(-1).view(torch.uint8))

            in_threads(carry, jobs[:9], threads)
            began = time.perf_counter()
            in_threads(carry, jobs, threads)
            print(f"{profile:7}{name:15}{(took := time.perf_counter() - began):7.2f} s", flush=True)
            if name == "Triton backend":
                slowest, job = max(slowest, took), jobs[2]
                expected = reference.raw(reference.quantize(job.weight, scheme)[0])
                assert reference.raw(job.output[: len(expected)]) == expected
    assert slowest <= target, f"the slowest profile took over {target} s"


def time_calibrated(model, device, tokens):
    for profile in CALIBRATED_PROFILES:
        began = time.perf_counter()
        for _ in model.calibrated(profile, device, tokens):
            pass
        report(f"{profile}, {tokens:,} tokens", began, device)


def time_fidelity(model, device, tokens):
    began, weights = time.perf_counter(), Weights(model, model.config, model.checkpoint.tensors)
    predict(weights, model.sequences(tokens, seed=1), device, warn=print)
    report(f"the fidelity reference, {tokens:,} tokens", began, device)


def report(what, began, device):
    memory = ""
    if device != "cpu":
        memory = f", {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB of GPU memory"
        torch.cuda.reset_peak_memory_stats(device)
    print(f"{what}: {time.perf_counter() - began:.2f} s{memory}", flush=True)


def parts(device, threads, tiny):
    small = cache(lambda: MemoryModel(TINY if tiny else SMALL, 256 if tiny else 8192, device))
    large = small if tiny else cache(lambda: MemoryModel(LLAMA_13B, 32_000, device))

    def tokens(usual):
        return TINY_TOKENS if tiny else usual

    return {
        "check-kernels": lambda: gpu_checks.check_backend(device),
        "check-calibration-kernels": lambda: check_calibration_kernels(device),
        "check-calibration": lambda: gpu_model_checks.check_calibration(
            small(), device, tokens(8192)
        ),
        "check-fidelity": lambda: gpu_model_checks.check_fidelity(small(), device),
        "time-plain": lambda: time_plain(large(), device, threads, inf if tiny else TARGET_SECONDS),
        "time-calibrated": lambda: time_calibrated(
            large(), device, tokens(calibration.DEFAULT_TOKENS)
        ),
        "time-fidelity": lambda: time_fidelity(large(), device, tokens(fidelity.DEFAULT_TOKENS)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cpu needs TRITON_INTERPRET=1")
    parser.add_argument("--threads", type=int, default=min(usable_cores(), 16))
    parser.add_argument("--tiny", action="store_true", help="a toy, to try it in the interpreter")
    parser.add_argument("--only", nargs="+", choices=parts("cpu", 1, True))
    arguments = parser.parse_args()
    device, failed = arguments.device, []
    if device != "cpu":
        if not torch.cuda.is_available():
            sys.exit("This needs a CUDA GPU. To try it: TRITON_INTERPRET=1, --device cpu --tiny.")
        torch.cuda.set_device(device)
    print("On", "the CPU" if device == "cpu" else torch.cuda.get_device_name(device))
    for name, part in parts(device, arguments.threads, arguments.tiny).items():
        if name in (arguments.only or [name]):
            # Time on a GPU is dear, so one failure does not stop the rest.
            try:
                part()
            except Exception:
                traceback.print_exc()
                failed.append(name)
            print(f"{name}: {'FAILED' if name in failed else 'passed'}", flush=True)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
