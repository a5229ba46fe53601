"""A lane is one thread's means of quantizing: its buffers, and kernels on some device."""

from collections.abc import Callable
from math import sqrt
from typing import NamedTuple, Protocol

from tiltyard_chassis.errors import BadInputError, PermanentError
from tiltyard_quantizer.headers import Tensor
from tiltyard_quantizer.profiles import Scheme
from tiltyard_quantizer.sources import Reader

Write = Callable[[memoryview], None]


class Rounded(NamedTuple):
    scales: memoryview
    squared_error: float
    squared_norm: float

    @property
    def relative_error(self) -> float:
        return sqrt(self.squared_error / self.squared_norm) if self.squared_norm else 0.0


class Lane(Protocol):
    def quantize(self, tensor: Tensor, scheme: Scheme, reader: Reader, write: Write) -> Rounded:
        """Read the matrix and write its quantized values, in order. Raises `not_finite`."""


def not_finite(tensor: Tensor) -> BadInputError:
    return BadInputError(
        f"{tensor.name} in {tensor.file} holds NaN or infinite weights.",
        "Training diverged, or a conversion to fp16 overflowed. Use an earlier checkpoint, "
        "or export this one in bf16.",
    )


def out_of_memory(device: object) -> PermanentError:
    return PermanentError(
        f"{device} ran out of memory.", "Stop what else runs on it, or quantize on the device cpu."
    )
