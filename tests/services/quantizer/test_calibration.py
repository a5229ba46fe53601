"""Error feedback against its textbook form, and smoothing against the model that it rescales."""

from collections import Counter
from functools import partial
from itertools import chain

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.services.quantizer.divergence import tensors_of
from tests.services.quantizer.family_checks import by_the_engine, by_transformers, distance, logits
from tests.services.quantizer.running import plan_of, quantized
from tests.services.quantizer.tiny_families import FAMILIES, NOT_MADE, TOKENS, save_tiny
from tests.support.damage import zero_part_of_a_shard
from tiltyard_chassis.capacity.hardware import hardware_named
from tiltyard_chassis.capacity.lora import why_no_adapters
from tiltyard_chassis.errors import BadInputError, PermanentError
from tiltyard_chassis.settings import Settings
from tiltyard_chassis.store.folder import FolderStore
from tiltyard_quantizer.calibration import gptq, hessians
from tiltyard_quantizer.calibration.folds import Fold
from tiltyard_quantizer.calibration.hessians import Inputs
from tiltyard_quantizer.calibration.layers import LayeredModel, language_config
from tiltyard_quantizer.calibration.smoothing import _heeding_first_tokens
from tiltyard_quantizer.calibration.text import calibration_for
from tiltyard_quantizer.calibration.tokens import packed_rows
from tiltyard_quantizer.fidelity.weights import Weights
from tiltyard_quantizer.inspection.checkpoint import inspect
from tiltyard_quantizer.planning.profiles import Scheme
from tiltyard_quantizer.sources.folder import FolderSource
from tiltyard_quantizer.writing.artifact import RunOptions, quantize
from tiltyard_quantizer.writing.restoring import restore

pytestmark = pytest.mark.filterwarnings("ignore")

SCHEMES = [Scheme("int4", 32), Scheme("int8")]
SMOOTHED = "w8a8-calibrated"
CLASSES = {"l40s": {"gpu": "L40S", "memory_gb": 48}, "b200": {"gpu": "B200", "memory_gb": 180}}


def correlated(tokens, columns):
    torch.manual_seed(0)
    return torch.randn(tokens, columns) @ (
        torch.randn(columns, columns) * torch.rand(columns, 1) ** 4
    )


