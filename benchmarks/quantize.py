"""Whole processes on SmolLM2-1.7B-Instruct and a synthetic 13B, each in one file.

The parts: `plain` is each profile that needs no data, in turn with a copy that has as many threads
and writes as many bytes. `peer` is llm-compressor's two paths. `hub` streams the model from the
Hub. `13b` needs 45 GB of disk. `calibrated` is `quantize_calibrated.py`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import cached_property
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import llm_compressor
from tests.support.environments import TOOLS

REPO = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PROFILES = ("w8a8", "fp8", "w4a16")
PEERS = ("model_free_ptq", "oneshot")
LEAST_RATIO, MOST_OVER_COPY, MOST_MB = 6, 1.2, 400
QUIET = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
FREE_BYTES_FOR_13B = 45e9


class Run(NamedTuple):
    seconds: float
    peak_mb: float
    output_bytes: int
    synced_seconds: float
    """This includes the wait until the output is on the disk."""
    log: str


def run(command, output, *, sync=False, **variables):
    """Runs a process that writes the folder `output`, and deletes the folder."""
    os.sync()
    with tempfile.TemporaryFile() as log:
        began = time.perf_counter()
        process = subprocess.Popen(
            [str(part) for part in command],
            stdout=log,
            stderr=log,
            cwd=output.parent,
            env=os.environ | QUIET | variables,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, status
        log.seek(0)
        printed = log.read().decode()
    if status:
        sys.exit(f"{command} failed:\n{printed[-3000:]}")
    files = list(output.glob("*.safetensors"))
    for file in files if sync else ():
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    synced, size = time.perf_counter() - began, sum(file.stat().st_size for file in files)
    shutil.rmtree(output)
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return Run(seconds, peak, size, synced, printed)


def timed(command, output):
    """Seconds, the peak of resident memory in MB, and the output's size in MB."""
    done = run(command, output)
    return done.seconds, done.peak_mb, done.output_bytes / 1e6


def called(module, function, *arguments):
    """Calls it in a process of its own, since a child's peak memory starts from its parent's."""
    program = f"import sys; from {module} import {function} as f; print(f(*sys.argv[1:]))"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.check_output(command, text=True).strip()


def report(profile, name, runs, note=""):
    times = [each.seconds for each in runs]
    span = f"{min(times):.2f}-{max(times):.2f}" if times[1:] else ""
    sizes = f"{max(each.peak_mb for each in runs):9.1f}{runs[0].output_bytes / 1e6:11.0f}"
    print(f"{profile:7}{name:22}{median(times):9.2f}{span:>14}{sizes}  {note}".rstrip(), flush=True)
    return median(times)


