"""Streams tensors through the CPU kernels, in blocks that stay in the core's cache."""

import ctypes
from mmap import mmap

from tiltyard_quantizer.cpu.machine_code import kernel
from tiltyard_quantizer.headers import FLOATS, ITEM_BYTES, Tensor
from tiltyard_quantizer.lanes import Rounded, Write, not_finite
from tiltyard_quantizer.profiles import Scheme
from tiltyard_quantizer.sources import Reader

BLOCK_BYTES = 2**20


class CpuLane:
    def __init__(self) -> None:
        self._block = _Buffer(BLOCK_BYTES)
        self._values = _Buffer(BLOCK_BYTES)

    def quantize(self, tensor: Tensor, scheme: Scheme, reader: Reader, write: Write) -> Rounded:
        (rows, columns), item = tensor.shape, ITEM_BYTES[tensor.dtype]
        row_bytes, value_bytes = columns * item, columns * scheme.bits // 8
        scale_bytes = columns // (scheme.group_size or columns) * item
        if row_bytes > len(self._block.view):
            self._block, self._values = _Buffer(row_bytes), _Buffer(row_bytes)
        block, values, scales = self._block, self._values, _Buffer(rows * scale_bytes)
        run, sums = kernel(tensor.dtype, scheme), (ctypes.c_double * 2)()
        at_once = len(block.view) // row_bytes
        for row in range(0, rows, at_once):
            count = min(at_once, rows - row)
            reader.fill(block.view[: count * row_bytes])
            scales_at = scales.address + row * scale_bytes
            if not run(block.address, count, columns, values.address, scales_at, sums):
                raise not_finite(tensor)
            write(values.view[: count * value_bytes])
        return Rounded(scales.view, sums[0], sums[1])

    def copy(self, tensor: Tensor, reader: Reader, write: Write) -> None:
        # A lone number may be a mask or a bound, which is rightly infinite.
        finite = kernel(tensor.dtype, None) if tensor.dtype in FLOATS and tensor.shape else None
        for start in range(0, tensor.size, BLOCK_BYTES):
            block = self._block.view[: min(BLOCK_BYTES, tensor.size - start)]
            reader.fill(block)
            if finite and not finite(self._block.address, len(block) // ITEM_BYTES[tensor.dtype]):
                raise not_finite(tensor)
            write(block)


class _Buffer:
    """Memory that starts on a page, as Python and as a kernel see it."""

    def __init__(self, size: int) -> None:
        self.view = memoryview(mmap(-1, size))
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.view))