def textbook_gptq(weight, steps, hessian, order, high):
    """After each column, the rest move to their optimum, through the inverse of what is left."""
    weight, inverse = weight.double().clone(), hessian.double().inverse()
    values = torch.zeros_like(weight)
    for i in order:
        values[:, i] = (weight[:, i] / steps[:, i]).round().clamp(-high - 1, high)
        error = weight[:, i] - values[:, i] * steps[:, i]
        weight -= torch.outer(error / inverse[i, i], inverse[i])
        inverse = inverse - torch.outer(inverse[:, i], inverse[i]) / inverse[i, i]
    return values


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_values_are_those_of_textbook_gptq(monkeypatch, scheme):
    monkeypatch.setattr(gptq, "fast_dtype", lambda device: torch.float32)
    inputs, weight = correlated(900, 160), torch.randn(150, 160)
    hessian = inputs.T @ inputs
    hessian += 0.01 * hessian.diagonal().diag()
    feedback = gptq.feedback_for(hessian, torch.zeros(160), 900)
    scales = gptq.choose_scales(weight, feedback.importance, scheme, torch.bfloat16, 1e-30)
    steps = scales.double().repeat_interleave(160 // scales.shape[1], 1)
    expected = textbook_gptq(weight, steps, hessian, feedback.order, 2 ** (scheme.bits - 1) - 1)
    values = gptq.round_with_feedback(weight, scales, feedback, scheme)
    # One near tie changes the rest of its row.
    assert (values == expected).all(1).float().mean() > 0.7


@pytest.mark.parametrize("scheme", SCHEMES)
def test_feedback_lessens_the_error_on_other_inputs(scheme):
    seen, other = correlated(3000, 320).chunk(2)
    weight, feedback = torch.randn(64, 320), Inputs(seen).add(seen).feedback
    scales = gptq.choose_scales(weight, feedback.importance, scheme, torch.bfloat16, 1e-30)

    def error(feedback):
        values = gptq.round_with_feedback(weight, scales, feedback, scheme)
        return (other @ (gptq.dequantize(values, scales) - weight).T).norm()

    assert error(feedback) < 0.7 * error(Inputs(seen).feedback)


@pytest.mark.parametrize("tokens", [2, 8, 30])
def test_a_handful_of_tokens_does_no_worse_than_none(tokens):
    seen, other = correlated(2000, 320).chunk(2)
    weight = torch.randn(64, 320)

    def error(inputs):
        scales = gptq.choose_scales(
            weight, inputs.feedback.importance, SCHEMES[0], torch.bfloat16, 1e-30
        )
        values = gptq.round_with_feedback(weight, scales, inputs.feedback, SCHEMES[0])
        return (other @ (gptq.dequantize(values, scales) - weight).T).norm()

    assert error(Inputs(seen).add(seen[None, :tokens])) < 1.05 * error(Inputs(seen))


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text", "qwen3_moe", "granitemoe", "gpt2"])
def test_each_familys_matrices_get_their_inputs(tmp_path, monkeypatch, kind):
    counts, feedback_for = [], hessians.feedback_for
    monkeypatch.setattr(
        hessians, "feedback_for", lambda *given: counts.append(given[2]) or feedback_for(*given)
    )
    quantized(
        save_tiny(tmp_path / "source", kind), tmp_path / "out", "w4a16-calibrated", tokens=512
    )
    assert sum(map(bool, counts)) > 0.9 * len(counts)


def test_a_repair_that_would_calibrate_other_weights_changes_nothing(
    tiny_llama, tmp_path, monkeypatch
):
    store, plan = FolderStore(tmp_path), plan_of(tiny_llama, SMOOTHED)
    write = partial(
        quantize, plan, store, options=RunOptions(calibration=calibration_for(SMOOTHED, tokens=256))
    )
    manifest = write("a")
    zero_part_of_a_shard(tmp_path / "a")
    with monkeypatch.context() as other_machine:
        other_machine.setattr(gptq, "_DAMPING", 5)
        with pytest.raises(PermanentError, match="to other weights"):
            restore(store, "a", manifest["fingerprint"], [], write)
    assert (
        restore(store, "a", manifest["fingerprint"], [], write).manifest["files"]
        == manifest["files"]
    )


def test_zero_groups_and_channels_that_no_input_uses_stay_finite():
    inputs, weight = correlated(40, 128), torch.randn(8, 128)
    inputs[:, 20:], weight[:, :32], weight[3] = 0, 0, 0
    feedback = Inputs(inputs).add(inputs).feedback
    scales = gptq.choose_scales(weight, feedback.importance, SCHEMES[0], torch.float16, 2.0**-24)
    served = gptq.dequantize(gptq.round_with_feedback(weight, scales, feedback, SCHEMES[0]), scales)
    assert scales.all()
    assert distance(served, weight) < 0.15


@given(st.lists(st.integers(1, 40), min_size=1, max_size=30))
def test_packed_rows_start_as_sequences_do_and_hold_nearly_every_token_once(lengths):
    sequences = [[(n, position) for position in range(each)] for n, each in enumerate(lengths)]
    rows = packed_rows(sequences, shortest=16)
    assert len({len(row) for row in rows}) == 1
    assert all(row[0][1] == 0 for row in rows)
    assert set(Counter(chain(*rows)).values()) == {1}
    assert sum(lengths) - len(rows) < sum(map(len, rows))


def with_outliers(folder, kind):
    """A few channels of each norm are large, as in trained models."""
    tensors = load_file(save_tiny(folder, kind) / "model.safetensors")
    for name, tensor in tensors.items():
        if (
            tensor.dim() == 1
            and len(tensor) >= 64
            and name.endswith(("norm.weight", "ln_1.weight"))
        ):
            tensor[5::41] += 0 if "attn" in name else 4
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def rescaled(source, out):
    """The last parts of the names of the first layer's kept tensors that smoothing changed."""
    before, after = tensors_of(source), tensors_of(out)
    return {
        name.split(".")[-2]
        for name, tensor in before.items()
        if ".0." in name and name in after and after[name].dtype == tensor.dtype
        if not torch.equal(tensor, after[name])
    }


@pytest.mark.parametrize(
    ("kind", "changed", "unchanged"),
    [
        ("llama", {"input_layernorm", "post_attention_layernorm"}, set()),
        ("phi3", {"input_layernorm", "post_attention_layernorm"}, set()),
        # Its norms add one to their weights, and two of them write to the residual stream.
        ("gemma2", {"input_layernorm", "pre_feedforward_layernorm"}, {"post_attention_layernorm"}),
        # The router reads the same norm as the experts.
        ("mixtral", {"post_attention_layernorm", "gate"}, set()),
        # Its norms come after each block.
        ("olmo2", set(), {"post_attention_layernorm", "post_feedforward_layernorm", "q_norm"}),
        # Its matrices are stored transposed.
        ("gpt2", set(), {"ln_2"}),
    ],
)
def test_smoothing_folds_where_it_can_and_keeps_the_models_output(
    tmp_path, kind, changed, unchanged
):
    source, out = with_outliers(tmp_path / "source", kind), tmp_path / "out"
    quantized(source, out, SMOOTHED, tokens=512)
    assert changed <= (found := rescaled(source, out))
    assert not unchanged & found
    assert distance(logits(by_the_engine(out)), logits(by_transformers(source))) < 0.05


def test_smoothing_lessens_the_error_of_8_bit_activations(tmp_path):
    source, errors = save_tiny(tmp_path / "source", "llama"), {}
    # The same model, with a few channels of each input thirty times the others.
    tensors = load_file(source / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("layernorm.weight", "up_proj.weight", "v_proj.weight")):
            tensor[5::32] *= 32
        if name.endswith("_proj.weight"):
            tensor[:, 5::32] /= 32
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    for profile in ("w8a8", SMOOTHED):
        quantized(source, tmp_path / profile, profile)
        found = logits(by_transformers(tmp_path / profile))
        errors[profile] = distance(found, logits(by_transformers(source)))
    assert errors[SMOOTHED] < 0.3 * errors["w8a8"]


@pytest.mark.soak
@pytest.mark.parametrize("kind", [each for each in FAMILIES if each not in NOT_MADE])
def test_smoothing_keeps_each_familys_output_or_is_refused(tmp_path, kind):
    source = with_outliers(tmp_path / "source", kind)
    try:
        quantized(source, tmp_path / SMOOTHED, SMOOTHED, tokens=256)
    except BadInputError as error:
        pytest.skip(str(error))
    quantized(source, tmp_path / "w8a8")
    expected = logits(by_transformers(source))
    plain, smoothed = (
        distance(logits(by_the_engine(tmp_path / each)), expected) for each in ("w8a8", SMOOTHED)
    )
    assert smoothed < max(3 * plain, 0.05)


def test_smoothed_weights_take_no_adapter_and_do_not_run_on_blackwell():
    settings = Settings(hardware=CLASSES)
    l40s, b200 = (hardware_named(settings, name) for name in ("l40s", "b200"))
    assert why_no_adapters(settings, l40s, "LlamaForCausalLM", "w8a8") is None
    assert "rescales" in why_no_adapters(settings, l40s, "LlamaForCausalLM", SMOOTHED)
    assert (l40s.runs(SMOOTHED), b200.runs(SMOOTHED)) == (True, False)


@pytest.mark.parametrize(("peak", "factor"), [(10, 1), (300, 8)])
def test_a_long_first_tokens_one_channel_is_divided_further(peak, factor):
    sample = torch.randn(4, 64, 128, generator=torch.Generator().manual_seed(0))
    sample[:, 0] *= 0.1
    sample[:, 0, 5] = peak
    expected = torch.ones(128).index_fill(0, torch.tensor(5), factor)
    assert _heeding_first_tokens(Fold("norm", (), 128), sample, torch.ones(128)).equal(expected)


@pytest.mark.parametrize("kind", ["llama", "falcon_h1"])
def test_a_layer_run_alone_has_the_buffers_of_the_whole_model(tmp_path, kind):
    checkpoint = inspect(FolderSource(save_tiny(tmp_path, kind)))
    read = Weights(checkpoint.source, checkpoint.config, checkpoint.tensors).read
    model = LayeredModel(language_config(checkpoint.config), "cpu")
    with torch.no_grad():
        expected = by_transformers(tmp_path)(TOKENS, output_hidden_states=True).hidden_states[1]
        model.embed(checkpoint.tensors, "model.layers.0.", read, TOKENS.tolist())
        model.load(0, checkpoint.tensors, read)
        torch.testing.assert_close(model.run_batch(0, 0), expected)
