"""Llama, Mistral, Qwen2 and Qwen3 run in NumPy.

Importing torch and transformers takes longer than loading a small model, and their KV cache copies
the prompt for each choice. `benchmarks/engine.py` measures the difference.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from tiltyard_engine.models.attention import SharedPromptCache
from tiltyard_engine.models.base import Floats, ModelInput, Shapes
from tiltyard_engine.models.linear import AdaptedRows, Linear, MatmulPool

_ARCHITECTURES = {
    f"{family}For{task}"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3")
    for task in ("CausalLM", "SequenceClassification")
}


def is_supported(config: Mapping[str, Any], weights: Mapping[str, Floats], max_length: int) -> bool:
    """Says whether `Llama` computes what transformers would, for sequences up to this length."""
    slides = config.get("model_type") == "mistral" or config.get("use_sliding_window")
    window = config.get("sliding_window", 4096) if slides else None
    return (
        config["architectures"][0] in _ARCHITECTURES
        and "model.embed_tokens.weight" in weights
        and config.get("hidden_act", "silu") == "silu"
        and _rope(config)["rope_type"] in ("default", "llama3")
        and (not window or window >= max_length)
    )


class _Layer(NamedTuple):
    attention_norm: Floats
    query_key_value: Linear
    query_norm: Floats | None
    key_norm: Floats | None
    attention_out: Linear
    mlp_norm: Floats
    gate_up: Linear
    down: Linear


class Llama:
    prefill_chunk = 256

    def __init__(
        self, config: Mapping[str, Any], weights: Mapping[str, Floats], threads: int
    ) -> None:
        pool = MatmulPool(threads)

        def linear(prefix: str, *names: str) -> Linear:
            parts = {f"{prefix}{name}": weights[f"{prefix}{name}.weight"] for name in names}
            biases = [weights[f"{part}.bias"] for part in parts if f"{part}.bias" in weights]
            return Linear(parts, np.concatenate(biases) if biases else None, pool)

        self._layers = [
            _Layer(
                attention_norm=weights[f"{at}.input_layernorm.weight"],
                query_key_value=linear(f"{at}.self_attn.", "q_proj", "k_proj", "v_proj"),
                query_norm=weights.get(f"{at}.self_attn.q_norm.weight"),
                key_norm=weights.get(f"{at}.self_attn.k_norm.weight"),
                attention_out=linear(f"{at}.self_attn.", "o_proj"),
                mlp_norm=weights[f"{at}.post_attention_layernorm.weight"],
                gate_up=linear(f"{at}.mlp.", "gate_proj", "up_proj"),
                down=linear(f"{at}.mlp.", "down_proj"),
            )
            for at in (f"model.layers.{index}" for index in range(config["num_hidden_layers"]))
        ]
        self._embeddings = weights["model.embed_tokens.weight"]
        self._norm = weights["model.norm.weight"]
        if config["architectures"][0].endswith("ForSequenceClassification"):
            self._head = linear("", "score")
        elif config.get("tie_word_embeddings") and "lm_head.weight" not in weights:
            self._head = Linear({"lm_head": self._embeddings}, None, pool)
        else:
            self._head = linear("", "lm_head")
        linears = [each for layer in self._layers for each in layer if isinstance(each, Linear)]
        self.linear_shapes: Shapes = {
            name: shape for each in (*linears, self._head) for name, shape in each.shapes.items()
        }
        self.vocab_size = len(self._embeddings)
        self._heads: int = config["num_attention_heads"]
        # A config may leave these two out, and each family has its own defaults.
        self._head_dim = len(weights["model.layers.0.self_attn.q_proj.weight"]) // self._heads
        self._kv_heads = len(weights["model.layers.0.self_attn.k_proj.weight"]) // self._head_dim
        self._epsilon: float = config.get("rms_norm_eps", 1e-6)
        self._frequencies = _frequencies(_rope(config), self._head_dim)

    def new_cache(self) -> SharedPromptCache:
        return SharedPromptCache(len(self._layers), self._kv_heads, self._head_dim)

    def forward(self, inputs: Sequence[ModelInput[SharedPromptCache]]) -> list[Floats]:
        """Runs the tokens of all inputs through each weight together, so it is read only once."""
        positions, spans, lasts, first = [], [], [], 0
        for cache, tokens, _, every_position in inputs:
            rows, length = tokens.shape
            positions.append(np.tile(np.arange(length) + cache.length, rows))
            spans.append((cache, slice(first, first + tokens.size)))
            step = 1 if every_position else length
            lasts.append(first + np.arange(step - 1, tokens.size, step))
            cache.length += length
            first += tokens.size
        angles = np.concatenate(positions).astype(np.float32)[:, None, None] * self._frequencies
        rotation = np.cos(angles), np.sin(angles)

        hidden = self._embeddings[np.concatenate([each.tokens.ravel() for each in inputs])]
        adapted = _adapted_rows(inputs, [each.tokens.size for each in inputs])
        for index, layer in enumerate(self._layers):
            queries, keys, values = self._project(layer, hidden, rotation, adapted)
            mixed = [cache.attend(index, queries[at], keys[at], values[at]) for cache, at in spans]
            hidden += layer.attention_out(np.concatenate(mixed), adapted)
            gate_up = layer.gate_up(self._rms_norm(hidden, layer.mlp_norm), adapted)
            hidden += layer.down(_swiglu(gate_up), adapted)
        counts = [len(each) for each in lasts]
        last = self._rms_norm(hidden[np.concatenate(lasts)], self._norm)
        return np.split(self._head(last, _adapted_rows(inputs, counts)), np.cumsum(counts)[:-1])

    def _project(
        self, layer: _Layer, hidden: Floats, rotation: tuple[Floats, Floats], adapted: AdaptedRows
    ) -> tuple[Floats, Floats, Floats]:
        heads = layer.query_key_value(self._rms_norm(hidden, layer.attention_norm), adapted)
        heads = heads.reshape(len(hidden), -1, self._head_dim)
        queries, keys = heads[:, : self._heads], heads[:, self._heads : -self._kv_heads]
        if layer.query_norm is not None and layer.key_norm is not None:
            queries[:] = self._rms_norm(queries, layer.query_norm)
            keys[:] = self._rms_norm(keys, layer.key_norm)
        _rotate(heads[:, : -self._kv_heads], *rotation)
        queries *= self._head_dim**-0.5
        return queries, keys, heads[:, -self._kv_heads :]

    def _rms_norm(self, x: Floats, weight: Floats) -> Floats:
        mean_square = np.vecdot(x, x)[..., None] / x.shape[-1]
        result: Floats = x / np.sqrt(mean_square + self._epsilon) * weight
        return result


def _adapted_rows(inputs: Sequence[ModelInput[Any]], counts: Sequence[int]) -> AdaptedRows:
    """Says where each adapter applies, in a batch that has this many rows of each input."""
    edges = pairwise(accumulate(counts, initial=0))
    return [(e.adapter, slice(*at)) for e, at in zip(inputs, edges, strict=True) if e.adapter]


def _rotate(x: Floats, cos: Floats, sin: Floats) -> None:
    half = x.shape[-1] // 2
    low, high = x[..., :half], x[..., half:]
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin


def _swiglu(gate_up: Floats) -> Floats:
    """Multiplies the SiLU of the first half by the second half."""
    half = gate_up.shape[1] // 2
    gate, up = gate_up[:, :half], gate_up[:, half:]
    result = np.negative(gate)
    with np.errstate(over="ignore"):
        np.exp(result, out=result)
    result += 1
    np.divide(gate, result, out=result)
    result *= up
    return result


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Reads transformers 5's `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {
        "rope_theta": config.get("rope_theta", 10_000.0),
        "rope_type": given.get("type", "default"),
        "original_max_position_embeddings": config.get("max_position_embeddings", 2048),
        **given,
    }


def _frequencies(rope: Mapping[str, Any], head_dim: int) -> Floats:
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
    if rope["rope_type"] == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies = frequencies * (kept + (1 - kept) / rope["factor"])
    result: Floats = frequencies.astype(np.float32)
    return result
