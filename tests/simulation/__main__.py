"""`python -m tests.simulation FIRST [LAST]`: runs the seeds, and prints how to repeat a failure."""

# ruff: noqa: E402
import argparse
import gc
import logging
import os
import sys
import tempfile
from functools import lru_cache

import tiltyard_schemas
from tiltyard_schemas import envelope

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# Every service decodes every record, and events are frozen, so they can share the result.
tiltyard_schemas.decode = envelope.decode = lru_cache(4096)(envelope.decode)

from tests.simulation.scenario import tell
from tests.simulation.world import GuaranteeBrokenError, save_models
from tests.support.latency_curves import run_virtually
from tiltyard_chassis.inference import model_inputs
from tiltyard_chassis.prompting.truncation import fit

_fitted = {}


def fit_once(parts, layout, limit, **options):
    """Every model has the same tokenizer, and is asked the same few things."""
    key = (*parts, layout.render(parts), limit, *options.values())
    if key not in _fitted:
        _fitted[key] = fit(parts, layout, limit, **options)
    return _fitted[key]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int, nargs="?")
    arguments, failed = parser.parse_args(), 0
    seeds = range(arguments.first, (arguments.last or arguments.first) + 1)
    # A killed process's tasks end with errors that nobody is left to read.
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    model_inputs.fit = fit_once
    with tempfile.TemporaryDirectory() as folder:
        models = save_models(folder)
        gc.disable()
        for seed in seeds:
            envelope.decode.cache_clear()
            gc.collect()
            if seed - seeds[0] < 2:
                # What the first seed imports stays for good.
                gc.freeze()
            try:
                run_virtually(tell(models, seed))
            except GuaranteeBrokenError as error:
                failed += 1
                print(
                    f"Seed {seed}: {error}\nRepeat it: python -m tests.simulation {seed}",
                    flush=True,
                )
    print(f"{len(seeds) - failed} of {len(seeds)} seeds passed.")
    sys.exit(1 if failed else 0)


main()
