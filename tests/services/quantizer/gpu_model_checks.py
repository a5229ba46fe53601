"""Calibrates and runs a small model on a device, and compares the results with the CPU's."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tests.services.quantizer import reference
from tiltyard_quantizer.fidelity.forward import predict
from tiltyard_quantizer.fidelity.weights import Weights
from tiltyard_quantizer.planning.profiles import CALIBRATED_PROFILES, Scheme

_STORED = {"I8": torch.int8, "I32": torch.int32, "BF16": torch.bfloat16}


def log_probabilities(model, weights, sequences):
    """They come from transformers, on the CPU and in float32."""
    whole = AutoModelForCausalLM.from_config(LlamaConfig(**model.config), dtype=torch.float32)
    whole.load_state_dict(weights)
    with torch.no_grad():
        return whole(torch.tensor(sequences)).logits[:, :-1].flatten(0, 1).log_softmax(-1)


def _restored(step, values, scales):
    def read(data, output):
        return torch.frombuffer(data, dtype=_STORED[output.dtype]).view(output.shape)

    values = read(values, step.outputs[0])
    return reference.dequantize(values, read(scales, step.outputs[1])) if scales else values


def check_calibration(model, device, tokens):
    """Devices round their products differently, so the harm is compared, and not the bytes."""
    held_out = model.sequences(512, seed=1)
    expected = log_probabilities(model, model.weights, held_out)

    def divergence(weights):
        found = log_probabilities(model, weights, held_out)
        return (expected.exp() * (expected - found)).sum(-1).mean().item()

    def calibrated(profile, where):
        made = model.calibrated(profile, where, tokens)
        return divergence({each[0].tensor.name: _restored(*each) for each in made})

    rounded = {
        name: reference.dequantize(*reference.quantize(weight, Scheme("int4", 128))[:2])
        for name, weight in model.weights.items()
        if "_proj" in name
    }
    plain = divergence(model.weights | rounded)
    for profile in CALIBRATED_PROFILES:
        on_cpu, on_device = calibrated(profile, "cpu"), calibrated(profile, device)
        print(f"{profile}: KL {on_device:.2e} on {device}, {on_cpu:.2e} on the CPU")
        assert on_device < 1.25 * on_cpu, f"{profile} is worse on {device}"
        assert on_device < plain, f"{profile} is no better than plain w4a16's {plain:.2e}"


def check_fidelity(model, device):
    sequences, warnings = model.sequences(512, seed=1), []
    weights = Weights(model, model.config, model.checkpoint.tensors)
    found = predict(weights, sequences, device, top=20, warn=warnings.append)
    assert not warnings, warnings
    expected, logprobs = log_probabilities(model, model.weights, sequences), found.logprobs
    for same in (expected.topk(20).values, expected.gather(1, torch.tensor(found.tokens).long())):
        torch.testing.assert_close(torch.tensor(logprobs), same, rtol=0, atol=1e-3)
