"""A plan fixes the layout of every shard of the artifact, from the source's headers alone.

It does not depend on the machine, so any replica can finish what another began.
"""

import json
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from tiltyard_chassis.errors import BadInputError
from tiltyard_quantizer.inspection.checkpoint import CONFIG, INDEX, SINGLE_FILE, ModelCheckpoint
from tiltyard_quantizer.inspection.configs import architecture, text_config
from tiltyard_quantizer.inspection.families import family_of
from tiltyard_quantizer.inspection.headers import ITEM_BYTES, Tensor, encode_header
from tiltyard_quantizer.inspection.names import LAYER, in_other_tower
from tiltyard_quantizer.planning.experts import split_experts
from tiltyard_quantizer.planning.ignore import is_expert
from tiltyard_quantizer.planning.layouts import (
    CONV1D_TYPES,
    as_stored,
    conv1d_as_linear,
    quantized_outputs,
)
from tiltyard_quantizer.planning.profiles import (
    CALIBRATED_PROFILES,
    GROUP_SIZES,
    WEIGHT_TYPES,
    quantization_config,
)
from tiltyard_quantizer.planning.selection import Selection, select

# A shard is the unit of parallel work and of resuming. These count the source's bytes.
TARGET_SHARDS = 16
MIN_SHARD_BYTES = 2**25
MAX_SHARD_BYTES = 2**30

# transformers wants these families' experts one by one in any quantized checkpoint.
SPLIT_BY_TRANSFORMERS = ("llama4_text",)


class NothingToQuantizeError(BadInputError):
    """The profile would leave every weight of the model as it is."""


class Step(NamedTuple):
    """A step maps a source tensor to itself, or to values, scales and (for int4) a shape."""

    tensor: Tensor
    outputs: tuple[Tensor, ...]

    @property
    def quantizes(self) -> bool:
        return len(self.outputs) > 1


class Shard(NamedTuple):
    file: str
    ranges: list[list[Step]]
    """Each list of steps is contiguous in the source, so one request reads it."""
    layout: list[Tensor]
    """The output tensors are listed in file order."""
    header: bytes

    @property
    def steps(self) -> list[Step]:
        return [step for steps in self.ranges for step in steps]

    @property
    def size(self) -> int:
        return len(self.header) + sum(output.size for output in self.layout)

    @property
    def source_bytes(self) -> int:
        return sum(step.tensor.size for step in self.steps)


class Plan(NamedTuple):
    checkpoint: ModelCheckpoint
    profile: str
    selection: Selection
    shards: list[Shard]
    small_files: dict[str, bytes]
    """config.json comes last, because no loader starts without it."""

    @property
    def steps(self) -> list[Step]:
        return [step for shard in self.shards for step in shard.steps]

    @property
    def source_size(self) -> int:
        """The source's size counts the same kinds of file as the artifact's."""
        return self.size + sum(
            step.tensor.size - sum(output.size for output in step.outputs) for step in self.steps
        )

    @property
    def loaded_size(self) -> int:
        """vLLM holds this much on its GPUs. It skips the other towers, and halves fp32."""
        config = self.checkpoint.config
        skips = bool(config.get("vision_config") or config.get("audio_config"))
        return sum(
            output.size // (2 if output.dtype == "F32" else 1)
            for shard in self.shards
            for output in shard.layout
            if not (skips and in_other_tower(output.name))
        )

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards) + sum(map(len, self.small_files.values()))


def make_plan(
    checkpoint: ModelCheckpoint, profile: str, max_group_size: int = GROUP_SIZES[0]
) -> Plan:
    model_type = checkpoint.config["model_type"]
    tensors, selection = _select_tensors(checkpoint, profile, max_group_size)
    if calibrated := profile in CALIBRATED_PROFILES:
        tensors = sorted(tensors, key=lambda tensor: layer_of(tensor.name))
    steps = [
        Step(tensor, quantized_outputs(tensor, selection.scheme, model_type))
        if selection.scheme and tensor.name in selection.quantized
        else Step(tensor, (tensor,))
        for tensor in tensors
    ]
    groups = _split_into_shards(steps, whole_layers=calibrated)
    files = [f"model-{n + 1:05}-of-{len(groups):05}.safetensors" for n in range(len(groups))]
    shards = [
        # Calibration reads a layer's matrices ahead by itself, so no range may include them.
        make_shard(file, [[step] for step in group] if calibrated else _byte_ranges(group))
        for file, group in zip(files if groups[1:] else [SINGLE_FILE], groups, strict=True)
    ]

    config = {key: value for key, value in checkpoint.config.items() if key != "auto_map"}
    if selection.scheme:
        config["quantization_config"] = quantization_config(selection.scheme, selection.ignore)
    small_files = dict(checkpoint.auxiliary_files)
    if len(shards) > 1:
        weight_map = {output.name: shard.file for shard in shards for output in shard.layout}
        total = sum(output.size for shard in shards for output in shard.layout)
        small_files[INDEX] = _json({"metadata": {"total_size": total}, "weight_map": weight_map})
    small_files[CONFIG] = _json(config)
    return Plan(checkpoint, profile, selection, shards, small_files)


