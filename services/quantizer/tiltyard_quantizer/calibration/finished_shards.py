"""A resumed job reads back its finished shards, so that it need not calibrate them again."""

from collections.abc import Sequence
from functools import lru_cache

from tiltyard_chassis.errors import TransientError
from tiltyard_chassis.store import Store
from tiltyard_quantizer.inspection.headers import Tensor
from tiltyard_quantizer.planning.plan import Shard


class FinishedShards:
    def __init__(self, store: Store, folder: str, finished: Sequence[Shard]) -> None:
        self._read_file = lru_cache(1)(lambda file: store.read(f"{folder}/{file}"))
        self._outputs: dict[str, Tensor] = {}
        for shard in finished:
            start = len(shard.header)
            for output in shard.layout:
                self._outputs[output.name] = output._replace(file=shard.file, start=start)
                start += output.size

    def __contains__(self, output: Tensor) -> bool:
        return output.name in self._outputs

    def read(self, output: Tensor) -> bytearray:
        stored = self._outputs[output.name]
        if (data := self._read_file(stored.file)) is None:
            raise TransientError(f"{stored.file} is no longer in the store.", "Try again.")
        return bytearray(memoryview(data)[stored.start : stored.stop])
