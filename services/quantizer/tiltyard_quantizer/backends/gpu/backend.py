"""The GPU backend streams tensors through the Triton kernel.

Each thread has a ring of slots, and each slot its own pinned buffers and CUDA stream. While one
block is read into its slot, the one before is copied up and quantized, and the one before that is
copied down.
"""

import math
import threading
from collections import deque
from itertools import cycle

import torch

from tiltyard_quantizer.backends import QuantizeResult, Write, not_finite_error, out_of_memory_error
from tiltyard_quantizer.backends.gpu.kernels import MAX_GROUP_SIZE, launch_for, quantize_kernel
from tiltyard_quantizer.inspection.headers import ITEM_BYTES, Tensor
from tiltyard_quantizer.planning.profiles import Scheme
from tiltyard_quantizer.sources import ByteReader

BLOCK_BYTES = 2**23
SLOTS = 3

_BITS = {2: torch.int16, 4: torch.int32}
# The first launch for a width compiles it, which need not happen in every thread.
_launching = threading.Lock()


class GpuBackend:
    """This backend is thread-safe. On the device `cpu` it needs TRITON_INTERPRET=1."""

    reads_ahead = False

    def __init__(self, device: str, block_bytes: int = BLOCK_BYTES) -> None:
        self._device = torch.device(device)
        self._block_bytes = block_bytes
        self._local = threading.local()

    def quantize(
        self, tensor: Tensor, scheme: Scheme, reader: ByteReader, write: Write
    ) -> QuantizeResult:
        rows, columns = tensor.shape
        if (scheme.group_size or columns) > MAX_GROUP_SIZE:
            from tiltyard_quantizer.backends.cpu.backend import CpuBackend

            return CpuBackend().quantize(tensor, scheme, reader, write)
        if not hasattr(self._local, "slots"):
            self._local.slots = [_Slot(self._device) for _ in range(SLOTS)]
        rows_per_block = max(1, self._block_bytes // (tensor.size // rows))
        scales, totals = bytearray(), [0.0, 0.0]
        in_flight: deque[_Slot] = deque()

        def finish_oldest() -> None:
            values, block_scales, error, norm = in_flight.popleft().finish()
            if not math.isfinite(norm):
                raise not_finite_error(tensor)
            write(values)
            scales.extend(block_scales)
            totals[:] = totals[0] + error, totals[1] + norm

        try:
            for row, slot in zip(range(0, rows, rows_per_block), cycle(self._local.slots)):
                if len(in_flight) == SLOTS:
                    finish_oldest()
                block = tensor._replace(shape=(min(rows_per_block, rows - row), columns))
                slot.start(block, scheme, reader)
                in_flight.append(slot)
            while in_flight:
                finish_oldest()
        except torch.OutOfMemoryError:
            raise out_of_memory_error(self._device) from None
        finally:
            for slot in in_flight:
                slot.finish()
        return QuantizeResult(memoryview(scales), *totals)


class _Slot:
    """A slot has a host and a device buffer, each laid out as source, sums, values, scales."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._host = torch.empty(0, dtype=torch.uint8)
        self._device = torch.empty(0, dtype=torch.uint8, device=device)
        self._results: list[slice] = []

    def start(self, block: Tensor, scheme: Scheme, reader: ByteReader) -> None:
        launch, item = launch_for(block.dtype, scheme, block.shape[1]), ITEM_BYTES[block.dtype]
        groups = block.elements // launch.constants["WIDTH"]
        programs = launch.programs(groups)
        source, sums, values, scales = _aligned_slices(
            block.size, 16 * programs, block.elements * scheme.bits // 8, groups * item
        )
        self._results = [sums, values, scales]
        if scales.stop > len(self._host):
            size = 1 << scales.stop.bit_length()  # torch rounds pinned memory up anyway.
            self._host = torch.empty(size, dtype=torch.uint8, pin_memory=self._stream is not None)
            self._device = torch.empty_like(self._host, device=self._device.device)
        host, device, results = self._host, self._device, slice(sums.start, scales.stop)

        reader.fill(host[source].numpy().data)
        with torch.cuda.stream(self._stream):
            device[source].copy_(host[source], non_blocking=True)
            with _launching:
                quantize_kernel[(programs,)](
                    device[source].view(_BITS[item]),
                    device[values].view(torch.int8),
                    device[scales].view(_BITS[item]),
                    device[sums].view(torch.float64),
                    groups,
                    **launch.constants,
                    num_warps=launch.warps,
                    enable_fp_fusion=False,  # A fused multiply-add would round unlike the CPU.
                )
            host[results].copy_(device[results], non_blocking=True)

    def finish(self) -> tuple[memoryview, memoryview, float, float]:
        """Returns the values, scales and two sums. The views are valid until the next start."""
        if self._stream is not None:
            self._stream.synchronize()
        sums, values, scales = (self._host[part].numpy() for part in self._results)
        error, norm = sums.view("<f8").reshape(-1, 2).sum(0).tolist()
        return values.data, scales.data, error, norm


def _aligned_slices(*sizes: int) -> list[slice]:
    """Returns consecutive slices of these sizes, each aligned for the widest loads."""
    parts, start = [], 0
    for size in sizes:
        parts.append(slice(start, start + size))
        start += size + -size % 256
    return parts
