"""The stress service's own profile stage, run on an engine that a test or a benchmark has."""

import asyncio
import sys
import tempfile
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

from tests.support.chat_fixture import open_chat_fixture


async def run_profile_stage(fixture, name):
    from tiltyard_chassis.runtime.job import Job
    from tiltyard_stress.profiling.stage import profile

    job = Job(fixture.context, fixture.chat.serving(name), "profile")
    return await profile(defaultdict(asyncio.Semaphore), job)


async def _one_level(url, folder, in_flight, requests, input_tokens, output_tokens):
    level = {"profile_batches": in_flight, "profile_samples": requests}
    limits = {"max_input_tokens": input_tokens, "max_output_tokens": output_tokens, "best_of": 1}
    with tempfile.TemporaryDirectory() as home:
        async with open_chat_fixture(
            Path(home), **level, profile_conversation_seconds=0
        ) as fixture:
            server = SimpleNamespace(url=url, model="model")
            await fixture.add("m", folder, server, generation_params=limits)
            return await run_profile_stage(fixture, "m")


def main():
    """Prints the profile of one level, given the arguments of `_one_level`."""
    with redirect_stdout(sys.stderr):
        result = asyncio.run(_one_level(*sys.argv[1:]))
    print(result.model_dump_json())
