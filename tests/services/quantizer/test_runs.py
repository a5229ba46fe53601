"""A layer's tensors are read with one request, and give the same bytes as one by one."""

import threading
from random import Random

import numpy as np
import pytest

from tests.services.quantizer.running import quantized
from tests.support.local_hub import local_hub
from tiltyard_quantizer.fidelity.original import run_original
from tiltyard_quantizer.inspection.checkpoint import inspect
from tiltyard_quantizer.inspection.headers import Tensor
from tiltyard_quantizer.sources.folder import FolderSource
from tiltyard_quantizer.sources.hub import HubSource
from tiltyard_quantizer.sources.runs import RunReader


def hub_source(hub):
    return HubSource("owner/model", None, hub.url, None, threading.Event())


@pytest.mark.parametrize("seed", range(20))
def test_tensors_may_be_skipped_repeated_shuffled_or_read_in_part(seed, tmp_path):
    random, tensors, files = Random(seed), [], {}
    for file in "ab":
        files[file], start = random.randbytes(100), 0
        (tmp_path / file).write_bytes(files[file])
        for _ in range(10):
            tensors.append(Tensor("", "U8", (random.choice([0, 4, 4, 8]),), file, start))
            start = tensors[-1].stop + random.choice([0, 0, 0, 2])
    with local_hub(tmp_path) as hub, RunReader(hub_source(hub), tensors) as runs:
        for each in (*tensors, *random.choices(tensors, k=10)):
            if random.random() < 0.8:
                data = bytearray(random.choice([each.size, each.size, each.size // 2]))
                runs.at(each).fill(memoryview(data))
                assert data == files[each.file][each.start : each.start + len(data)]


def test_a_reference_takes_one_request_for_each_layer_and_resumes_after_a_drop(tiny_llama):
    def reference(checkpoint):
        return run_original(checkpoint, [list(range(5, 29))], "cpu", lambda *_: None, print)

    with local_hub(tiny_llama) as hub:
        checkpoint = inspect(hub_source(hub))
        layers = checkpoint.config["num_hidden_layers"]
        hub.paths.clear()
        whole = reference(checkpoint)
        # The others are for the embedding, the last norm and the head.
        assert len(hub.paths) == layers + 3
        hub.faults[:] = [None, None, "drop", 503, "drop"]
        resumed = reference(checkpoint)
        assert not hub.faults
    expected = reference(inspect(FolderSource(tiny_llama)))
    for found in (whole, resumed):
        np.testing.assert_array_equal(found.tokens, expected.tokens)
        np.testing.assert_array_equal(found.logprobs, expected.logprobs)


def test_calibration_takes_no_request_for_a_single_matrix(tiny_llama, tmp_path):
    with local_hub(tiny_llama) as hub:
        made = quantized(hub_source(hub), tmp_path / "hub", "w4a16-calibrated", tokens=256)
    local = quantized(tiny_llama, tmp_path / "local", "w4a16-calibrated", tokens=256)
    assert made["files"] == local["files"]
    matrices = [t for t in inspect(FolderSource(tiny_llama)).tensors if "_proj" in t.name]
    assert matrices
    assert not hub.ranges & {(each.file, each.start, each.stop) for each in matrices}
