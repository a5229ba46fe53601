"""KL divergence of two SmolLM2 models from themselves after each profile, beside llm-compressor.

The text is held out. Both tools calibrate on the built-in set, and use the same group size.
llm-compressor and Tiltyard 0.1.0 take an hour, so their checkpoints and figures are kept in
`.tools/quality`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path

from transformers import AutoTokenizer
from xxhash import xxh3_64_hexdigest

from benchmarks import llm_compressor
from benchmarks.quantize import QUIET
from tests.services.quantizer.divergence import Original, held_out, texts
from tests.support.environments import TOOLS
from tests.support.hub import SMOL_INSTRUCT, download
from tests.support.releases import unpack_release
from tiltyard_quantizer.calibration.text import BUILT_IN

MODELS = {"135M": SMOL_INSTRUCT, "360M": "HuggingFaceTB/SmolLM2-360M-Instruct"}
# Both models' widths are multiples of 64, and not of 128.
GROUP_SIZE = 64
PEERS = {
    "w8a8": ["oneshot"],
    "fp8": ["oneshot"],
    "w4a16": ["oneshot"],
    "w8a8-calibrated": ["smoothquant+gptq"],
    "w4a16-calibrated": ["gptq", "awq"],
}


def write_texts(source, folder):
    """Writes the built-in calibration text as the peer takes it."""
    file = Path(folder, "texts.json")
    file.write_text(json.dumps(texts(AutoTokenizer.from_pretrained(source), BUILT_IN)))
    return file


def peer_command(method, profile, source, output):
    more = [str(GROUP_SIZE)]
    if profile.endswith("-calibrated"):
        more.append(write_texts(source, output.parent))
    return llm_compressor.command(method, profile, source, output, *more)


def kept(name, source, command_for, environment=None):
    """The checkpoint that a command writes, from an earlier run if there was one."""
    key = xxh3_64_hexdigest(str(source).encode() + BUILT_IN.read_bytes())
    folder = TOOLS / "quality" / f"{name}-{key}"
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            output, env = Path(scratch, "out"), os.environ | QUIET | (environment or {})
            done = subprocess.run(command_for(output), capture_output=True, cwd=scratch, env=env)
            if done.returncode:
                sys.exit(f"{name} failed:\n{done.stderr.decode()[-3000:]}")
            output.rename(folder)
    return folder


def peers_checkpoint(method, profile, source):
    name = f"llm-compressor-{llm_compressor.VERSION}-{method}-{profile}"
    # In bfloat16 its AWQ takes hours on a CPU without that type, and float32 loses it nothing.
    exact = {"PEER_PRECISION": "float32"}
    return kept(name, source, lambda output: peer_command(method, profile, source, output), exact)


def our_command(profile, source, output):
    return [sys.executable, "-m", "tiltyard", "quantize", source, output, "--profile", profile]


def released_checkpoint(profile, source):
    with tempfile.TemporaryDirectory() as code:
        variables = unpack_release("0.1.0", Path(code))
        return kept(
            f"0.1.0-{profile}", source, lambda out: our_command(profile, source, out), variables
        )


class Model:
    def __init__(self, size):
        self.size, self.source = size, download(MODELS[size])

    @cached_property
    def original(self):
        return Original(self.source)

    def divergence(self, profile, folder):
        """As it runs. The four-bit profiles leave the activations as they are."""
        if profile.startswith("w4"):
            return self.original.weights_only(folder)
        return self.original.as_transformers_runs(folder)

    def kept_divergence(self, profile, folder):
        file = folder / f"divergence-{xxh3_64_hexdigest(repr(held_out(self.tokenizer)).encode())}"
        if not file.exists():
            file.write_text(str(self.divergence(profile, folder)))
        return float(file.read_text())

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.source)

    def ours(self, profile):
        with tempfile.TemporaryDirectory() as scratch:
            command = our_command(profile, self.source, output := Path(scratch, "out"))
            manifest = json.loads(subprocess.check_output([*command, "--json"]))
            assert manifest["group_size"] in (None, GROUP_SIZE)
            return self.divergence(profile, output), manifest["size_bytes"] / 1e6

    def others(self, profile):
        folders = {each: peers_checkpoint(each, profile, self.source) for each in PEERS[profile]}
        if profile == "w4a16-calibrated":
            folders["0.1.0"] = released_checkpoint(profile, self.source)
        return {name: self.kept_divergence(profile, folder) for name, folder in folders.items()}


def limits(profile, others, ours):
    """What the profile's divergence may not exceed."""
    if profile == "w8a8":
        return {"the peer's and 5%": 1.05 * others["oneshot"]}
    found = {f"the peer's {method}": others[method] for method in PEERS[profile]}
    if profile == "w4a16-calibrated":
        found["80% of 0.1.0's"] = 0.8 * others["0.1.0"]
    if profile == "w8a8-calibrated" and "w8a8" in ours:
        found["40% of w8a8's"] = 0.4 * ours["w8a8"]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--profiles", nargs="+", choices=PEERS, default=PEERS)
    arguments, missed = parser.parse_args(), []
    print(f"{'':24}{'MB':>5}{'Tiltyard':>10}")
    for size in arguments.models:
        model, ours = Model(size), {}
        for profile in arguments.profiles:
            (ours[profile], megabytes), others = model.ours(profile), model.others(profile)
            beside = "".join(f"  {name} {figure:.4f}" for name, figure in others.items())
            print(f"{size:6}{profile:18}{megabytes:5.0f}{ours[profile]:10.4f}{beside}", flush=True)
            missed += [
                f"{profile} on {size} is over {name}"
                for name, limit in limits(profile, others, ours).items()
                if ours[profile] > limit
            ]
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
