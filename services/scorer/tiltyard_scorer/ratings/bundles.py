"""Makes all that Faust fetches from a partition at once a single event of its stream.

Faust spends ten times as long on an event as the tally does on a vote.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import msgspec
from faust.transport.drivers import aiokafka
from faust.transport.utils import DefaultSchedulingStrategy

from tiltyard_chassis.bus import Message, Partition

_BUNDLE = msgspec.msgpack.Decoder(list[tuple[int, bytes | None, bytes | None, int | None]])


class Bundling(DefaultSchedulingStrategy):  # type: ignore[misc]
    def iterate(self, records: Mapping[Any, list[Any]]) -> Iterator[tuple[Any, Any]]:
        """A bundle has the offset of its last record."""
        for partition, fetched in records.items():
            if fetched:
                bundle = [(each.offset, each.key, each.value, each.timestamp) for each in fetched]
                yield partition, replace(fetched[-1], value=msgspec.msgpack.encode(bundle))


def unbundled(partition: Partition, bundle: bytes) -> list[Message]:
    return [
        Message(
            partition,
            offset,
            key,
            value or b"",
            datetime.fromtimestamp(min(max(milliseconds or 0, 0) / 1000, 2**37), UTC),
        )
        for offset, key, value, milliseconds in _BUNDLE.decode(bundle)
    ]


class _Consumer(aiokafka.Consumer):  # type: ignore[misc]
    """Bundles are counted in order, so to acknowledge one is to acknowledge all before it."""

    async def _add_gap(self, *_: object) -> None:
        pass

    def _new_offset(self, partition: Any) -> int | None:
        self._acked_index[partition].clear()
        acknowledged: list[int] = self._acked.pop(partition, [])
        return max(acknowledged) + 1 if acknowledged else None


class BundlingTransport(aiokafka.Transport):  # type: ignore[misc]
    Consumer = _Consumer
