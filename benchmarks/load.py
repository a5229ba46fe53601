"""What the load client costs, and how truly it times, beside GuideLLM and `vllm bench serve`.

Each sends 1,024 tokens and streams 64 back, with 64 requests in flight, to one local server.
That writes a token every 5 ms, on a timer of each request's own.
"""

import argparse
import asyncio
import json
import re
import resource
import sys
import tempfile
import time
from statistics import fmean
from typing import NamedTuple

import psutil

from tests.support.hub import SMOL_INSTRUCT, download
from tests.support.load_peers import GuideLLM, StressService, Tiltyard, VllmBench, Work
from tests.support.vllm import vllm_variables

IN_FLIGHT, INPUT_TOKENS, OUTPUT_TOKENS = 64, 1024, 64
TOKEN_SECONDS = 0.005
OURS = (StressService, Tiltyard)
# Enough for a few seconds of each one's CPU.
REQUESTS = {StressService: 3200, Tiltyard: 3200, VllmBench: 1600, GuideLLM: 400}
LEAST_RATIO, MOST_ERROR = 5, 0.002


def _stream():
    """As vLLM frames it: an HTTP chunk for each event. Returns the write of each token."""
    head = {"id": "cmpl-8f3a1c0e5b7d4a26", "object": "text_completion", "created": 1_790_000_000}
    choice = {"index": 0, "text": " word", "logprobs": None, "stop_reason": None}
    reasons = [None] * (OUTPUT_TOKENS - 1) + ["length"]
    events = [{"choices": [{**choice, "finish_reason": each}], "usage": None} for each in reasons]
    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
    events.append({"choices": [], "usage": {**usage, "total_tokens": sum(usage.values())}})
    texts = [json.dumps({**head, "model": "model", **e}, separators=(",", ":")) for e in events]
    lines = [f"data: {text}\n\n".encode() for text in (*texts, "[DONE]")]
    chunks = [b"%x\r\n%s\r\n" % (len(line), line) for line in (*lines, b"")]
    return [*chunks[: OUTPUT_TOKENS - 1], b"".join(chunks[OUTPUT_TOKENS - 1 :])]


def _whole(status, body):
    head = b"HTTP/1.1 %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % (status, len(body)) + body


HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
STREAM = _stream()
MODELS = _whole(b"200 OK", b'{"data": [{"id": "model"}]}')
NOT_FOUND = _whole(b"404 Not Found", b"{}")
LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


class Connection(asyncio.Protocol):
    """No framework: the server must keep its pace, or it would be what is measured."""

    def __init__(self, on_answer):
        self.on_answer, self.unread = on_answer, b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        if not self.unread:
            self.began = time.monotonic()
        self.unread += data
        head, ended, body = self.unread.partition(b"\r\n\r\n")
        length = LENGTH.search(head)
        if not ended or (length and len(body) < int(length[1])):
            return
        self.unread = b""
        if not head.startswith(b"POST /v1/completions"):
            known = head.startswith((b"GET /v1/models", b"GET /health"))
            self.transport.write(MODELS if known else NOT_FOUND)
        else:
            self.transport.write(HEAD)
            self.schedule(0)

    def schedule(self, token):
        due = self.began + (token + 1) * TOKEN_SECONDS
        asyncio.get_running_loop().call_at(due, self.write, token)

    def write(self, token):
        if self.transport.is_closing():
            return
        seconds = time.monotonic() - self.began
        self.transport.write(STREAM[token])
        if token + 1 < OUTPUT_TOKENS:
            self.schedule(token + 1)
        else:
            self.on_answer(seconds)


class Run(NamedTuple):
    sending: float
    """Requests per CPU second from a fifth of the way to the last request. This leaves out
    start-up, and whatever a client does before or after: the measure kindest to the peers."""
    whole: float
    """Requests per CPU second of the whole command."""
    error: float
    """The client's mean latency less the server's own."""


def _cpu_of_children():
    return sum(sum(each.cpu_times()[:4]) for each in psutil.Process().children(recursive=True))


async def run(client, tokenizer, requests):
    own, marks = [], []

    def on_answer(seconds):
        own.append(seconds)
        if len(own) in (requests // 5, requests):
            marks.append(_cpu_of_children())

    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(on_answer), "127.0.0.1", 0)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    work = Work(url, tokenizer, IN_FLIGHT, requests, INPUT_TOKENS, OUTPUT_TOKENS)
    command = [str(part) for part in client.command(work)]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryDirectory() as folder:
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(
            *command, cwd=folder, env=vllm_variables(), **pipes
        )
        output, errors = await process.communicate()
        if process.returncode:
            sys.exit(f"{client.name} failed:\n{errors.decode()[-3000:]}")
        mean = client.figures(work, output, folder)["latency_mean"]
    server.close()
    whole = requests / (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    sending = (requests - requests // 5) / (marks[1] - marks[0])
    return Run(sending, whole, mean - fmean(own))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    kinds = OURS if parser.parse_args().alone else list(REQUESTS)
    tokenizer = download(SMOL_INSTRUCT)

    print(f"{'':20}{'requests':>10}{'requests per CPU second':>30}{'mean latency over':>22}")
    print(f"{'':30}{'while sending':>15}{'whole command':>15}{'that of the server':>22}")
    runs = {}
    for kind in kinds:
        runs[kind] = each = asyncio.run(run(kind(), tokenizer, REQUESTS[kind]))
        print(
            f"{kind.name:20}{REQUESTS[kind]:>10,}{each.sending:>15,.0f}{each.whole:>15,.0f}"
            f"{each.error * 1000:>+19.2f} ms",
            flush=True,
        )

    if peers := [each.sending for kind, each in runs.items() if kind not in OURS]:
        ratio = runs[StressService].sending / max(peers)
        print(
            f"\nThe service sends {ratio:.1f} times the faster peer's; the target is {LEAST_RATIO}."
        )
        if ratio < LEAST_RATIO:
            sys.exit("Missed: requests per CPU second.")
    if any(abs(runs[kind].error) > MOST_ERROR for kind in OURS):
        sys.exit(f"Missed: a mean within {MOST_ERROR * 1000:g} ms of the server's own.")


if __name__ == "__main__":
    main()
