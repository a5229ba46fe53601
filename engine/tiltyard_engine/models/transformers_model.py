"""transformers runs any other causal language model or classifier, one request at a time."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping

from tiltyard_engine.errors import LoadError
from tiltyard_engine.models.base import Floats, LowRank, ModelInput, Shapes
from tiltyard_engine.models.experts import fuse_experts

# transformers holds these families' experts as [expert, in, out].
_TRANSPOSED_EXPERTS = ("gpt_oss", "llama4_text")


def load_pretrained(model_class: Any, config: Any, weights: Mapping[str, Floats]) -> Any:
    """Returns the model in float32. Raises KeyError if it lacks a weight."""
    state = {name: torch.from_numpy(values) for name, values in weights.items()}
    if any(".experts.0." in name for name in state) and _wants_fused_experts(model_class, config):
        fuse_experts(state, transposed=config.get_text_config().model_type in _TRANSPOSED_EXPERTS)
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True
    )
    if report["missing_keys"]:
        raise KeyError(min(report["missing_keys"]))
    return model


def _wants_fused_experts(model_class: Any, config: Any) -> bool:
    with torch.device("meta"):
        model = model_class(config)
    patterns = (p for each in get_model_conversion_mapping(model) for p in each.source_patterns)
    is_fused = any(name.endswith(".experts.gate_up_proj") for name in model.state_dict())
    return is_fused and not any("experts.*" in pattern for pattern in patterns)


def _adapted_output(change: LowRank, _: Any, inputs: Any, output: torch.Tensor) -> Any:
    return output + inputs[0] @ torch.from_numpy(change.a).T @ torch.from_numpy(change.b).T


class TransformersCache:
    def __init__(self) -> None:
        self.past: Any = None

    def select(self, rows: Sequence[int]) -> None:
        with torch.inference_mode():
            self.past.reorder_cache(torch.tensor(rows))


class TransformersModel:
    # An encoder must see its whole input at once.
    prefill_chunk = sys.maxsize

    def __init__(
        self, folder: Path, weights: Mapping[str, Floats], threads: int, *, classifies: bool
    ) -> None:
        torch.set_num_threads(threads)
        transformers.logging.disable_progress_bar()
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        vars(config).pop("quantization_config", None)
        architecture = config.architectures[0]
        if not hasattr(transformers, architecture):
            raise LoadError(f"transformers has no {architecture}, and a repo's code is never run.")
        self._model = load_pretrained(getattr(transformers, architecture), config, weights)
        self.vocab_size: int = self._model.get_input_embeddings().num_embeddings
        modules = self._model.named_modules()
        self._linears = {name: each for name, each in modules if isinstance(each, torch.nn.Linear)}
        self.linear_shapes: Shapes = {
            name: (each.out_features, each.in_features) for name, each in self._linears.items()
        }
        self._classifies = classifies
        takes = signature(self._model.forward).parameters
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        if classifies:
            # Nothing is padded here. As in vLLM, a decoder scores its last token, whatever it is.
            self._model.config.pad_token_id = None
        elif "past_key_values" not in takes:
            raise LoadError(f"{architecture} has no key-value cache. Serve it with vLLM.")

    def new_cache(self) -> TransformersCache:
        return TransformersCache()

    def forward(self, inputs: Sequence[ModelInput[TransformersCache]]) -> list[Floats]:
        logits = []
        for cache, tokens, adapter, every in inputs:
            with torch.inference_mode(), ExitStack() as hooks:
                for name, change in adapter.layers.items() if adapter else ():
                    hook = partial(_adapted_output, change)
                    hooks.enter_context(self._linears[name].register_forward_hook(hook))
                logits.append(self._logits(cache, torch.from_numpy(tokens), every).numpy())
        return logits

    def _logits(self, cache: TransformersCache, tokens: torch.Tensor, every_position: bool) -> Any:
        if self._classifies:
            return self._model(tokens).logits
        kept = {} if every_position else self._last_only
        output = self._model(tokens, past_key_values=cache.past, use_cache=True, **kept)
        cache.past = output.past_key_values
        return output.logits[0] if every_position else output.logits[:, -1]
