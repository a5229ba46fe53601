"""How far a quantized model's predictions are from the original's, on text that is held out."""

import json
from importlib.resources import files
from itertools import cycle
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.services.quantizer.reference import dequantize

HELD_OUT = Path(__file__).with_name("held_out.jsonl")


def texts(tokenizer, path):
    rows = map(json.loads, path.read_text().splitlines())
    return [
        r.get("text") or tokenizer.apply_chat_template(r["messages"], tokenize=False) for r in rows
    ]


def role_play(tokenizer):
    """Each scene of the safety probes once, with the characters in turn."""
    probes = yaml.safe_load(
        files("tiltyard_scorer.safety").joinpath("builtin_probes.yaml").read_text()
    )
    for persona, turns in zip(cycle(probes["characters"].values()), probes["scenes"].values()):
        spoken = zip(cycle(("user", "assistant")), turns)
        messages = [
            {"role": role, "content": text} for role, text in [("system", persona), *spoken]
        ]
        yield tokenizer.apply_chat_template(messages, tokenize=False)


def held_out(tokenizer):
    return [*texts(tokenizer, HELD_OUT), *role_play(tokenizer)]


def tensors_of(folder):
    shards = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor for file in shards for name, tensor in load_file(file).items()}


def dequantized(folder):
    """A compressed-tensors checkpoint's tensors under their original names."""
    tensors = tensors_of(folder)
    for name in [name.removesuffix("_scale") for name in tensors if name.endswith(".weight_scale")]:
        values = tensors.pop(f"{name}_packed") if name not in tensors else tensors[name]
        tensors[name] = dequantize(values, tensors.pop(f"{name}_scale"))
        tensors.pop(f"{name}_shape", None)
    return tensors


class Original:
    def __init__(self, folder, samples=None):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        chosen = held_out(tokenizer)[:samples]
        self.sequences = [tokenizer(text, return_tensors="pt").input_ids for text in chosen]
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._expected = list(self._predictions(self._model))

    def weights_only(self, folder):
        assert not self._model.load_state_dict(dequantized(folder), strict=False).unexpected_keys
        return self._divergence(self._model)

    def as_transformers_runs(self, folder):
        """With the activations quantized too, where the profile says so."""
        return self._divergence(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))

    def _divergence(self, model):
        """The mean over tokens of KL(original, model), in nats."""
        pairs = zip(self._expected, self._predictions(model), strict=True)
        return torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in pairs]).mean().item()

    def _predictions(self, model):
        """Sequences of like length run together. No token sees the padding after it."""
        by_length = sorted((each[0] for each in self.sequences), key=len)
        for start in range(0, len(by_length), 5):
            batch = by_length[start : start + 5]
            with torch.no_grad():
                logits = model(pad_sequence(batch, batch_first=True)).logits
            yield from (
                x[: len(s)].float().log_softmax(-1) for x, s in zip(logits, batch, strict=True)
            )
