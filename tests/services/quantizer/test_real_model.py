"""SmolLM2-135M-Instruct, in transformers and in real vLLM."""

from pathlib import Path

import httpx
import pytest

from tests.services.quantizer.divergence import Original
from tests.services.quantizer.running import quantized
from tests.support.vllm import vllm

QUESTION = {"role": "user", "content": "What is the capital of France?"}


def test_w8a8_loads_in_transformers_and_stays_near_the_original(smol_instruct, tmp_path):
    quantized(smol_instruct, tmp_path)
    original = Original(smol_instruct, samples=3)
    weights_alone = original.weights_only(tmp_path)
    assert 0 < weights_alone < 0.01
    assert weights_alone < original.as_transformers_runs(tmp_path) < 0.1


@pytest.mark.parametrize(
    "profile",
    [
        pytest.param(each, marks=pytest.mark.soak)
        for each in ("fp8", "w4a16", "w4a16-calibrated", "w8a8-calibrated")
    ],
)
def test_vllm_writes_sensible_text_from_each_other_profile(smol_instruct, tmp_path, profile):
    """`w8a8` is served by vLLM in `tests/life/test_on_kubernetes.py`."""
    four_bits = profile.startswith("w4")
    if four_bits and "avx512" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("vLLM's CPU build has a 4-bit kernel only for AVX-512")
    quantized(smol_instruct, tmp_path, profile, tokens=4096)
    with vllm(tmp_path, dtype="bfloat16" if four_bits else "float32") as server:
        body = {"model": "model", "messages": [QUESTION], "temperature": 0, "max_tokens": 16}
        url = f"{server.url}/v1/chat/completions"
        answer = httpx.post(url, json=body, timeout=300, trust_env=False).json()
    print(text := answer["choices"][0]["message"]["content"])
    assert "Paris" in text