def layer_of(name: str) -> int:
    """Returns the index of the layer that a tensor is in, or -1."""
    return int(found[1]) if (found := LAYER.search(name)) else -1


def _select_tensors(
    checkpoint: ModelCheckpoint, profile: str, max_group_size: int
) -> tuple[list[Tensor], Selection]:
    """Returns the source's tensors as the matrices that vLLM loads, and those to quantize."""
    config, weight_type = checkpoint.config, WEIGHT_TYPES[profile]
    if weight_type is None:
        return checkpoint.tensors, select(checkpoint.tensors, None)
    if checkpoint.quantization:
        raise BadInputError(
            f"{checkpoint.source.name} is already quantized ({checkpoint.quantization}).",
            "Use the original bf16, fp16 or fp32 model, or the profile `none` to keep this one.",
        )
    kind = str(text_config(config).get("model_type"))
    is_conv1d = kind in CONV1D_TYPES
    tensors = (
        conv1d_as_linear(checkpoint.tensors)
        if is_conv1d
        else split_experts(checkpoint.tensors, kind)
    )
    selection = select(tensors, weight_type, max_group_size)
    if is_conv1d:
        tensors = [t if t.name in selection.quantized else as_stored(t) for t in tensors]
    elif not (
        family_of(config).merges_experts
        or kind in SPLIT_BY_TRANSFORMERS
        or len(tensors) == len(checkpoint.tensors)
        or any(is_expert(tensor) and tensor.name in selection.quantized for tensor in tensors)
    ):
        # Experts that stay as they are also stay fused, so that transformers loads them.
        tensors = checkpoint.tensors
        selection = select(tensors, weight_type, max_group_size)
    if not selection.scheme:
        raise _nothing_to_quantize(checkpoint, profile, selection)
    return tensors, selection


def _nothing_to_quantize(
    checkpoint: ModelCheckpoint, profile: str, selection: Selection
) -> NothingToQuantizeError:
    in_layers = (t for t in checkpoint.tensors if LAYER.search(t.name) and t.name in selection.kept)
    largest = max(in_layers, key=lambda tensor: tensor.elements, default=None)
    why = (
        f"{largest.name} is kept: {selection.kept[largest.name]}" if largest else "it has no layers"
    )
    other = "w8a8 or " if "do not divide" in why else ""
    return NothingToQuantizeError(
        f"{profile} would quantize nothing in {checkpoint.source.name}, a "
        f"{architecture(checkpoint.config)} ({why}).",
        f"Use the profile {other}`none`, which serves the weights as they are.",
    )


def breaks_alignment(output: Tensor) -> bool:
    """Tells whether an output must go at its file's end, to keep every tensor aligned for mmap."""
    return output.size % 8 != 0


def _split_into_shards(steps: Sequence[Step], *, whole_layers: bool) -> list[list[Step]]:
    """A calibrated layer's tensors suit only one another, so a resumed job needs all or none."""
    total = sum(step.tensor.size for step in steps)
    target = min(max(total // TARGET_SHARDS, MIN_SHARD_BYTES), MAX_SHARD_BYTES)
    groups: list[list[Step]] = [[]]
    filled = 0
    for step in steps:
        is_full = filled > target // 8 and filled + step.tensor.size // 2 > target
        if is_full and whole_layers:
            is_full = not layer_of(groups[-1][-1].tensor.name) == layer_of(step.tensor.name) >= 0
        if is_full and not _shares_bytes_with_previous(step):
            groups.append([])
            filled = 0
        groups[-1].append(step)
        filled += step.tensor.size
    return groups


def _shares_bytes_with_previous(step: Step) -> bool:
    """Tells whether a step's tensor is a later part of a transposed matrix, which is read once."""
    return bool(step.tensor.transposed and step.tensor.transposed.first_column)


def _byte_ranges(steps: Sequence[Step]) -> list[list[Step]]:
    ranges = [[steps[0]]]
    for before, step in pairwise(steps):
        follows = (step.tensor.file, step.tensor.start) == (before.tensor.file, before.tensor.stop)
        if not (follows or _shares_bytes_with_previous(step)):
            ranges.append([])
        ranges[-1].append(step)
    return ranges


def make_shard(file: str, ranges: list[list[Step]]) -> Shard:
    layout = sorted(
        (output for steps in ranges for step in steps for output in step.outputs),
        key=lambda output: (1, -ITEM_BYTES[output.dtype]) if breaks_alignment(output) else (0, 0),
    )
    return Shard(file, ranges, layout, encode_header(layout))


def _json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
