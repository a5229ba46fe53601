"""What a candidate costs on a shared engine: 10 variations and 10 adapters of SmolLM2-135M.

They go to `tiltyard up` one after another, with its default settings and profile, small token
limits, and the profile and safety score skipped. Each is timed from its submission until a client
sees it `deployed`. The adapters have random weights on all linear layers.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.life.test_up import up
from tests.support.adapters import plain_adapter
from tests.support.hub import SMOL_INSTRUCT, download
from tests.support.installation import BRIEF, installation

EACH = 10
MOST_SECONDS, MOST_GROWTH = 10, 1.5
LIMITS = {"max_input_tokens": 64, "max_output_tokens": 8, "best_of": 2}
STAGES = ("quantize", "deploy", "check")


def candidates(folder, rank):
    skipped = ["profile", "safety", "fidelity"]
    spec = {"model_repo": SMOL_INSTRUCT, "skip": skipped, "generation_params": LIMITS}
    for number in range(EACH):
        params = LIMITS | {"temperature": 0.5 + number / 20}
        yield f"variation-{number}", spec | {"generation_params": params}
    base, naming = download(SMOL_INSTRUCT), {"base_model_name_or_path": SMOL_INSTRUCT}
    for number in range(EACH):
        adapter = plain_adapter(base, folder / str(number), seed=number, r=rank, **naming)
        yield f"adapter-{number}", spec | {"model_repo": str(adapter)}


def deploy(site, name, spec):
    """Returns the seconds that it took in all, and in each stage."""
    began = time.perf_counter()
    site.client.submit(spec, name)
    record = site.client.wait(name, "deployed", timeout=600)
    seconds = time.perf_counter() - began
    assert bool(record.artifact.base) == name.startswith("adapter"), "An adapter was merged."
    stages = {stage.stage: stage for stage in record.stages}
    return seconds, *((stages[n].finished - stages[n].started).total_seconds() for n in STAGES)


def footprint(site):
    """Returns the number of engines, their resident memory, and the bytes in the store."""
    processes = [each for replicas in site.engines().values() for each in replicas]
    files = (path for path in (site.home / "store").rglob("*") if path.is_file())
    memory = sum(each.memory_info().rss for each in processes)
    return len(processes), memory, sum(path.stat().st_size for path in files)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=8, help="of the adapters; PEFT's default is 8")
    rank, times = parser.parse_args().rank, {}
    with tempfile.TemporaryDirectory() as home, installation(Path(home), start=False) as site:
        site.given = {name: value for name, value in site.given.items() if name not in BRIEF}
        (first, spec), *others = candidates(site.models, rank)
        with up(site):
            times[first] = deploy(site, first, spec)
            _, *alone = footprint(site)
            times |= {name: deploy(site, name, spec) for name, spec in others}
            assert all(site.client.chat(name, "Hello").model_name == name for name in times)
            engines, *together = footprint(site)

    print(f"{'seconds':24}" + "".join(f"{each:>10}" for each in ("in all", *STAGES, "slowest")))
    rows = {"the first": [times.pop(first)]}
    for kind in ("variation", "adapter"):
        rows[f"{kind}s, median"] = [each for name, each in times.items() if name.startswith(kind)]
    for title, runs in rows.items():
        figures = (*map(median, zip(*runs, strict=True)), max(runs)[0])
        print(f"{title:24}" + "".join(f"{each:10.2f}" for each in figures))
    misses = [
        f"{name} took {each[0]:.1f} s" for name, each in times.items() if each[0] >= MOST_SECONDS
    ]
    print(f"\n{'MB':24}{'one':>10}{f'all {2 * EACH}':>10}{'ratio':>10}")
    for what, one, every in zip(("engines' memory", "stored"), alone, together, strict=True):
        print(f"{what:24}{one / 1e6:10.0f}{every / 1e6:10.0f}{every / one:10.2f}")
        misses += [f"{what} grew {every / one:.2f} times"] * (every / one > MOST_GROWTH)
    print(f"\nEngines: {engines}")
    if misses := misses + [f"{engines} engines run"] * (engines != 1):
        sys.exit(f"Missed: {'; '.join(misses)}.")


if __name__ == "__main__":
    main()
