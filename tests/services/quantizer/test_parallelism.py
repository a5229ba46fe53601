"""A checkpoint in one file is read by every thread, and one huge tensor by several connections."""

import threading
from contextlib import contextmanager

import pytest

from tests.services.quantizer.running import plan_of, quantized
from tests.support.engines import save_tiny_llama
from tests.support.local_hub import local_hub
from tiltyard_chassis.errors import BadInputError
from tiltyard_quantizer.planning import plan
from tiltyard_quantizer.sources import parallel
from tiltyard_quantizer.sources.folder import FolderSource
from tiltyard_quantizer.sources.hub import HubSource


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(plan, "MIN_SHARD_BYTES", 100_000)
    monkeypatch.setattr(parallel, "PART_BYTES", 300_001)


@pytest.fixture
def mostly_embedding(tmp_path):
    return save_tiny_llama(tmp_path / "source", vocab_size=32_768)


def hub_source(hub):
    return HubSource("owner/model", None, hub.url, None, threading.Event())


def requiring_at_once(source, count, counts=lambda start: True):
    """The first `count` reads that count wait for one another, and fail if they never meet."""
    barrier, first, open_range = threading.Barrier(count), threading.Semaphore(count), source.open

    @contextmanager
    def open_together(file, start, stop):
        if counts(start) and first.acquire(blocking=False):
            barrier.wait(10)
        with open_range(file, start, stop) as reader:
            yield reader

    source.open = open_together
    return source


def test_every_thread_reads_a_single_file_at_once(tiny_llama, tmp_path):
    assert [path.name for path in tiny_llama.glob("*.safetensors")] == ["model.safetensors"]
    quantized(requiring_at_once(FolderSource(tiny_llama), 6), tmp_path, threads=6)


def test_a_huge_tensor_gets_its_share_of_the_connections(mostly_embedding, tmp_path):
    huge = max(plan_of(mostly_embedding).checkpoint.tensors, key=lambda tensor: tensor.size)
    with local_hub(mostly_embedding, faults=["drop", 503, "drop"]) as hub:
        source = requiring_at_once(hub_source(hub), 4, lambda at: huge.start <= at < huge.stop)
        made = quantized(source, tmp_path / "out", threads=8)
    assert made["files"] == quantized(mostly_embedding, tmp_path / "local")["files"]


def test_a_part_that_is_refused_fails_the_read(mostly_embedding):
    with local_hub(mostly_embedding, faults=[404]) as hub:
        opening = parallel.open_in_parallel(hub_source(hub), "model.safetensors", 8, 2**21, 3)
        with pytest.raises(BadInputError, match="HTTP 404"), opening as reader:
            reader.fill(memoryview(bytearray(2**21 - 8)))
