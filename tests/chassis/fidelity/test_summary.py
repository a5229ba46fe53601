"""The estimate from two short lists, against the divergence over the whole vocabulary."""

import numpy as np
import pytest
from scipy.special import log_softmax

from tiltyard_chassis.fidelity import ENGINE_TOP, REFERENCE_TOP, UnmeasurableError
from tiltyard_chassis.fidelity.predictions import Predictions, stored_predictions
from tiltyard_chassis.fidelity.summary import compare
from tiltyard_chassis.store.folder import FolderStore

VOCABULARY, LENGTH = 2000, 24


def logits_of(random, conversations):
    """Zipf's law, with a steepness that varies as a model's certainty does."""
    steepness = random.uniform(0.9, 2.2, (conversations * LENGTH, 1))
    return -steepness * np.log(np.arange(1, VOCABULARY + 1))


def listed(logits, top, shared=0):
    logprobs = log_softmax(logits, 1).astype(np.float32)
    tokens = np.argsort(-logprobs, 1)[:, :top].astype(np.int32)
    own = LENGTH + 1 - shared
    sequences = [[0] * shared + [n + 1] * own for n in range(len(logits) // LENGTH)]
    return Predictions(sequences, tokens, np.take_along_axis(logprobs, tokens, 1))


def exact(original, served):
    p, q = log_softmax(original, 1), log_softmax(served, 1)
    return (np.exp(p) * (p - q)).sum(1).mean()


def measured(original, served, base=None, profile="w8a8", shared=0):
    base = None if base is None else listed(base, REFERENCE_TOP)
    lists = listed(original, REFERENCE_TOP, shared), listed(served, ENGINE_TOP, shared)
    return compare(*lists, profile=profile, text="test", base=base)


@pytest.mark.parametrize("noise", [0.02, 0.3, 1])
def test_the_estimate_is_within_a_tenth_of_the_whole_vocabularys(noise):
    random = np.random.default_rng(0)
    original = logits_of(random, 16)
    served = original + random.normal(0, noise, original.shape)
    assert measured(original, served).kl == pytest.approx(exact(original, served), rel=0.1)


def test_the_same_model_has_none_and_no_interval_is_empty():
    original = logits_of(np.random.default_rng(0), 4)
    found = measured(original, original, profile="none")
    assert (found.kl < 1e-6, found.top1_agreement, found.flag) == (True, 1, None)
    assert 0.9 < found.top1_ci_low < 1


@pytest.mark.parametrize("damage", ["other tokens", "uniform"])
def test_an_engine_that_lists_none_of_the_originals_tokens_is_far_off(damage):
    original = logits_of(np.random.default_rng(0), 4)
    served = original[:, ::-1] * (1 if damage == "other tokens" else 1e-3)
    found = measured(original, served, profile="w4a16")
    # The lists then give only a lower bound.
    assert 2 < found.kl < exact(original, served)
    assert found.flag == "damaged"


def test_intervals_hold_where_whole_conversations_err_together(monkeypatch):
    random, covered, narrow = np.random.default_rng(0), 0, 0
    lists = listed(logits_of(random, 12), ENGINE_TOP)
    for _ in range(400):
        each = np.repeat(random.gamma(4, 1 / 4, 12), LENGTH) * random.exponential(1, 12 * LENGTH)
        monkeypatch.setattr("tiltyard_chassis.fidelity.summary.divergences", lambda *_, e=each: e)
        found = compare(lists, lists, profile="none", text="test")
        covered += found.kl_ci_low < 1 < found.kl_ci_high
        narrow += abs(each.mean() - 1) < 1.96 * each.std() / np.sqrt(len(each))
    assert 0.92 < covered / 400 < 0.98
    assert narrow / 400 < 0.75, "an interval over tokens would do as well"


def test_a_start_that_conversations_share_counts_once():
    original = logits_of(np.random.default_rng(0), 4)
    assert measured(original, original).tokens == 4 * LENGTH
    assert measured(original, original, shared=10).tokens == 4 * LENGTH - 3 * 10
    with pytest.raises(UnmeasurableError, match="window is too short"):
        measured(original, original, shared=LENGTH + 1)


def test_a_wrong_or_missing_adapter_is_flagged_even_under_larger_rounding_errors():
    random = np.random.default_rng(0)
    base = logits_of(random, 16)
    own, other, rounding = (random.normal(0, size, base.shape) for size in (0.4, 0.4, 0.6))

    def flag(served, adapter=own):
        return measured(base + adapter, base + served + rounding, base, "w4a16").flag

    assert [flag(own), flag(other), flag(0)] == [None, "wrong_adapter", "wrong_adapter"]
    assert flag(own / 100, own / 100) is None
    assert [flag(own * share) for share in (0.3, 0.8)] == ["wrong_adapter", None]


def test_a_stored_reference_reads_back_unless_it_is_damaged(tmp_path):
    store, written = FolderStore(tmp_path), listed(logits_of(np.random.default_rng(0), 3), 30)
    data = written.to_bytes()
    store.write("a/whole", data)
    read = stored_predictions(store, "a/whole").cut(5)
    assert read.sequences == [[1] * 5, [2] * 5, [3] * 5]
    assert (read.logprobs[4:8] == written.logprobs[LENGTH : LENGTH + 4]).all()
    store.write("a/cut", data[:-900])
    store.write("a/changed", data[:-2000] + b"\x01\x02\x03" + data[-1997:])
    assert not any(stored_predictions(store, f"a/{name}") for name in ("cut", "changed", "absent"))
