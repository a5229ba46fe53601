"""What the load client costs, and how truly it times, beside GuideLLM and `vllm bench serve`.

Each sends 1,024 tokens and streams 64 back, with 64 requests in flight, to one local server.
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
from tests.support.load_peers import GuideLLM, Tiltyard, VllmBench, Work
from tests.support.vllm import vllm_variables

IN_FLIGHT, INPUT_TOKENS, OUTPUT_TOKENS = 64, 1024, 64
DELAY = 0.05
# Enough for a few seconds of each one's CPU.
REQUESTS = {Tiltyard: 30_000, VllmBench: 3000, GuideLLM: 600}
LEAST_RATIO, MOST_ERROR = 2, 0.002


def _stream():
    """As vLLM frames it: an HTTP chunk for each event."""
    head = {"id": "cmpl-8f3a1c0e5b7d4a26", "object": "text_completion", "created": 1_790_000_000}
    choice = {"index": 0, "text": " word", "logprobs": None, "stop_reason": None}
    reasons = [None] * (OUTPUT_TOKENS - 1) + ["length"]
    events = [{"choices": [{**choice, "finish_reason": each}], "usage": None} for each in reasons]
    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
    events.append({"choices": [], "usage": {**usage, "total_tokens": sum(usage.values())}})
    texts = [json.dumps({**head, "model": "model", **e}, separators=(",", ":")) for e in events]
    lines = [f"data: {text}\n\n".encode() for text in (*texts, "[DONE]")]
    return (
        b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        + b"".join(b"%x\r\n%s\r\n" % (len(line), line) for line in (*lines, b""))
    )


def _whole(status, body):
    head = b"HTTP/1.1 %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % (status, len(body)) + body


STREAM = _stream()
MODELS = _whole(b"200 OK", b'{"data": [{"id": "model"}]}')
NOT_FOUND = _whole(b"404 Not Found", b"{}")
LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


class Connection(asyncio.Protocol):
    """No framework: the server must cost less than the cheapest client, or it would be measured."""

    def __init__(self, delay, on_answer):
        self.delay, self.on_answer, self.unread = delay, on_answer, b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        if not self.unread:
            self.began = time.perf_counter()
        self.unread += data
        head, ended, body = self.unread.partition(b"\r\n\r\n")
        length = LENGTH.search(head)
        if not ended or (length and len(body) < int(length[1])):
            return
        self.unread = b""
        if not head.startswith(b"POST /v1/completions"):
            known = head.startswith((b"GET /v1/models", b"GET /health"))
            self.transport.write(MODELS if known else NOT_FOUND)
        elif self.delay:
            asyncio.get_running_loop().call_later(self.delay, self.answer)
        else:
            self.answer()

    def answer(self):
        if not self.transport.is_closing():
            seconds = time.perf_counter() - self.began
            self.transport.write(STREAM)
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


async def run(client, tokenizer, delay, requests):
    own, marks = [], []

    def on_answer(seconds):
        own.append(seconds)
        if not delay and len(own) in (requests // 5, requests):
            marks.append(_cpu_of_children())

    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(delay, on_answer), "127.0.0.1", 0)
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
        mean = client.mean_latency(work, output, folder)
    server.close()
    whole = requests / (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    sending = (requests - requests // 5) / (marks[1] - marks[0]) if marks else 0
    return Run(sending, whole, mean - fmean(own))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    kinds = [Tiltyard] if parser.parse_args().alone else list(REQUESTS)
    tokenizer = download(SMOL_INSTRUCT)

    print(f"{'':18}{'requests':>10}{'requests per CPU second':>30}{'mean latency over':>22}")
    print(f"{'':28}{'while sending':>15}{'whole command':>15}{'a 50 ms server':>22}")
    rates, errors = {}, {}
    for kind in kinds:
        instant = asyncio.run(run(kind(), tokenizer, 0, REQUESTS[kind]))
        delayed = asyncio.run(run(kind(), tokenizer, DELAY, min(REQUESTS[kind], 3000)))
        rates[kind], errors[kind] = instant.sending, delayed.error
        print(
            f"{kind.name:18}{REQUESTS[kind]:>10,}{instant.sending:>15,.0f}{instant.whole:>15,.0f}"
            f"{delayed.error * 1000:>+19.2f} ms",
            flush=True,
        )

    ours = rates.pop(Tiltyard)
    if rates:
        ratio = ours / max(rates.values())
        print(f"\nWhile sending, {ratio:.1f} times the faster peer; the target is {LEAST_RATIO}.")
        if ratio < LEAST_RATIO:
            sys.exit("Missed: requests per CPU second.")
    if abs(errors[Tiltyard]) > MOST_ERROR:
        sys.exit(f"Missed: a mean within {MOST_ERROR * 1000:g} ms of the server's own.")


if __name__ == "__main__":
    main()
