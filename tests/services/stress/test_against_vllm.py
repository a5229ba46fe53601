import json
import subprocess
from itertools import count
from statistics import fmean

import httpx
import pytest

from tests.support.load_peers import Tiltyard, VllmBench, Work
from tests.support.vllm import vllm, vllm_variables

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]
SEEDS = count()


@pytest.fixture(scope="module")
def server(smol_instruct):
    with vllm(smol_instruct, "--kv-cache-memory-bytes", "1G") as running:
        yield running


def template_tokens(server):
    """The peer leaves these out of its input length, and we count them."""
    empty = {"model": server.model, "messages": [{"role": "user", "content": ""}]}
    return httpx.post(f"{server.url}/tokenize", json=empty, trust_env=False).json()["count"]


@pytest.mark.parametrize(("in_flight", "requests"), [(1, 10), (4, 24)])
@pytest.mark.parametrize("api", ["completions", "chat"])
def test_our_figures_agree_with_vllm_bench_serve(
    server, smol_instruct, tmp_path, api, in_flight, requests
):
    """The two take turns, each going first as often, so a machine's drift meets both alike."""
    ours, theirs = Tiltyard(), VllmBench()
    runs, template = {ours: [], theirs: []}, template_tokens(server) if api == "chat" else 0
    for client in (ours, theirs, theirs, ours):
        length = 128 - template * (client is theirs)
        work = Work(server.url, smol_instruct, in_flight, requests, length, 16, next(SEEDS), api)
        command = [str(part) for part in client.command(work)]
        output = subprocess.check_output(command, cwd=tmp_path, env=vllm_variables())
        runs[client].append(client.figures(work, output, tmp_path))
    means = {
        client: {name: fmean(run[name] for run in each) for name in each[0]}
        for client, each in runs.items()
    }
    for client, figures in means.items():
        shown = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
        print(f"{api}, {in_flight} in flight, {client.name}: {shown}")
    assert means[ours] == pytest.approx(means[theirs], rel=0.1)


def test_the_cache_hits_of_conversations_are_read_from_its_metrics(server, smol_instruct):
    command = Tiltyard().command(Work(server.url, smol_instruct, 2, 8, 900, 4, api="auto"))
    command += ["--conversations", "built-in", "--truncation-step", 256, "--best-of", 2]
    result = json.loads(subprocess.check_output([str(part) for part in command]))
    print(result["conversations"]["cache_hit_rate"], result["warnings"])
    assert result["latencies"][0]["failed"] == 0
    assert 0.1 < result["conversations"]["cache_hit_rate"] < 0.95
