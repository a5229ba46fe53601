import subprocess

import pytest

from tests.support.load_peers import Tiltyard, VllmBench, Work
from tests.support.vllm import vllm, vllm_variables


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_our_mean_latency_agrees_with_vllm_bench_serve(smol_instruct, tmp_path):
    with vllm(smol_instruct) as server:
        for in_flight in (1, 4):
            work, means = Work(server.url, smol_instruct, in_flight, 24, 128, 16), []
            for client in (Tiltyard(), VllmBench()):
                command = [str(part) for part in client.command(work)]
                output = subprocess.check_output(command, cwd=tmp_path, env=vllm_variables())
                means.append(client.mean_latency(work, output, tmp_path))
            print(
                f"{in_flight} in flight: ours {means[0]:.3f} s, vllm bench serve {means[1]:.3f} s"
            )
            assert means[0] == pytest.approx(means[1], rel=0.1)
