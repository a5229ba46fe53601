"""Reads back what an earlier start of the job wrote, so that it need not be calibrated again."""

from collections.abc import Sequence
from functools import lru_cache

from tiltyard_chassis.errors import TransientError
from tiltyard_chassis.store import Store
from tiltyard_quantizer.headers import Tensor
from tiltyard_quantizer.plan import Shard


class StoredWeights:
    def __init__(self, store: Store, folder: str, finished: Sequence[Shard]) -> None:
        self._read_file = lru_cache(1)(lambda file: store.read(f"{folder}/{file}"))
        self._places: dict[str, Tensor] = {}
        for shard in finished:
            start = len(shard.header)
            for output in shard.layout:
                self._places[output.name] = output._replace(file=shard.file, start=start)
                start += output.size

    def __contains__(self, output: Tensor) -> bool:
        return output.name in self._places

    def read(self, output: Tensor) -> bytearray:
        place = self._places[output.name]
        if (data := self._read_file(place.file)) is None:
            raise TransientError(f"{place.file} has gone from the store.", "Try again.")
        return bytearray(memoryview(data)[place.start : place.stop])
