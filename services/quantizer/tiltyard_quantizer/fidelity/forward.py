"""This module runs a model in float32 with one layer in memory at a time, and keeps its top tokens.

It needs only torch, transformers and numpy.
"""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from tiltyard_chassis.errors import StoppedError, TiltyardError
from tiltyard_chassis.fidelity import REFERENCE_TOP, UnmeasurableError
from tiltyard_chassis.fidelity.predictions import Predictions
from tiltyard_quantizer.calibration.layers import LayeredModel, language_config
from tiltyard_quantizer.fidelity.weights import Weights
from tiltyard_quantizer.inspection.headers import Tensor
from tiltyard_quantizer.inspection.names import in_other_tower, language_stacks, parent_of
from tiltyard_quantizer.inspection.structure import OUTPUT_HEAD, token_embedding

Progress = Callable[[int, int], None]
"""This is called often, with the layers done and their total. It may block, or raise to stop."""

_VOCABULARY_BLOCK = 4096


def predict(
    weights: Weights,
    sequences: list[list[int]],
    device: str = "cpu",
    progress: Progress = lambda done, total: None,
    top: int = REFERENCE_TOP,
    warn: Callable[[str], None] = lambda warning: None,
) -> Predictions:
    """Raises UnmeasurableError for a model that cannot be run like this.

    If a GPU fails, `warn` is called, and then the CPU does the work unless that raises.
    """
    name = weights.source.name
    try:
        with torch.no_grad():
            model = _StreamedModel(weights, device, progress)
            tokens, logprobs = model.top_tokens(model.outputs(sequences), top)
    except (TiltyardError, StoppedError):
        raise
    except Exception as error:
        # A full GPU raises several kinds of error, and so does each architecture that cannot run.
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:300]
        if device == "cpu" and isinstance(error, torch.OutOfMemoryError | MemoryError):
            cause = f"One layer of {name} does not fit the quantizer's memory."
            raise UnmeasurableError(cause, "Give it more.") from None
        if device == "cpu":
            raise UnmeasurableError(
                f"{name} cannot be run one layer at a time ({reason}).",
                "Compare its replies with the original's instead.",
            ) from error
    else:
        if not logprobs[:, 0].isfinite().all():
            raise UnmeasurableError(f"{name} predicts NaN.", "Check its weights.")
        return Predictions(sequences, tokens.int().cpu().numpy(), logprobs.cpu().numpy())
    finally:
        model = None  # type: ignore[assignment]
        if device != "cpu":
            # An engine may be about to start on this GPU.
            gc.collect()
            torch.cuda.empty_cache()
    warn(f"{device} could not measure fidelity ({reason}), so the CPU does.")
    return predict(weights, sequences, "cpu", progress, top)


