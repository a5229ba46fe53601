"""This module reads tensors that lie side by side in a file with one request.

On the Hub, each request costs a redirect and two TLS handshakes, and counts against a rate limit.
"""

from collections.abc import Iterable
from contextlib import ExitStack

from tiltyard_quantizer.inspection.headers import Tensor
from tiltyard_quantizer.sources import ByteReader, Ranges


class RunReader(ExitStack):
    """The tensors may be read in any order, or skipped. Their file's order is the fastest."""

    _reader: ByteReader

    def __init__(self, source: Ranges, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self._source = source
        self._file, self._position, self._stop = "", 0, 0
        self._run_stops: dict[tuple[str, int], int] = {}
        for each in sorted(tensors, key=lambda each: (each.start, each.stop), reverse=True):
            stop = self._run_stops.get((each.file, each.stop), each.stop)
            self._run_stops.setdefault((each.file, each.start), stop)

    def at(self, tensor: Tensor) -> ByteReader:
        """Returns a reader that is at the tensor's first byte."""
        place = (tensor.file, tensor.start)
        if place != (self._file, self._position) or tensor.stop > self._stop:
            self.close()
            self._file, self._position = place
            self._stop = self._run_stops[place]
            self._reader = self.enter_context(self._source.open(*place, self._stop))
        return self

    def fill(self, buffer: memoryview) -> None:
        self._reader.fill(buffer)
        self._position += buffer.nbytes
