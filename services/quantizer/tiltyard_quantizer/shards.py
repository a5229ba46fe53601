"""Writes one shard: each block is read, quantized, hashed and stored before the next."""

import struct
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TypedDict

from xxhash import xxh3_128

from tiltyard_chassis.store import Upload
from tiltyard_quantizer.cpu.lane import CpuLane
from tiltyard_quantizer.headers import Tensor
from tiltyard_quantizer.lanes import Lane, Write
from tiltyard_quantizer.plan import Shard, breaks_alignment
from tiltyard_quantizer.profiles import Scheme
from tiltyard_quantizer.sources import Reader, Source


class Receipt(TypedDict):
    """What the manifest needs to know of a finished shard."""

    size: int
    xxh3_128: str
    relative_errors: dict[str, float]
    seconds: dict[str, float]


def write_shard(
    shard: Shard,
    scheme: Scheme | None,
    source: Source,
    upload: Upload,
    lane: Lane | None,
    advance: Callable[[int], None],
) -> Receipt:
    """With no lane it quantizes on the CPU. `advance` hears of each block read, and may raise."""
    began, cpu = perf_counter(), CpuLane()
    seconds = {"read": 0.0, "checksum": 0.0, "write": 0.0}
    output, errors = _Output(upload, seconds), {}
    output.append(memoryview(shard.header))
    for run in shard.runs:
        first, last = run[0].tensor, run[-1].tensor
        with source.open(first.file, first.start, last.stop) as opened:
            reader = _WatchedReader(opened, seconds, advance)
            for step in run:
                tensor, (values, *others) = step
                if not (scheme and step.quantizes):
                    cpu.copy(tensor, reader, output.writer(values))
                    continue
                rounded = (lane or cpu).quantize(tensor, scheme, reader, output.writer(values))
                shape = memoryview(struct.pack("<2q", *tensor.shape))
                for other, data in zip(others, (rounded.scales, shape), strict=False):
                    output.writer(other)(data)
                errors[tensor.name.removesuffix(".weight")] = round(rounded.relative_error, 6)
    output.append_held(shard.layout)
    seconds["quantize"] = perf_counter() - began - sum(seconds.values())
    checksum = output.checksum.hexdigest()
    return Receipt(size=shard.size, xxh3_128=checksum, relative_errors=errors, seconds=seconds)


class _WatchedReader:
    def __init__(
        self, reader: Reader, seconds: dict[str, float], advance: Callable[[int], None]
    ) -> None:
        self._reader = reader
        self._seconds = seconds
        self._advance = advance

    def fill(self, buffer: memoryview) -> None:
        began = perf_counter()
        self._reader.fill(buffer)
        self._seconds["read"] += perf_counter() - began
        self._advance(len(buffer))


class _Output:
    def __init__(self, upload: Upload, seconds: dict[str, float]) -> None:
        self.checksum = xxh3_128()
        self._upload = upload
        self._seconds = seconds
        self._held: dict[str, bytearray] = {}

    def writer(self, output: Tensor) -> Write:
        if breaks_alignment(output):
            return self._held.setdefault(output.name, bytearray()).extend
        return self.append

    def append(self, data: memoryview) -> None:
        began = perf_counter()
        self.checksum.update(data)
        hashed = perf_counter()
        self._upload.write(data)
        self._seconds["checksum"] += hashed - began
        self._seconds["write"] += perf_counter() - hashed

    def append_held(self, layout: Sequence[Tensor]) -> None:
        for output in filter(breaks_alignment, layout):
            self.append(memoryview(self._held[output.name]))