class _StreamedModel(LayeredModel):
    """This runs the model's own forward pass, so layers may pass each other anything. Hooks load
    each layer just before it runs, and free it afterwards."""

    def __init__(self, weights: Weights, device: str, progress: Progress) -> None:
        self._config = language_config(weights.config)
        super().__init__(self._config, device)
        self._weights, self._progress, self._done = weights, progress, 0
        self._prefix = parent_of(language_stacks(weights.tensors)[0])
        self._prefix = self._prefix.removesuffix(parent_of(f"{self._path}."))
        self._stored = self._by_loaded_name(weights.tensors)
        self._renamed = [tensor._replace(name=name) for name, tensor in self._stored.items()]
        if not (embedding := token_embedding(weights.tensors)):
            raise LookupError("the checkpoint has no token embedding")
        self._embedding = embedding

    def _by_loaded_name(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        """transformers renames some families' tensors as it loads them."""
        known, changes = self._model.state_dict(), get_model_conversion_mapping(self._model)
        renamings = [each for each in changes if isinstance(each, WeightRenaming)]

        def loaded(name: str) -> str:
            inner = name.removeprefix(self._prefix)
            if not name.startswith(self._prefix) or inner in known:
                return name
            renamed, _ = rename_source_key(inner, renamings, [])
            return f"{self._prefix}{renamed}" if renamed in known else name

        return {loaded(tensor.name): tensor for tensor in tensors}

    def outputs(self, sequences: list[list[int]]) -> Any:
        """Returns the model's output, with a hidden state for each token that has a next one."""
        lengths = torch.tensor([len(each) - 1 for each in sequences], device=self._device)
        # No token attends to those after it, so padding at the end needs no mask.
        inputs = [torch.tensor(each[:-1], device=self._device) for each in sequences]
        batch = nn.utils.rnn.pad_sequence(inputs, batch_first=True, padding_value=sequences[0][-1])
        self._load_all_but_layers(batch.unique())
        for index, layer in enumerate(self.layers):
            layer.register_forward_pre_hook(partial(self._load_layer, index))
            layer.register_forward_hook(self._free_layer)
            for part in layer.modules():
                part.register_forward_pre_hook(self._report)
        output = self._model(batch, use_cache=False)
        real = torch.arange(batch.shape[1], device=self._device) < lengths[:, None]
        return type(output)(last_hidden_state=output.last_hidden_state[real][None])

    def _load_all_but_layers(self, used: torch.Tensor) -> None:
        """Of the embedding, which may be larger than any layer, only the used rows are kept."""
        table = self._model.get_input_embeddings()
        table.weight = nn.Parameter(torch.empty(len(used), table.weight.shape[1], device="meta"))
        table.padding_idx = None
        table.register_forward_pre_hook(lambda _, given: torch.searchsorted(used, given[0]))
        for index in range(len(self.layers)):
            self._stack[index] = nn.Identity()
        self._materialize(self._model)
        parameters = dict(self._model.named_parameters())
        for name, target in self._model.state_dict(keep_vars=True).items():
            stored = self._stored.get(self._prefix + name)
            if target is table.weight:
                for first, block in self._weights.row_blocks(self._embedding, _VOCABULARY_BLOCK):
                    inside = (used >= first) & (used < first + len(block))
                    target[inside] = block[used[inside].cpu() - first].to(target)
                    self._report()
            elif stored:
                target.copy_(self._weights.read(stored))
            elif name in parameters:
                raise LookupError(f"the checkpoint has no {self._prefix}{name}")
        for index, layer in enumerate(self.layers):
            self._stack[index] = layer

    def _load_layer(self, index: int, layer: nn.Module, _: Any) -> None:
        def read(tensor: Tensor) -> torch.Tensor:
            self._report()
            return read_stored(self._stored[tensor.name])

        own = [each for each in self._renamed if each.name.startswith(self._layer_prefix(index))]
        with self._weights.reading(own) as read_stored:
            views = self.load(index, own, read)
        filled = {view.untyped_storage().data_ptr() for view in views.values()}
        for key, value in layer.state_dict().items():
            if value.untyped_storage().data_ptr() not in filled:
                raise LookupError(f"the checkpoint has no {key} for layer {index}")
        names = {view.data_ptr(): self._stored[name].name for name, view in views.items()}
        for part in layer.modules():
            weight = getattr(part, "weight", None)
            name = names.get(weight.data_ptr()) if isinstance(weight, torch.Tensor) else None
            if name and (rounding := self._weights.input_rounding(name)):
                part.register_forward_pre_hook(partial(_round_input, rounding))

    def _free_layer(self, layer: nn.Module, *_: Any) -> None:
        layer.to("meta")
        self._done += 1

    def _report(self, *_: Any) -> None:
        self._progress(min(self._done, len(self.layers)), len(self.layers) + 1)

    def top_tokens(self, outputs: Any, top: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Applies the head to one block of the vocabulary at a time."""
        heads = (t for t in self._weights.tensors if OUTPUT_HEAD.search(t.name))
        head = next((t for t in heads if not in_other_tower(t.name)), self._embedding)
        bias = self._stored.get(f"{head.name.removesuffix('weight')}bias")
        biases = self._weights.read(bias).to(self._device, torch.float32) if bias else None
        logits_of, states = self._head_of(outputs), outputs.last_hidden_state[0]
        best = states.new_empty(len(states), 0)
        tokens, totals = best.long(), []
        vocabulary = head._replace(
            shape=(min(head.shape[0], self._config.vocab_size), head.shape[1])
        )
        for first, block in self._weights.row_blocks(vocabulary, _VOCABULARY_BLOCK):
            self._report()
            linear = nn.Linear(1, 1, bias=False, device="meta")
            linear.weight = nn.Parameter(block.to(self._device, torch.float32))
            if biases is not None:
                linear.bias = nn.Parameter(biases[first : first + len(block)])
            logits = logits_of(linear)[0].float()
            totals.append(logits.logsumexp(1))
            values, indices = logits.topk(min(top, logits.shape[1]), sorted=False)
            best, tokens = torch.cat([best, values], 1), torch.cat([tokens, indices + first], 1)
            best, kept = best.topk(min(top, best.shape[1]))
            tokens = tokens.gather(1, kept)
        return tokens, (best - torch.stack(totals).logsumexp(0)[:, None]).clamp(min=-9999)

    def _head_of(self, outputs: Any) -> Callable[[nn.Linear], torch.Tensor]:
        """Some families scale or cap their logits, so the family's own class computes them."""
        if type(self._config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            return lambda linear: linear(outputs.last_hidden_state)
        with torch.device("meta"):
            whole = AutoModelForCausalLM.from_config(self._config, trust_remote_code=False).eval()
        for body in whole.modules():
            if body is not whole and isinstance(body, PreTrainedModel):
                body.forward = lambda *_, **__: outputs
        ignored = torch.zeros(outputs.last_hidden_state.shape[:2], device=self._device).long()

        def logits(linear: nn.Linear) -> Any:
            whole.set_output_embeddings(linear)
            return whole(ignored, use_cache=False).logits

        return logits


def _round_input(
    rounding: Callable[[torch.Tensor], torch.Tensor], _: nn.Module, given: tuple[Any, ...]
) -> tuple[Any, ...]:
    return rounding(given[0]), *given[1:]
