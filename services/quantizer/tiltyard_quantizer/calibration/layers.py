"""`LayeredModel` runs a transformers model with only one layer in memory at a time."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoModel

from tiltyard_quantizer.inspection.configs import Config
from tiltyard_quantizer.inspection.headers import Tensor

Read = Callable[[Tensor], torch.Tensor]
# A batch is one sequence of tokens, or several of one length.
Batch = list[int] | list[list[int]]

# Checkpoints store experts one by one, and transformers holds them fused.
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)[._]weight")
_EXPERT_PARTS = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}
_DOWN = ("down_proj", "w2")


def language_config(config: Config) -> Any:
    fields = json.loads(json.dumps(config), object_hook=_decoded)
    return CONFIG_MAPPING[config["model_type"]].from_dict(fields).get_text_config()


def _decoded(entry: dict[str, Any]) -> Any:
    """transformers saves an infinite number in a config as `{"__float__": "Infinity"}`."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


class LayeredModel:
    def __init__(self, config: Any, device: str) -> None:
        self._device = device
        with torch.device("meta"):
            self._model = AutoModel.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
        self._model.eval()
        self._path, self._stack = next(
            (path, module)
            for path, module in self._model.named_modules()
            if isinstance(module, nn.ModuleList) and len(module) == config.num_hidden_layers
        )
        self.layers = list(self._stack)
        self._states: list[torch.Tensor] = []
        self._calls: list[list[tuple[tuple[Any, ...], dict[str, Any]]]] = []
        self._prefix = ""

    def embed(
        self, tensors: list[Tensor], example: str, read: Read, sequences: Sequence[Batch]
    ) -> None:
        """Embeds the sequences, and records the masks and positions that each layer receives.

        `example` names a tensor of any layer, which shows how the checkpoint prefixes its names.
        """
        self._prefix = example[: example.index(f"{self._path}.")]
        recorders = [_Recorder() for _ in self.layers]
        for index, recorder in enumerate(recorders):
            self._stack[index] = recorder
        self._materialize(self._model)
        wanted = self._model.state_dict()
        found = {name: t for t in tensors if (name := t.name.removeprefix(self._prefix)) in wanted}
        _raise_if_missing(name for name in wanted if name not in found and "embed" in name)
        for name, tensor in found.items():
            wanted[name].copy_(read(tensor))
        recorders[-1].is_last = True
        for sequence in sequences:
            with suppress(_StopForward):
                tokens = torch.atleast_2d(torch.tensor(sequence, device=self._device))
                self._model(tokens, use_cache=False)
        self._states = [arguments[0] for arguments, _ in recorders[0].calls]
        self._calls = [[(a[1:], k) for a, k in recorder.calls] for recorder in recorders]
        for recorder in recorders:
            recorder.calls.clear()
        self._model.to("meta")
        for index, layer in enumerate(self.layers):
            self._stack[index] = layer

    def load(self, index: int, tensors: list[Tensor], read: Read) -> dict[str, torch.Tensor]:
        """Loads a layer. Returns views of its weights, by their names in the checkpoint."""
        layer, prefix = self.layers[index], self._layer_prefix(index)
        self._materialize(layer)
        state, views, filled = layer.state_dict(), {}, set()
        for tensor in tensors:
            if tensor.name.startswith(prefix) and (
                target := _find_parameter(
                    state, tensor.name[len(prefix) :], self._transposes(tensor)
                )
            ):
                views[tensor.name] = target[1].copy_(read(tensor))
                filled.add(target[0])
        _raise_if_missing(
            prefix + name for name, _ in layer.named_parameters() if name not in filled
        )
        return views

    def _layer_prefix(self, index: int) -> str:
        return f"{self._prefix}{self._path}.{index}."

    def _transposes(self, tensor: Tensor) -> bool:
        """Tells whether transformers holds a matrix as [in, out], as its checkpoint did."""
        return bool(tensor.transposed) and self._model.config.model_type != "qwen3_vl_moe_text"

    def run(self, index: int, after_each: Callable[[], None]) -> list[torch.Tensor]:
        outputs = []
        for batch in range(len(self._states)):
            outputs.append(self.run_batch(index, batch))
            after_each()
        return outputs

    def run_batch(self, index: int, batch: int) -> torch.Tensor:
        arguments, keywords = self._calls[index][batch]
        output = self.layers[index](self._states[batch], *arguments, **keywords)
        hidden: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
        return hidden

    def states(self, batch: int) -> torch.Tensor:
        return self._states[batch]

    def set_states(self, batch: int, hidden: torch.Tensor) -> None:
        self._states[batch] = hidden

    @property
    def device(self) -> torch.device:
        return torch.device(self._device)

    @property
    def has_lean_layers(self) -> bool:
        """Plain attention and the scans of state-space layers take far more memory for a token."""
        names = (name for layer in self.layers for name, _ in layer.named_parameters())
        scans = any(name.endswith("A_log") for name in names)
        return self._model.config._attn_implementation == "sdpa" and not scans

    def advance_past(self, index: int, after_each: Callable[[], None]) -> None:
        """Passes the hidden states through the layer's current weights, and frees the layer."""
        self._states = self.run(index, after_each) if index + 1 < len(self.layers) else []
        self.layers[index].to("meta")

    def _materialize(self, module: nn.Module) -> None:
        """A buffer that nothing computes is left as NaN, so that it cannot pass for a result."""
        module.to_empty(device=self._device)
        buffers = [each.fill_(torch.nan) for each in module.buffers() if each.is_floating_point()]
        for part in module.modules():
            # Rotary frequencies and the like are computed, and are in no checkpoint.
            if next(part.buffers(recurse=False), None) is not None:
                self._model._init_weights(part)
        # Falcon-H1 fills its layers' buffers from the top.
        bare = next(self._model.parameters(recurse=False), None) is None
        if bare and module is not self._model and any(each.isnan().any() for each in buffers):
            self._model._init_weights(self._model)


class _StopForward(Exception):
    """This ends the forward pass at the last layer, since the rest need not run."""


class _Recorder(nn.Module):
    """A recorder replaces a layer, and records the arguments that it is called with."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        self.is_last = False

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        # Only the first layer's hidden states matter, so the others may be given anything.
        arguments = arguments or (keywords.pop("hidden_states"),)
        self.calls.append((arguments, keywords))
        if self.is_last:
            raise _StopForward
        # A model that expects a tuple takes [0] of this, which the added axis allows for.
        return arguments[0][None] if arguments[0].dim() < 4 else arguments[0]


def _find_parameter(
    state: dict[str, torch.Tensor], name: str, transposed: bool
) -> tuple[str, torch.Tensor] | None:
    """Returns the parameter that a checkpoint's tensor belongs to, and the slice that it fills."""
    for known in (
        name,
        name.replace("block_sparse_moe.", "mlp."),
        name.replace("router.layer.", "router."),
    ):
        if known in state:
            return known, state[known].T if transposed else state[known]
        if (expert := _EXPERT.fullmatch(known)) and f"{expert[1]}.down_proj" in state:
            gated = f"{expert[1]}.gate_up_proj" in state
            up = "gate_up_proj" if gated else "up_proj"
            fused = f"{expert[1]}.{'down_proj' if expert[3] in _DOWN else up}"
            matrix = state[fused][int(expert[2])]
            matrix = matrix.T if transposed else matrix
            half = _EXPERT_PARTS.get(expert[3]) if gated else None
            return fused, matrix if half is None else matrix.chunk(2)[half]
    return None


def _raise_if_missing(missing: Iterable[str]) -> None:
    if name := next(iter(missing), None):
        raise LookupError(f"the checkpoint has no {name}")
