"""This module writes one shard: each block is read, quantized, hashed and stored in turn."""

import struct
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter

from xxhash import xxh3_128

from tiltyard_chassis.store import Upload
from tiltyard_quantizer.backends import Backend, Write
from tiltyard_quantizer.backends.cpu.backend import CpuBackend
from tiltyard_quantizer.inspection.headers import Tensor
from tiltyard_quantizer.planning.plan import Shard, Step, breaks_alignment
from tiltyard_quantizer.planning.profiles import Scheme
from tiltyard_quantizer.sources import ByteReader, Ranges
from tiltyard_quantizer.sources.parallel import open_in_parallel
from tiltyard_quantizer.writing.receipts import Receipt


def write_shard(
    shard: Shard,
    scheme: Scheme | None,
    source: Ranges,
    upload: Upload,
    backend: Backend | None,
    advance: Callable[[int], None],
    connections: int = 1,
) -> Receipt:
    """Uses the CPU if `backend` is None. `advance` gets each block's size, and may raise."""
    began, cpu = perf_counter(), CpuBackend()
    seconds = {"read": 0.0, "checksum": 0.0, "write": 0.0}
    output, errors = _ShardOutput(upload, seconds), {}
    output.append(memoryview(shard.header))
    for steps in shard.ranges:
        first, last = steps[0].tensor, steps[-1].tensor
        with open_in_parallel(source, first.file, first.start, last.stop, connections) as opened:
            timed = _TimedReader(opened, seconds, advance)
            for step, reader in _readers(steps, timed, backend):
                if scheme and step.quantizes:
                    error = _quantize(step, scheme, backend or cpu, reader, output)
                    errors[step.tensor.name.removesuffix(".weight")] = round(error, 6)
                else:
                    cpu.copy(step.tensor, reader, output.writer(step.outputs[0]))
    output.append_unaligned(shard.layout)
    seconds["quantize"] = perf_counter() - began - sum(seconds.values())
    checksum = output.checksum.hexdigest()
    return Receipt(size=shard.size, xxh3_128=checksum, relative_errors=errors, seconds=seconds)


def _readers(
    steps: Sequence[Step], reader: ByteReader, backend: Backend | None
) -> Iterator[tuple[Step, ByteReader]]:
    """Pairs each step with a reader of its tensor's rows. Only a transposed one needs numpy."""
    stored = None
    for step in steps:
        tensor = step.tensor
        if not tensor.transposed or (step.quantizes and backend and backend.reads_ahead):
            yield step, reader
            continue
        from tiltyard_quantizer.writing.transposing import TransposingReader

        if stored is None or stored.start != tensor.start:
            stored = TransposingReader(reader, tensor)
        yield step, stored.select(tensor)


def _quantize(
    step: Step, scheme: Scheme, backend: Backend, reader: ByteReader, output: "_ShardOutput"
) -> float:
    """Writes a step's outputs, and returns its relative error."""
    tensor, (values, scales, *shape) = step
    if values.transposed:
        from tiltyard_quantizer.writing.transposing import transposed_bytes

        rows = bytearray()
        result = backend.quantize(tensor, scheme, reader, rows.extend)
        output.writer(values)(transposed_bytes(rows, tensor.shape[0]))
    else:
        result = backend.quantize(tensor, scheme, reader, output.writer(values))
    # Some layouts repeat the scales.
    for _ in range(scales.size // result.scales.nbytes):
        output.writer(scales)(result.scales)
    for each in shape:
        output.writer(each)(memoryview(struct.pack("<2q", *tensor.shape)))
    return result.relative_error


class _TimedReader:
    def __init__(
        self, reader: ByteReader, seconds: dict[str, float], advance: Callable[[int], None]
    ) -> None:
        self._reader = reader
        self._seconds = seconds
        self._advance = advance

    def fill(self, buffer: memoryview) -> None:
        began = perf_counter()
        self._reader.fill(buffer)
        self._seconds["read"] += perf_counter() - began
        self._advance(len(buffer))


class _ShardOutput:
    def __init__(self, upload: Upload, seconds: dict[str, float]) -> None:
        self.checksum = xxh3_128()
        self._upload = upload
        self._seconds = seconds
        self._unaligned: dict[str, bytearray] = {}

    def writer(self, output: Tensor) -> Write:
        if breaks_alignment(output):
            return self._unaligned.setdefault(output.name, bytearray()).extend
        return self.append

    def append(self, data: memoryview) -> None:
        began = perf_counter()
        self.checksum.update(data)
        hashed = perf_counter()
        self._upload.write(data)
        self._seconds["checksum"] += hashed - began
        self._seconds["write"] += perf_counter() - hashed

    def append_unaligned(self, layout: Sequence[Tensor]) -> None:
        for output in filter(breaks_alignment, layout):
            self.append(memoryview(self._unaligned[output.name]))
