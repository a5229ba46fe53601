"""`tiltyard quantize --measure`."""

import json

import pytest
import torch

from tests.services.quantizer.family_checks import by_transformers
from tiltyard.commands.standalone.quantize import quantize
from tiltyard_chassis.errors import BadInputError
from tiltyard_chassis.fidelity.summary import conversations_of
from tiltyard_chassis.prompting.model_files import read_model_files
from tiltyard_quantizer.fidelity.text import fidelity_text, token_sequences

pytestmark = pytest.mark.filterwarnings("ignore")


def whole_vocabulary(source, artifact):
    """compressed-tensors quantizes the activations, where the profile does."""
    files = read_model_files({each.name: each.read_bytes() for each in source.iterdir()}.get)
    sequences = token_sequences(fidelity_text(None, 1024, None, print), files)
    with torch.no_grad():
        p, q = (
            torch.cat([model(torch.tensor([s])).logits[0, :-1] for s in sequences]).log_softmax(-1)
            for model in map(by_transformers, (source, artifact))
        )
    return (p.exp() * (p - q)).sum(1)[conversations_of(sequences) >= 0].mean().item()


@pytest.mark.parametrize("profile", ["w8a8", "fp8", "w4a16"])
def test_it_is_near_the_divergence_that_transformers_gives(tiny_llama, tmp_path, capsys, profile):
    quantize(str(tiny_llama), tmp_path / "out", profile, measure_tokens=1024, as_json=True)
    shown = json.loads(capsys.readouterr().out)
    found, alone = shown["fidelity"], shown["fidelity_weights_only"]
    assert found["kl"] == pytest.approx(whole_vocabulary(tiny_llama, tmp_path / "out"), rel=0.1)
    assert alone is None if profile == "w4a16" else alone["kl"] < 0.7 * found["kl"]


def test_what_cannot_be_measured_is_refused_before_anything_is_written(
    tiny_llama, tiny_classifier, tmp_path
):
    with pytest.raises(BadInputError, match="is a classifier"):
        quantize(str(tiny_classifier), tmp_path / "out", measure=True)
    with pytest.raises(BadInputError, match=r"absent\.jsonl"):
        quantize(str(tiny_llama), tmp_path / "out", measure_text=tmp_path / "absent.jsonl")
    assert not (tmp_path / "out").exists()
