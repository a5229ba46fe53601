"""Whole processes on SmolLM2-135M-Instruct: each calibrated profile, and llm-compressor's.

Both calibrate on the built-in text. The peer runs once, between our runs, since it takes minutes.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import llm_compressor
from benchmarks.quantize import called, run
from tests.support.environments import TOOLS

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = {"w4a16-calibrated": "gptq", "w8a8-calibrated": "smoothquant+gptq"}
LEAST_RATIO = 10


def compare(profile, source, output):
    """Returns the targets that were missed."""
    command = [sys.executable, "-m", "tiltyard", "quantize", source, output, "--profile", profile]
    command += ["--device", "cpu"]
    texts = called("benchmarks.quality", "write_texts", source, output.parent)
    peer = llm_compressor.command(PEERS[profile], profile, source, output, 64, texts)
    ours = [run(command, output)]
    theirs = run(peer, output)
    ours += [run(command, output) for _ in range(2)]
    seconds, peak = median(each.seconds for each in ours), max(each.peak_mb for each in ours)
    working = theirs.log.rpartition(llm_compressor.WITHOUT_IMPORTS)[2].split()[0]
    each = ", ".join(f"{each.seconds:.1f}" for each in ours)
    print(f"{profile}: {seconds:.1f} s ({each}), in {peak:,.0f} MB")
    peers = f"{theirs.seconds:.1f} s ({working} without imports), in {theirs.peak_mb:,.0f} MB"
    print(f"  {PEERS[profile]}: {peers}")
    print(f"  {(ratio := theirs.seconds / seconds):.1f} times as fast", flush=True)
    slow, large = ratio < LEAST_RATIO, peak >= theirs.peak_mb
    return [f"{profile} at {LEAST_RATIO} times"] * slow + [f"{profile} in less memory"] * large


def main(profiles=PEERS):
    source = called("tests.support.hub", "download", REPO)
    with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
        missed = [miss for each in profiles for miss in compare(each, source, Path(scratch, "out"))]
    if missed:
        sys.exit(f"Missed: {', '.join(missed)}.")


if __name__ == "__main__":
    main(sys.argv[1:] or PEERS)
