"""KL divergence of SmolLM2-135M-Instruct from itself after each profile, beside llm-compressor.

The text is held out. Both calibrate on the built-in set, and both use the same group size.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import llm_compressor
from benchmarks.quantize import QUIET
from tests.services.quantizer.divergence import Original, texts
from tests.support.hub import SMOL_INSTRUCT, download
from tiltyard_quantizer.calibration.text import BUILT_IN


def main():
    source = download(SMOL_INSTRUCT)
    original, ours, missed = Original(source), {}, []
    print(f"{sum(each.numel() for each in original.sequences):,} held-out tokens")
    print(f"{'':18}{'weights alone':>15}{'llm-compressor':>16}{'as it runs':>12}{'MB':>6}{'s':>7}")
    for profile in llm_compressor.SCHEMES:
        with tempfile.TemporaryDirectory() as scratch:
            mine, theirs, samples = (Path(scratch, name) for name in ("a", "b", "texts.json"))
            command = [sys.executable, "-m", "tiltyard", "quantize", source, mine, "--json"]
            manifest = json.loads(subprocess.check_output([*command, "--profile", profile]))
            more = [str(manifest["group_size"] or 0)]
            if manifest["calibration"]:
                samples.write_text(
                    json.dumps(texts(AutoTokenizer.from_pretrained(source), BUILT_IN))
                )
                more.append(samples)
            peer = llm_compressor.command(
                "gptq" if more[1:] else "oneshot", profile, source, theirs, *more
            )
            done = subprocess.run(peer, capture_output=True, cwd=scratch, env=os.environ | QUIET)
            if done.returncode:
                sys.exit(f"llm-compressor failed:\n{done.stderr.decode()[-3000:]}")
            ours[profile], peers = original.weights_only(mine), original.weights_only(theirs)
            figures = (
                f"{ours[profile]:15.4f}{peers:16.4f}{original.as_transformers_runs(mine):12.4f}"
            )
            cost = f"{manifest['size_bytes'] / 1e6:6.0f}{manifest['seconds']['total']:7.1f}"
            print(f"{profile:18}{figures}{cost}", flush=True)
            missed += [f"{profile} within 5% of the peer"] * (ours[profile] > 1.05 * peers)
    share = ours["w4a16-calibrated"] / ours["w4a16"]
    print(f"Calibration leaves {share:.0%} of plain rounding's divergence.")
    missed += ["half of plain rounding's"] * (share > 0.5)
    if missed:
        sys.exit(f"Missed: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
