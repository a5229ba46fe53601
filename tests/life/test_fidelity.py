"""Fidelity through the real services, torch and the built-in engine.

`make bench-fidelity` does the same with SmolLM2, there and on real vLLM.
"""

import pytest

from tests.support.adapters import plain_adapter
from tests.support.damage import double_a_layers_scales, serve_another_adapter
from tests.support.installation import eventually, installation

SKIP = {"skip": ["profile", "safety"]}


def measured_again(site, name):
    site.client.rerun(name, "fidelity")
    return site.wait(name)


def test_a_wrong_adapter_and_wrong_scales_are_flagged(tmp_path):
    settings = {"measure_fidelity": True, "fidelity_tokens": 1024, "fidelity_max_kl": 0.05}
    with installation(tmp_path, start=False, **settings) as site:
        site.start("gateway", "quantizer", "deployer", "stress", "reaper")
        spec, client = site.tiny() | SKIP, site.client
        own, other = (
            plain_adapter(site.models / "tiny", site.models / str(seed), seed=seed, strength=0.004)
            for seed in (1, 2)
        )
        client.submit(spec, "base")
        client.submit(spec | {"model_repo": str(own)}, "tuned")
        shown = site.command("wait", "base", "--require", "fidelity.kl<=0.005")
        assert "same top token" in shown + site.command("status", "base")
        base, tuned = site.wait("base"), site.wait("tuned")
        assert (base.fidelity.flag, base.ineligible_reason) == (None, None)
        assert (tuned.fidelity.flag, tuned.ineligible_reason) == (None, None)
        assert tuned.fidelity.kl < tuned.fidelity.base_kl / 5

        serve_another_adapter(site, tuned, other)
        tuned = measured_again(site, "tuned")
        # These adapters are so weak that the threshold alone would let it pass.
        assert (tuned.fidelity.flag, tuned.fidelity.kl < 0.05) == ("wrong_adapter", True)
        assert tuned.ineligible_reason == "its engine does not serve its adapter"

        folder = site.home / "store" / base.artifact.folder
        double_a_layers_scales(folder, 1)
        before = site.engines()[base.deployment]
        client.redeploy("base")
        eventually(lambda: site.engines().get(base.deployment, before) != before)
        eventually(lambda: client.chat("base", "Hello"))
        base = measured_again(site, "base")
        assert base.fidelity.flag == "damaged"
        missed = site.command("wait", "base", "--require", "fidelity.kl<=0.05", code=1)
        assert f"it is {base.fidelity.kl:.6g}" in missed


@pytest.mark.soak
def test_the_command_gives_the_records_figures(tmp_path):
    with installation(tmp_path, measure_fidelity=True, fidelity_tokens=1024) as site:
        site.client.submit(site.tiny() | SKIP, "m")
        record = site.wait("m").fidelity
        arguments = ("quantize", site.models / "tiny", tmp_path / "out", "--measure-tokens", 1024)
        alone = site.command(*arguments, "--json")["fidelity_weights_only"]
    assert (alone["text"], alone["tokens"]) == (record.text, record.tokens)
    assert alone["kl"] == pytest.approx(record.kl, rel=0.01)