class Benchmark:
    def __init__(self, scratch, profiles, rounds):
        self.scratch, self.output = scratch, scratch / "out"
        self.profiles, self.rounds, self.missed = profiles, rounds, []

    @cached_property
    def source(self):
        return Path(called("tests.support.hub", "download", REPO))

    def quantize(self, source, profile, **options):
        command = [Path(sys.executable).with_name("tiltyard"), "quantize", source, self.output]
        command += ["--profile", profile, "--device", "cpu", "--json"]
        return run(command, self.output, **options)

    def warmed_up(self, profile):
        """Returns a run that had its kernels compiled, and its source in the page cache."""
        return [self.quantize(self.source, profile) for _ in range(2)][-1]

    def copy(self, file, like, **options):
        command = [sys.executable, "-IS", Path(__file__).with_name("copy_bytes.py"), file]
        threads = json.loads(like.log)["threads"]
        return run([*command, self.output, threads, like.output_bytes], self.output, **options)

    def plain(self):
        for profile in self.profiles:
            like = self.quantize(self.source, profile)
            with tempfile.TemporaryDirectory(dir=self.scratch) as empty:
                first = self.quantize(self.source, profile, XDG_CACHE_HOME=empty)
            ours, copies = [], []
            for _ in range(self.rounds):
                ours.append(self.quantize(self.source, profile, sync=True))
                copies.append(self.copy(self.source / "model.safetensors", like, sync=True))
            synced = [median(each.synced_seconds for each in runs) for runs in (ours, copies)]
            report(profile, "first run, compiling", [first])
            ratio = report(profile, "tiltyard", ours, f"{synced[0]:.2f} s until synced")
            ratio /= report(profile, "copy", copies, f"{synced[1]:.2f} s until synced")
            print(f"{profile:7}{ratio:.2f} times the copy, {synced[0] / synced[1]:.2f} once synced")
            self.missed += [f"{profile} in {MOST_OVER_COPY} times the copy"] * (
                ratio > MOST_OVER_COPY
            )
            self.missed += [f"{profile} in {MOST_MB} MB"] * any(e.peak_mb > MOST_MB for e in ours)

    def peer(self):
        for profile in self.profiles:
            ours, working = report(profile, "tiltyard", [self.warmed_up(profile)]), []
            for peer in PEERS:
                done = run(
                    llm_compressor.command(peer, profile, self.source, self.output), self.output
                )
                printed = done.log.rpartition(llm_compressor.WITHOUT_IMPORTS)[2]
                working.append(float(printed.split()[0]))
                report(profile, peer, [done], f"{working[-1]:.2f} s without imports")
            ratio = min(working) / ours
            print(f"{profile:7}{ratio:.1f} times as fast as its faster path without imports")
            self.missed += [f"{profile} at {LEAST_RATIO} times the peer"] * (ratio < LEAST_RATIO)

    def hub(self):
        endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
        uncached = {"HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(self.scratch / "no-cache")}
        for profile in self.profiles:
            self.quantize(self.source, profile)
            ours = self.quantize(REPO, profile, **uncached)
            copy = self.copy(f"{endpoint}/{REPO}/resolve/main/model.safetensors", ours)
            ratio = report(profile, "tiltyard, from the Hub", [ours])
            ratio /= report(profile, "copy, from the Hub", [copy])
            print(f"{profile:7}{ratio:.2f} times the copy")

    def large(self):
        if shutil.disk_usage(self.scratch).free < FREE_BYTES_FOR_13B:
            sys.exit(f"The 13B needs {FREE_BYTES_FOR_13B / 1e9:.0f} GB free in {self.scratch}.")
        small = {profile: self.warmed_up(profile).peak_mb for profile in self.profiles}
        folder = Path(
            called("benchmarks.llama_files", "llama_13b", self.scratch / "13b", self.source)
        )
        for profile in self.profiles:
            ours = self.quantize(folder, profile)
            report(profile, "tiltyard, 13B", [ours], f"{small[profile]:.1f} MB at 1.7B")
            report(profile, "copy, 13B", [self.copy(folder / "model.safetensors", ours)])
            # The peak of one command varies by about 1% from run to run.
            self.missed += [f"{profile} at 13B in no more memory"] * (
                ours.peak_mb > 1.01 * small[profile]
            )
        shutil.rmtree(folder)

    def calibrated(self):
        try:
            import_module("benchmarks.quantize_calibrated").main()
        except SystemExit as stopped:
            if stopped.code:
                self.missed.append(str(stopped.code).removeprefix("Missed: ").rstrip("."))


PARTS = {
    "plain": Benchmark.plain,
    "peer": Benchmark.peer,
    "hub": Benchmark.hub,
    "13b": Benchmark.large,
    "calibrated": Benchmark.calibrated,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--profiles", nargs="+", choices=PROFILES, default=PROFILES)
    parser.add_argument("--rounds", type=int, default=3, help="of the part `plain`")
    arguments = parser.parse_args()
    print(f"{'':29}{'seconds':>9}{'range':>14}{'peak MB':>9}{'output MB':>11}")
    TOOLS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
        benchmark = Benchmark(Path(scratch), arguments.profiles, arguments.rounds)
        for part in arguments.only:
            PARTS[part](benchmark)
    if benchmark.missed:
        sys.exit(f"Missed: {', '.join(benchmark.missed)}.")


if __name__ == "__main__":
    main()
