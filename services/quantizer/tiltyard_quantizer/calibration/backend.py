"""The calibrated backend works one layer at a time, as the shards ask for their tensors.

Each layer sees the outputs of the quantized layers before it. Memory follows one layer, and the
weights come straight from the source, with no copy on disk.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property

import torch

from tiltyard_chassis.errors import BadInputError, StoppedError, TiltyardError
from tiltyard_quantizer.backends import QuantizeResult, Write, not_finite_error, out_of_memory_error
from tiltyard_quantizer.calibration import Calibration, gptq
from tiltyard_quantizer.calibration.finished_shards import FinishedShards
from tiltyard_quantizer.calibration.hessians import Inputs
from tiltyard_quantizer.calibration.layers import LayeredModel, language_config
from tiltyard_quantizer.calibration.memory import release_freed_memory
from tiltyard_quantizer.calibration.precision import DTYPES
from tiltyard_quantizer.calibration.rounding import Rounded, pass_through, round_layer, round_matrix
from tiltyard_quantizer.calibration.smoothing import Smoother
from tiltyard_quantizer.calibration.tokens import (
    ROW_TOKENS,
    longest_sequence,
    packed_rows,
    token_sequences,
)
from tiltyard_quantizer.inspection.headers import Tensor
from tiltyard_quantizer.planning.plan import Plan, Step, layer_of
from tiltyard_quantizer.planning.profiles import SMOOTHED, Scheme, plain_profile
from tiltyard_quantizer.sources import ByteReader
from tiltyard_quantizer.sources.runs import RunReader

_ALL_DTYPES = DTYPES | {
    "F64": torch.float64,
    "I64": torch.int64,
    "I32": torch.int32,
    "BOOL": torch.bool,
}
_READ_BYTES = 2**24
_BATCH_TOKENS = 8192
_LAYERS_BETWEEN_RELEASES = 5


class CalibratedBackend:
    """This backend reads whole layers by itself. One thread must call it, in the plan's order."""

    reads_ahead = True
    files: Collection[str] = ()
    """No range that `open` gives can be read in parts."""

    def __init__(
        self,
        plan: Plan,
        scheme: Scheme,
        calibration: Calibration,
        device: str,
        stored: FinishedShards,
        advance: Callable[[int], None],
    ) -> None:
        self._plan = plan
        self._scheme = scheme
        self._calibration = calibration
        self._device = device
        self._stored = stored
        self._advance = advance
        self._layers: dict[int, list[Step]] = defaultdict(list)
        for step in plan.steps:
            self._layers[layer_of(step.tensor.name)].append(step)
        self._kept = {
            (s.tensor.file, s.tensor.start): s.tensor for s in plan.steps if not s.quantizes
        }
        self._batches = range(0)
        self._smoother: Smoother | None = None
        self._next = 0
        self._rounded: dict[Tensor, Rounded] = {}
        self._smoothed: dict[Tensor, torch.Tensor] = {}

    def quantize(
        self, tensor: Tensor, scheme: Scheme, reader: ByteReader, write: Write
    ) -> QuantizeResult:
        self._calibrate_up_to(tensor)
        values, scales, error, norm = self._rounded.pop(tensor)
        write(_bytes(values))
        self._advance(tensor.size)
        return QuantizeResult(_bytes(scales), error, norm)

    def open(self, file: str, start: int, stop: int) -> AbstractContextManager[ByteReader]:
        """Reads a tensor that is kept, as smoothing left it, and otherwise the source's bytes."""
        if self._plan.profile == SMOOTHED and (tensor := self._kept.get((file, start))):
            self._calibrate_up_to(tensor)
            if tensor in self._smoothed:
                return nullcontext(_MemoryReader(_bytes(self._smoothed.pop(tensor))))
        return self._plan.checkpoint.source.open(file, start, stop)

    def close(self) -> None:
        """Gives the GPU's memory back, since an engine may start on it next."""
        vars(self).pop("_model", None)
        self._smoother, self._rounded, self._smoothed = None, {}, {}
        if self._device != "cpu":
            gc.collect()
            torch.cuda.empty_cache()

    def _calibrate_up_to(self, tensor: Tensor) -> None:
        with torch.no_grad(), self._translate_errors():
            while self._next <= layer_of(tensor.name):
                self._calibrate_layer(self._next)
                self._next += 1
                if self._next % _LAYERS_BETWEEN_RELEASES == 0:
                    release_freed_memory()

    @cached_property
    def _model(self) -> LayeredModel:
        checkpoint = self._plan.checkpoint
        config = language_config(checkpoint.config)
        sequences = token_sequences(checkpoint, config, self._calibration)
        rows = packed_rows(sequences, min(ROW_TOKENS, longest_sequence(checkpoint)))
        model = LayeredModel(config, self._device)
        size = max(_BATCH_TOKENS // len(rows[0]), 1) if model.has_lean_layers else 1
        # The last batch matters most, so it is the full one.
        batches = [rows[start : start + size] for start in range(0, len(rows), size)][::-1]
        self._batches = range(len(batches))
        if self._plan.profile == SMOOTHED:
            heads = getattr(config, "num_attention_heads", 1)
            self._smoother = Smoother(model, batches, heads)
            batches += self._smoother.batches
        model.embed(checkpoint.tensors, min(self._plan.selection.quantized), self._read, batches)
        return model

    def _calibrate_layer(self, index: int) -> None:
        model, steps = self._model, {step.tensor: step for step in self._layers[index]}
        quantized = [tensor for tensor, step in steps.items() if step.quantizes]
        self._rounded, self._smoothed = {}, {}
        if index >= len(model.layers):  # A speculative head, which transformers does not run.
            for tensor in quantized:
                weight = self._read(tensor).to(self._device).float()
                self._rounded[tensor] = round_matrix(tensor, weight, self._scheme, Inputs(weight))
            return
        if all(step.outputs[0] in self._stored for step in steps.values()):
            model.load(index, list(steps), lambda tensor: self._restore(steps[tensor]))
            pass_through(model, index, self._batches, self._check_stop)
        else:
            with RunReader(self._plan.checkpoint.source, steps) as runs:
                views = model.load(index, list(steps), lambda t: self._read_from(runs.at(t), t))
            if self._smoother:
                kept = {
                    t: views[t.name] for t in steps if t.name in views and not steps[t].quantizes
                }
                changed = self._smoother.smooth(index, kept)
                self._smoothed = {t: kept[t].to(DTYPES[t.dtype]) for t in changed}
            matrices = {tensor: views[tensor.name] for tensor in quantized}
            self._rounded = round_layer(
                model, index, self._batches, matrices, self._scheme, self._check_stop
            )
        model.layers[index].to("meta")

    def _read(self, tensor: Tensor) -> torch.Tensor:
        with self._plan.checkpoint.source.open(tensor.file, tensor.start, tensor.stop) as reader:
            return self._read_from(reader, tensor)

    def _read_from(self, reader: ByteReader, tensor: Tensor) -> torch.Tensor:
        data = torch.empty(tensor.stop - tensor.start, dtype=torch.uint8)
        for block in data.split(_READ_BYTES):
            reader.fill(block.numpy().data)
            self._check_stop()
        values = data.view(_ALL_DTYPES[tensor.dtype])
        if tensor.transposed:
            columns, first = tensor.transposed
            values = values.view(-1, columns)[:, first : first + tensor.shape[0]].T.contiguous()
        values = values.view(tensor.shape)
        if tensor.shape and not _is_finite(values):
            raise not_finite_error(tensor)
        return values

    def _restore(self, step: Step) -> torch.Tensor:
        if not step.quantizes:
            return (
                self._read(step.tensor) if step.tensor.transposed else self._stored_as(step.tensor)
            )
        (rows, columns), (output, scales, *_) = step.tensor.shape, step.outputs
        data = torch.frombuffer(self._stored.read(output), dtype=torch.uint8)
        if self._scheme.bits == 4:
            values = gptq.unpack(data.view(rows, -1))
        else:
            values = data.view(torch.int8).view(output.shape)
        # Some layouts transpose the values, and repeat the scales.
        steps = self._stored_as(scales).flatten()[
            : rows * columns // (self._scheme.group_size or columns)
        ]
        return gptq.dequantize(values.T if output.transposed else values, steps.view(rows, -1))

    def _stored_as(self, output: Tensor) -> torch.Tensor:
        data = self._stored.read(output)
        return torch.frombuffer(data, dtype=_ALL_DTYPES[output.dtype]).view(output.shape)

    def _check_stop(self) -> None:
        self._advance(0)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (TiltyardError, StoppedError):
            raise
        except (torch.OutOfMemoryError, MemoryError):
            raise out_of_memory_error(self._device) from None
        except Exception as error:
            # Each architecture that cannot run a layer at a time raises a different error.
            reason = f"{type(error).__name__}: {error}".splitlines()[0][:300]
            raise BadInputError(
                f"{self._plan.checkpoint.source.name} cannot be calibrated ({reason}).",
                "Check that transformers loads it, or use the profile "
                f"{plain_profile(self._plan.profile)}.",
            ) from error


def _bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.contiguous().view(torch.uint8).flatten().cpu().numpy().data


def _is_finite(values: torch.Tensor) -> bool:
    """The extremes show any NaN or infinity, and are far quicker to find."""
    return not values.is_floating_point() or bool(torch.stack(values.aminmax()).isfinite().all())


class _MemoryReader:
    def __init__(self, data: memoryview) -> None:
        self._rest = data

    def fill(self, buffer: memoryview) -> None:
        buffer[:], self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
