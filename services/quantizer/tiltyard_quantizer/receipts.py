"""What lets a killed job resume: a receipt beside each finished shard, until all are done."""

import json
from collections.abc import Collection
from contextlib import suppress

from tiltyard_chassis.store import Store
from tiltyard_quantizer.shards import Receipt

RECEIPTS = ".receipts"


class Receipts:
    def __init__(self, store: Store, folder: str, fingerprint: str) -> None:
        self._store = store
        self._folder = folder
        self._mine = f"{folder}/{RECEIPTS}/{fingerprint}"

    def recover(self, planned: Collection[str]) -> dict[str, Receipt]:
        """The shards that an earlier run of the same work finished. Other work's are deleted.

        A planned file with no receipt stays: another worker may have just finished the artifact.
        """
        sizes = dict(self._store.files(self._folder))
        found: dict[str, Receipt] = {}
        for key in sizes:
            parent, _, shard = key.removesuffix(".json").rpartition("/")
            if parent == self._mine and key.endswith(".json"):
                # A power cut can tear a file that was not synced.
                with suppress(ValueError):
                    receipt: Receipt = json.loads(self._store.read(key) or b"")
                    if sizes.get(f"{self._folder}/{shard}") == receipt["size"]:
                        found[shard] = receipt
        if sizes:
            self._store.abort_uploads(self._folder)
            ours = {f"{self._folder}/{name}" for name in planned}
            left = {key for key, _ in self._store.files(self._folder)} - ours
            if not found and any(not key.startswith(self._mine) for key in left):
                self._store.delete(self._folder)
        return found

    def add(self, shard: str, receipt: Receipt) -> None:
        self._store.write(f"{self._mine}/{shard}.json", json.dumps(receipt).encode())

    def discard(self) -> None:
        self._store.delete(f"{self._folder}/{RECEIPTS}")
