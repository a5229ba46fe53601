"""The record's fidelity for SmolLM2-135M-Instruct, beside the divergence over the whole vocabulary.

The real services measure each profile, then an artifact with one layer's scales doubled, and an
engine that serves the wrong adapter. The exact figure is from the same engine's own logits, against
those of transformers with the whole original in memory.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from tests.support import vllm
from tests.support.adapters import load_base, plain_adapter
from tests.support.damage import double_a_layers_scales, serve_another_adapter
from tests.support.environments import ROOT
from tests.support.hub import SMOL_INSTRUCT, download
from tests.support.installation import LIMITS, eventually, installation
from tiltyard_chassis.fidelity.predictions import stored_predictions
from tiltyard_chassis.fidelity.summary import conversations_of
from tiltyard_chassis.runtime.wiring import store_of
from tiltyard_engine.models.base import ModelInput
from tiltyard_engine.models.loading import load
from tiltyard_quantizer.planning.profiles import WEIGHT_TYPES

MOST_ERROR, MOST_UNQUANTIZED = 0.2, 0.002
DAMAGED_LAYER, ADAPTER_STRENGTH, SECONDS = 15, 0.012, 1800


class Bench:
    def __init__(self, site, source, saved):
        self.site, self.source, self.saved = site, source, saved
        self.expected, self.missed, self.previous = None, [], None

    def measure(self, name, **spec):
        """The previous submission stays until then, so that its reference is shared."""
        common = {"model_repo": SMOL_INSTRUCT, "skip": ["profile", "safety"]}
        self.site.client.submit(common | {"generation_params": LIMITS} | spec, name)
        record = self.site.client.wait(name, "measured", timeout=SECONDS)
        assert record.fidelity, record.fidelity_reason
        if self.previous:
            self.site.client.teardown(self.previous)
        self.previous = name
        return record

    def again(self, name):
        self.site.client.rerun(name, "fidelity")
        return self.site.client.wait(name, "measured", timeout=SECONDS)

    def exact(self, record):
        folder = self.site.home / "store" / record.artifact.folder
        (file,) = folder.glob("tiltyard-reference-*")
        key = f"{record.artifact.folder}/{file.name}"
        sequences = stored_predictions(store_of(self.site.settings), key).sequences
        if self.expected is None:
            model = load_base(self.source)
            with torch.no_grad():
                self.expected = [model(torch.tensor([s])).logits[0, :-1] for s in sequences]
        each = []
        for original, served in zip(self.expected, self.logits(folder, sequences), strict=True):
            p, q = original.log_softmax(-1), torch.from_numpy(served).log_softmax(-1)
            each.append((p.exp() * (p - q)).sum(-1))
        return torch.cat(each)[conversations_of(sequences) >= 0].mean().item()

    def logits(self, folder, sequences):
        if self.site.settings.engine == "vllm":
            files = sorted(self.saved.iterdir())
            for file, sequence in zip(files[-len(sequences) :], sequences, strict=True):
                yield np.load(file)[: len(sequence) - 1]
            for file in files:
                file.unlink()
            return
        model = load(folder, 1024).model
        for sequence in sequences:
            given = ModelInput(model.new_cache(), np.array([sequence[:-1]]), every_position=True)
            yield model.forward([given])[0]

    def report(self, label, record, flag=None, exact=None):
        found = record.fidelity
        interval = f"{found.kl_ci_low:.2g} to {found.kl_ci_high:.2g}"
        beside = f"{exact:11.3g}{found.kl / exact:7.2f}" if exact else " " * 18
        figures = f"{found.kl:10.3g}{interval:>22}{beside}{found.top1_agreement:8.1%}"
        base = f"; {found.base_kl:.3g} from its base" if found.base_kl else ""
        print(f"{label:18}{figures}{found.tokens:8,}  {found.flag or '-'}{base}", flush=True)
        self.missed += [f"the flag of {label}"] * (found.flag != flag)

    def profile(self, profile):
        record = self.measure(profile, profile=profile)
        kl, exact = record.fidelity.kl, self.exact(record)
        self.report(profile, record, exact=exact)
        if profile == "none":
            self.missed += [f"none under {MOST_UNQUANTIZED}"] * (kl >= MOST_UNQUANTIZED)
        # Below this, both figures are float32's rounding.
        if max(kl, exact) > 1e-5 and abs(kl / exact - 1) > MOST_ERROR:
            self.missed.append(f"{profile} within {MOST_ERROR:.0%}")
        return record

    def doubled_scales(self, record):
        site, name = self.site, record.submission_id
        double_a_layers_scales(site.home / "store" / record.artifact.folder, DAMAGED_LAYER)
        before = site.engines()[record.deployment]
        site.client.redeploy(name)
        eventually(lambda: site.engines().get(record.deployment, before) != before)
        eventually(lambda: site.client.chat(name, "Hello"), SECONDS, pause=1)
        record = self.again(name)
        self.report("  scales doubled", record, "damaged", self.exact(record))

    def wrong_adapter(self):
        options = {"strength": ADAPTER_STRENGTH, "base_model_name_or_path": SMOL_INSTRUCT}
        own, other = (
            plain_adapter(self.source, self.site.models / str(seed), seed=seed, **options)
            for seed in (1, 2)
        )
        # vLLM's CPU build loads no adapters for w8a8, and runs four bits only on some CPUs.
        profile = "none" if self.site.settings.engine == "vllm" else "w4a16"
        record = self.measure("adapter", model_repo=str(own), profile=profile)
        self.report(f"adapter on {profile}", record)
        serve_another_adapter(self.site, record, other)
        self.report("  wrong adapter", self.again("adapter"), "wrong_adapter")


def run(engine, cases, tokens):
    with tempfile.TemporaryDirectory() as scratch:
        (saved := Path(scratch, "logits")).mkdir()
        settings = {"engine": engine, "measure_fidelity": True, "fidelity_tokens": tokens}
        if engine == "vllm":
            path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
            os.environ.update(vllm.VARIABLES, SAVED_LOGITS=str(saved), PYTHONPATH=path)
            saving = ("--worker-extension-cls", "benchmarks.vllm_logits.Saving")
            settings |= {"engine_python": vllm.vllm_python(), "shared_window_tokens": 1024}
            settings |= {"engine_args": [*vllm.CPU_FLAGS, *saving], "chat_timeout": 300}
        with installation(Path(scratch, "home"), start=False, probe_seconds=5, **settings) as site:
            site.start("gateway", "quantizer", "deployer", "stress", "reaper")
            bench = Bench(site, download(SMOL_INSTRUCT), saved)
            print(f"{engine:18}{'KL':>10}{'95%':>22}{'exact':>11}{'ratio':>7}{'top 1':>8}  tokens")
            for case in cases:
                if case == "adapter":
                    bench.wrong_adapter()
                elif (record := bench.profile(case)) and case == "w8a8":
                    bench.doubled_scales(record)
            return [f"{each} on {engine}" for each in bench.missed]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", default=["builtin", "vllm"])
    parser.add_argument("--cases", nargs="+", default=[*WEIGHT_TYPES, "adapter"])
    parser.add_argument("--tokens", type=int, default=4096)
    asked = parser.parse_args()
    if missed := [m for engine in asked.engines for m in run(engine, asked.cases, asked.tokens)]:
        sys.exit(f"Missed: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
