"""The engine's logits equal transformers', for each family, config variant and weight format."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.services.quantizer.running import quantized
from tests.support.engines import save_tokenizer
from tiltyard_engine.models.base import ModelInput
from tiltyard_engine.models.llama import Llama
from tiltyard_engine.models.loading import load

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
SIZES = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "pad_token_id": 0,
}
MAX_LENGTH = 64
TOLERANCE = 1e-4
"""Logits have a spread of about 1, and float32's rounding moves them by about 1e-5."""
ABSENT = object()

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# With this length, some frequencies are kept, some are scaled and some are in between.
SCALED = LLAMA3 | {"original_max_position_embeddings": 64}
OLD_ROPE = {"rope_parameters": ABSENT, "rope_theta": 500.0}
QWEN_WINDOW = {"use_sliding_window": True, "max_window_layers": 1, "layer_types": ABSENT}

# Each case has a family, the config that it is built with, and edits to the saved config.json.
IN_NUMPY = {
    **{family: (family, {}, {}) for family in FAMILIES},
    **{f"{family} tied": (family, {"tie_word_embeddings": True}, {}) for family in FAMILIES},
    "tied but with its own head": ("llama", {}, {"tie_word_embeddings": True}),
    "multi-head": ("llama", {"num_key_value_heads": 4}, {"num_key_value_heads": ABSENT}),
    "multi-query": ("llama", {"num_key_value_heads": 1}, {}),
    "wide heads": ("mistral", {"head_dim": 32}, {}),
    "llama's default head_dim": ("llama", {}, {"head_dim": ABSENT}),
    "qwen3's default head_dim": ("qwen3", {"head_dim": 128}, {"head_dim": ABSENT}),
    "mistral's default KV heads": (
        "mistral",
        {"num_attention_heads": 16, "num_key_value_heads": 8},
        {"num_key_value_heads": ABSENT},
    ),
    "llama biases": ("llama", {"attention_bias": True, "mlp_bias": True}, {}),
    "qwen3 biases": ("qwen3", {"attention_bias": True}, {}),
    "norm epsilon": ("qwen3", {"rms_norm_eps": 0.1}, {}),
    "rope theta": ("qwen2", {}, {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
    "rope theta before transformers 5": ("llama", {}, OLD_ROPE | {"rope_scaling": None}),
    "llama3 rope": ("llama", {}, {"rope_parameters": SCALED | {"rope_theta": 500.0}}),
    "llama3 rope before transformers 5": ("llama", {}, OLD_ROPE | {"rope_scaling": SCALED}),
    "llama3 rope with no original length": (
        "llama",
        {"max_position_embeddings": MAX_LENGTH},
        OLD_ROPE | {"rope_scaling": LLAMA3},
    ),
    "window as long as the context": ("mistral", {"sliding_window": MAX_LENGTH}, {}),
    "llama has no window": ("llama", {}, {"sliding_window": 8}),
    "window switched off": ("qwen2", {}, {"sliding_window": 8, "use_sliding_window": False}),
}
IN_TRANSFORMERS = {
    "mistral window": ("mistral", {"sliding_window": 8}, {}),
    "mistral has no switch": ("mistral", {"sliding_window": 8}, {"use_sliding_window": False}),
    "qwen2 window": ("qwen2", {}, QWEN_WINDOW | {"sliding_window": 8}),
    "qwen3 window": ("qwen3", {}, QWEN_WINDOW | {"sliding_window": 8}),
    "linear rope": ("llama", {}, OLD_ROPE | {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "yarn": ("qwen2", {}, OLD_ROPE | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
    "gelu": ("llama", {"hidden_act": "gelu"}, {}),
    "another family": ("gemma", {}, {}),
}


def save(folder, family, config, edits, head=transformers.AutoModelForCausalLM, **saving):
    """Saves a random model in which no norm is 1 and no bias is 0."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | config)
    model = head.from_config(config, dtype=saving.pop("dtype", torch.bfloat16))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
    model.save_pretrained(folder, **saving)
    save_tokenizer(folder)
    edit_config(folder, edits)
    return folder


def edit_config(folder, edits):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | edits
    path.write_text(json.dumps({key: v for key, v in config.items() if v is not ABSENT}))


def reference(folder, head=transformers.AutoModelForCausalLM):
    """Returns a function from tokens to transformers' logits, in float32 and with no cache."""
    model = head.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return torch.no_grad()(lambda ids: model(torch.tensor(ids), use_cache=False).logits.numpy())


def random_tokens(*shape):
    return np.random.default_rng(shape).integers(1, SIZES["vocab_size"], shape)


def assert_close(found, expected):
    assert np.abs(expected).max() > 1000 * TOLERANCE
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE)


def assert_decodes_like(model, full_forward):
    """Prefills in two chunks, forks three choices, and drops one of them half way."""
    prompt, choices = random_tokens(1, 40), random_tokens(3, 6)
    expected = full_forward(np.hstack([prompt.repeat(3, axis=0), choices]))
    cache = model.new_cache()
    for start, end in ((0, 25), (25, 40)):
        (logits,) = model.forward([ModelInput(cache, prompt[:, start:end])])
        assert_close(logits, expected[:1, end - 1])
    for selected, rows, steps in (([0, 0, 0], [0, 1, 2], (0, 1, 2)), ([0, 2], [0, 2], (3, 4, 5))):
        cache.select(selected)
        for step in steps:
            (logits,) = model.forward([ModelInput(cache, choices[rows, step : step + 1])])
            assert_close(logits, expected[rows, 40 + step])


@pytest.mark.parametrize("case", IN_NUMPY | IN_TRANSFORMERS)
def test_cached_decoding_equals_transformers_full_forward(tmp_path, case):
    save(tmp_path, *(IN_NUMPY | IN_TRANSFORMERS)[case])
    model = load(tmp_path, MAX_LENGTH).model
    assert_decodes_like(model, reference(tmp_path))
    assert isinstance(model, Llama) == (case in IN_NUMPY)


@pytest.mark.parametrize(("family", "edits"), [("mistral", {}), ("qwen2", QWEN_WINDOW)])
def test_a_context_past_the_default_sliding_window_runs_in_transformers(tmp_path, family, edits):
    save(tmp_path, family, {}, edits | {"sliding_window": ABSENT})
    assert isinstance(load(tmp_path, 4096).model, Llama)
    assert not isinstance(load(tmp_path, 4097).model, Llama)


@pytest.mark.parametrize("family", [*FAMILIES, "gemma"])
def test_a_classifier_scores_its_last_token(tmp_path, family):
    head, tokens = transformers.AutoModelForSequenceClassification, random_tokens(1, 30)
    save(tmp_path, family, {"num_labels": 3}, {}, head)
    model = load(tmp_path, MAX_LENGTH).model
    (logits,) = model.forward([ModelInput(model.new_cache(), tokens)])
    assert_close(logits, reference(tmp_path, head)(tokens))
    assert isinstance(model, Llama) == (family in FAMILIES)


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_a_chunk_gives_logits_for_every_position_beside_one_that_does_not(tmp_path, family):
    save(tmp_path, family, {}, {})
    model, tokens = load(tmp_path, MAX_LENGTH).model, random_tokens(1, 12)
    expected = reference(tmp_path)(tokens)[0]
    last, every = model.forward(
        [ModelInput(model.new_cache(), tokens, every_position=each) for each in (False, True)]
    )
    assert_close(last, expected[-1:])
    assert_close(every, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_shards_of_other_dtypes_are_read(tmp_path, dtype):
    save(tmp_path, "llama", {}, {}, dtype=dtype, max_shard_size="50KB")
    assert_decodes_like(load(tmp_path, MAX_LENGTH).model, reference(tmp_path))


@pytest.mark.parametrize("profile", ["w8a8", "fp8", "w4a16"])
def test_quantized_weights_equal_those_that_compressed_tensors_reads(tmp_path, profile):
    source = save(tmp_path / "source", "qwen2", {"intermediate_size": 256}, {}, dtype=torch.float32)
    quantized(source, folder := tmp_path / "quantized", profile)
    model = load(folder, MAX_LENGTH).model
    # The engine keeps activations in float32, so the reference must too.
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
    for group in scheme["config_groups"].values():
        group["input_activations"] = None
    edit_config(folder, {"quantization_config": scheme})
    assert_decodes_like(model, reference(folder))
    assert isinstance(model, Llama)


def test_requests_in_one_batch_on_several_threads_do_not_affect_each_other(tmp_path):
    # These matrices are large enough to be split among the threads.
    save(tmp_path, "llama", {"intermediate_size": 2501, "mlp_bias": True}, {})
    model, full_forward = load(tmp_path, MAX_LENGTH, threads=3).model, reference(tmp_path)
    first, choices, second = random_tokens(1, 9), random_tokens(2, 1), random_tokens(1, 17)
    cache = model.new_cache()
    model.forward([ModelInput(cache, first)])
    cache.select([0, 0])
    decoded, prefilled = model.forward(
        [ModelInput(cache, choices), ModelInput(model.new_cache(), second)]
    )
    assert_close(decoded, full_forward(np.hstack([first.repeat(2, axis=0), choices]))[:, -1])
    assert_close(prefilled, full_forward(second)[:, -1])
