"""A synthetic Llama in host memory, and calibration of it with no disk, store or checksums."""

import json
from contextlib import nullcontext
from itertools import accumulate

import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.llama_files import config_of, shapes
from tiltyard_quantizer.calibration import Calibration
from tiltyard_quantizer.calibration.backend import CalibratedBackend
from tiltyard_quantizer.calibration.finished_shards import FinishedShards
from tiltyard_quantizer.inspection.checkpoint import ModelCheckpoint
from tiltyard_quantizer.inspection.headers import Tensor
from tiltyard_quantizer.planning.plan import make_plan

SAMPLE_TOKENS = 256


class Cursor:
    """Reads or writes a tensor's bytes in order. NumPy copies without the interpreter's lock."""

    def __init__(self, tensor):
        self.rest = tensor.view(-1).view(torch.uint8).numpy()

    def take(self, buffer):
        part, self.rest = self.rest[: len(buffer)], self.rest[len(buffer) :]
        return torch.frombuffer(buffer, dtype=torch.uint8).numpy(), part

    def fill(self, buffer):
        theirs, mine = self.take(buffer)
        theirs[:] = mine

    def write(self, buffer):
        theirs, mine = self.take(buffer)
        mine[:] = theirs


class _Range:
    """Reads on from one tensor to the next. No single buffer may span two."""

    def __init__(self, tensors_at, position):
        self.tensors_at, self.position = tensors_at, position

    def fill(self, buffer):
        if self.position in self.tensors_at:
            self.cursor = Cursor(self.tensors_at[self.position])
        self.cursor.fill(buffer)
        self.position += len(buffer)


class MemoryModel:
    """It is its own source, with one file."""

    name = version = "a synthetic Llama"
    revision, files, remote = None, ("model.safetensors",), False

    def __init__(self, sizes, vocabulary, device):
        torch.manual_seed(0)
        named = shapes(**sizes, vocabulary=vocabulary)
        self.weights = {name: _drawn(shape, device) for name, shape in named.items()}
        starts = accumulate((each.nbytes for each in self.weights.values()), initial=0)
        tensors = [
            Tensor(name, "BF16", shape, self.files[0], start)
            for (name, shape), start in zip(named.items(), starts, strict=False)
        ]
        self._at = {tensor.start: self.weights[tensor.name] for tensor in tensors}
        self.config = config_of(sizes, vocabulary)
        self.checkpoint = ModelCheckpoint(self, self.config, tensors, _tokenizer_files(vocabulary))

    def open(self, file, start, stop):
        return nullcontext(_Range(self._at, start))

    def sequences(self, tokens, seed):
        """Tokens are drawn by Zipf's law."""
        odds = 1 / torch.arange(1, self.config["vocab_size"] + 1)
        drawn = torch.multinomial(odds, tokens, True, generator=torch.Generator().manual_seed(seed))
        return [each.tolist() for each in drawn.split(SAMPLE_TOKENS)]

    def calibrated(self, profile, device, tokens):
        """Yields each step of the plan, with the bytes of its values and of its scales, if any."""
        plan = make_plan(self.checkpoint, profile)
        scheme, nothing = plan.selection.scheme, FinishedShards(None, "", [])
        samples = [" ".join(map(str, each)) for each in self.sequences(tokens, seed=0)]
        text = Calibration("synthetic", samples, tokens)
        backend = CalibratedBackend(plan, scheme, text, device, nothing, lambda count: None)
        for step in plan.steps:
            tensor = step.tensor
            with backend.open(tensor.file, tensor.start, tensor.stop) as reader:
                if step.quantizes:
                    values = bytearray()
                    scales = backend.quantize(tensor, scheme, reader, values.extend).scales
                    yield step, values, bytearray(scales)
                else:
                    reader.fill(memoryview(values := bytearray(tensor.size)))
                    yield step, values, None


def _drawn(shape, device):
    """Norms are uneven, so that some channels are far larger than others, as in a real model."""
    normal = torch.randn(shape, device=device, dtype=torch.bfloat16)
    return (normal * 0.02 if shape[1:] else normal.exp() / 2).cpu()


def _tokenizer_files(vocabulary):
    """Each token's text is its number."""
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(vocabulary)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
    }
