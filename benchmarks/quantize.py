"""Whole processes on a 1.1B bf16 Llama, in turn: Tiltyard, llm-compressor's two paths, and a copy.

The source is in the page cache, and none of them waits for the disk.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks import llm_compressor
from tests.support.environments import TOOLS

LEAST_RATIO, MOST_MB = 6, 400
PEERS = ("model_free_ptq", "oneshot")
QUIET = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}


def timed(command, output):
    """Seconds, the peak of resident memory in MB, and the output's size in MB."""
    os.sync()
    with tempfile.TemporaryFile() as log:
        began = time.perf_counter()
        process = subprocess.Popen(
            [str(part) for part in command],
            stdout=log,
            stderr=log,
            cwd=output.parent,
            env=os.environ | QUIET,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, status
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode()[-3000:]}")
    size = sum(file.stat().st_size for file in output.glob("*.safetensors"))
    shutil.rmtree(output)
    return seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024), size / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="leave llm-compressor out")
    arguments = parser.parse_args()
    # In a process of its own, since a child's peak memory starts from its parent's.
    build = "from benchmarks.llama_files import llama_1b; print(llama_1b())"
    source = subprocess.check_output([sys.executable, "-c", build], text=True).strip()
    ours, missed = Path(sys.executable).with_name("tiltyard"), []
    print(f"{'':26}{'seconds':>9}{'range':>14}{'peak MB':>9}{'output MB':>11}")
    with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
        output = Path(scratch, "out")
        for profile in ("w8a8", "fp8", "w4a16"):
            commands = {"tiltyard": [ours, "quantize", source, output, "--profile", profile]}
            commands["tiltyard"] += ["--device", "cpu"]
            for peer in () if arguments.alone else PEERS:
                commands[peer] = llm_compressor.command(peer, profile, source, output)
            copy = 'mkdir "$2" && dd if="$1/model.safetensors" of="$2/copy.safetensors" bs=1048576'
            commands["copying the bytes"] = ["sh", "-c", copy, "sh", source, output]
            first = timed(commands["tiltyard"], output)[0]
            runs = defaultdict(list)
            for _ in range(arguments.rounds):
                for name, command in commands.items():
                    runs[name].append(timed(command, output))
            seconds = {name: median(each[0] for each in some) for name, some in runs.items()}
            for name, some in runs.items():
                times, peaks, sizes = zip(*some, strict=True)
                span = f"{min(times):.2f}-{max(times):.2f}"
                figures = f"{seconds[name]:9.2f}{span:>14}{max(peaks):9.0f}{sizes[0]:11.0f}"
                print(f"{profile:7}{name:19}{figures}", flush=True)
            print(
                f"{profile:7}our warm-up run, which compiles the kernels if need be: {first:.2f} s"
            )
            if max(each[1] for each in runs["tiltyard"]) > MOST_MB:
                missed.append(f"{profile} in {MOST_MB} MB")
            if not arguments.alone:
                ratio = min(seconds[peer] for peer in PEERS) / seconds["tiltyard"]
                print(f"{profile:7}{ratio:.1f} times as fast as llm-compressor's faster path\n")
                missed += [f"{profile} at {LEAST_RATIO} times"] * (ratio < LEAST_RATIO)
    if missed:
        sys.exit(f"Missed: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
