"""A pass with one layer in memory, against transformers with the whole model."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.services.quantizer.family_checks import by_the_engine, by_transformers
from tests.services.quantizer.running import plan_of, quantized
from tests.services.quantizer.tiny_families import FAMILIES, NOT_MADE, VISION_FAMILIES, save_tiny
from tests.support.adapters import load_with_peft, plain_adapter
from tiltyard_chassis.capacity.machine import Memory
from tiltyard_chassis.errors import StoppedError
from tiltyard_chassis.fidelity import UnmeasurableError
from tiltyard_quantizer.adapters.fitting import fit
from tiltyard_quantizer.adapters.merging import merged_checkpoint
from tiltyard_quantizer.fidelity import forward
from tiltyard_quantizer.fidelity.original import run_original
from tiltyard_quantizer.fidelity.served import ServedWeights
from tiltyard_quantizer.inspection.checkpoint import inspect
from tiltyard_quantizer.sources.folder import FolderSource

pytestmark = pytest.mark.filterwarnings("ignore")

SEQUENCES = [list(range(5, 29)), list(range(380, 370, -1))]
# These scale or cap their logits, tie their head, have experts, or hold a vision tower.
CHOSEN = ["gemma2", "cohere", "gpt2", "mixtral", "mistral3"]
UNSUPPORTED = {"deepseek_v4", "hrm_text", "hy_v4", "kimi_linear", "longcat_flash", "olmo_hybrid"}


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(forward, "_VOCABULARY_BLOCK", 100)


def original(checkpoint, progress=lambda done, total: None):
    return run_original(checkpoint, SEQUENCES, "cpu", progress, print)


def assert_same(found, model, tolerance=2e-4):
    with torch.no_grad():
        rows = [
            model(input_ids=torch.tensor([s]), use_cache=False).logits[0, :-1] for s in SEQUENCES
        ]
    expected = torch.cat(rows).float().log_softmax(-1)
    best = expected.topk(found.tokens.shape[1]).values
    np.testing.assert_allclose(found.logprobs, best, atol=tolerance)
    named = np.take_along_axis(expected.numpy(), found.tokens, 1)
    np.testing.assert_allclose(found.logprobs, named, atol=tolerance)


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind in CHOSEN else pytest.param(kind, marks=pytest.mark.soak)
        for kind in (*FAMILIES, *VISION_FAMILIES)
        if kind not in NOT_MADE
    ],
)
def test_a_family_gives_what_transformers_does_or_a_reason(tmp_path, kind):
    checkpoint = inspect(FolderSource(save_tiny(tmp_path, kind)))
    if kind in UNSUPPORTED:
        with pytest.raises(UnmeasurableError, match="cannot be run one layer at a time"):
            original(checkpoint)
    else:
        assert_same(original(checkpoint), by_transformers(tmp_path))


@pytest.mark.parametrize(
    ("kind", "profile"),
    [
        ("gpt2", "w8a8"),
        ("mixtral", "w4a16"),
        *(
            pytest.param(kind, profile, marks=pytest.mark.soak)
            for kind in ("gpt2", "gpt_oss", "llama4_text", "qwen3_moe", "granitemoe", "gemma3")
            for profile in ("fp8", "w4a16")
        ),
    ],
)
def test_an_artifact_gives_what_the_engine_does(tmp_path, kind, profile):
    source, out = save_tiny(tmp_path / "source", kind), tmp_path / "out"
    quantized(source, out, profile, threads=1)
    weights = ServedWeights(plan_of(source, profile), out, activations=False)
    assert_same(forward.predict(weights, SEQUENCES), by_the_engine(out))


def test_an_adapter_gives_what_peft_does_with_no_rounding_of_the_merge(tiny_llama, tmp_path):
    adapter = plain_adapter(tiny_llama, tmp_path)
    fitted = fit(FolderSource(adapter), None, lambda *_: FolderSource(tiny_llama))
    assert_same(original(merged_checkpoint(fitted)), load_with_peft(tiny_llama, adapter))


def test_only_one_layer_is_in_memory_at_a_time(tiny_llama, monkeypatch):
    held, report = set(), forward._StreamedModel._report

    def look(model, *_):
        loaded = [not next(layer.parameters()).is_meta for layer in model.layers]
        held.add(tuple(loaded))
        report(model)

    monkeypatch.setattr(forward._StreamedModel, "_report", look)
    original(inspect(FolderSource(tiny_llama)))
    assert held == {(False, False), (True, False), (False, True)}


def test_it_stops_when_asked_and_refuses_what_would_not_fit(tiny_llama, monkeypatch):
    def stop(done, total):
        if done:
            raise StoppedError

    checkpoint = inspect(FolderSource(tiny_llama))
    with pytest.raises(StoppedError):
        original(checkpoint, stop)
    monkeypatch.setattr("tiltyard_quantizer.fidelity.original.memory", lambda: Memory(10**9, 10**8))
    with pytest.raises(UnmeasurableError, match=r"100\.0 MB is free"):
        original(checkpoint)


@pytest.mark.soak
def test_it_imports_without_the_services_libraries():
    absent = ("pydantic", "pydantic_settings", "structlog", "msgspec", "xxhash", "aiohttp")
    hide = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    subprocess.run([sys.executable, "-c", f"{hide}; import {forward.__name__}"], check=True)
