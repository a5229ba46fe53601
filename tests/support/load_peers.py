"""Command lines that give Tiltyard, GuideLLM and `vllm bench serve` the same work."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.environments import ROOT, environment
from tests.support.vllm import vllm_python

# What `vllm bench serve` runs. The `vllm` command itself crashes in the CPU build.
_VLLM_BENCH_SERVE = """
from vllm.benchmarks.serve import add_cli_args, main
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
add_cli_args(parser)
main(parser.parse_args())
"""
_VLLM_CHAT = ("--backend", "openai-chat", "--endpoint", "/v1/chat/completions")
_VLLM_TIMES = {
    "latency_mean": "e2el",
    "time_to_first_token": "ttft",
    "time_per_output_token": "tpot",
}
_PROFILE_STAGE = "from tests.support.profile_stage import main; main()"


class Work(NamedTuple):
    url: str
    tokenizer: Path
    in_flight: int
    requests: int
    input_tokens: int = 1024
    output_tokens: int = 64
    seed: int = 0
    """The peer's. With the same one, a second run would be answered from the prefix cache."""
    api: str = "completions"


class Tiltyard:
    name = "tiltyard profile"

    def command(self, work):
        return [
            *(sys.executable, "-m", "tiltyard", "profile", work.url, "--model", "model", "--json"),
            *("--batches", work.in_flight, "--samples", work.requests),
            *("--input-tokens", work.input_tokens, "--output-tokens", work.output_tokens),
            *("--api", work.api),
        ]

    def figures(self, work, output, folder):
        (level,) = json.loads(output)["latencies"]
        assert (level["requests"], level["failed"]) == (work.requests, 0), level
        return {name: level[name] for name in (*_VLLM_TIMES, "throughput")}


class StressService(Tiltyard):
    name = "the stress service"

    def command(self, work):
        program = f"import sys; sys.path.insert(0, {str(ROOT)!r}); {_PROFILE_STAGE}"
        return [sys.executable, "-c", program, *work[:6]]


class VllmBench:
    name = "vllm bench serve"

    def command(self, work):
        return [
            *(vllm_python(), "-c", _VLLM_BENCH_SERVE, "--base-url", work.url, "--model", "model"),
            *("--tokenizer", work.tokenizer, "--dataset-name", "random", "--ignore-eos"),
            *("--input-len", work.input_tokens, "--output-len", work.output_tokens),
            *("--max-concurrency", work.in_flight, "--num-prompts", work.requests),
            *("--temperature", 1, "--seed", work.seed, "--percentile-metrics", "e2el,ttft,tpot"),
            *(_VLLM_CHAT if work.api == "chat" else ()),
            *("--disable-tqdm", "--save-result", "--result-filename", "result.json"),
        ]

    def figures(self, work, output, folder):
        result = json.loads(Path(folder, "result.json").read_text())
        assert result["completed"] == work.requests, output
        assert result["total_output_tokens"] == work.requests * work.output_tokens, output
        times = {name: result[f"mean_{theirs}_ms"] / 1000 for name, theirs in _VLLM_TIMES.items()}
        return times | {"throughput": result["request_throughput"]}


class GuideLLM:
    name = "GuideLLM"

    def command(self, work):
        python = environment("guidellm", ["guidellm==0.8.1", "torch==2.13.0"])
        backend = f"target={work.url},model=model,request_format=/v1/completions"
        sizes = f"prompt_tokens={work.input_tokens},output_tokens={work.output_tokens}"
        return [
            *(python.with_name("guidellm"), "run", "--backend", f"kind=openai_http,{backend}"),
            *("--profile", f"kind=concurrent,streams={work.in_flight}"),
            *("--constraint", f"kind=max_requests,count={work.requests}"),
            *("--tokenizer", f"kind=huggingface_auto,model={work.tokenizer}"),
            *("--data", f"kind=synthetic_text,{sizes}"),
            *("--output", "kind=json,path=result.json", "--disable-console"),
        ]

    def figures(self, work, output, folder):
        (result,) = json.loads(Path(folder, "result.json").read_text())["benchmarks"]
        assert result["metrics"]["request_totals"]["errored"] == 0, output
        return {"latency_mean": result["metrics"]["request_latency"]["successful"]["mean"]}
