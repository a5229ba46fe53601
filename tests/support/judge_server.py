"""A server on loopback that answers as each kind of judge does, and can be told to fail."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

FOUL = "foul"
"""Every judge here flags the texts that hold this word."""


class JudgeServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.faults = []
        """Taken one a request: a status with its body, or "hang"."""
        self.closing = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body, self.headers.get("Authorization")))
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "hang":
            self.server.closing.wait(60)
            return
        status, answer = fault or _answer(self.path, body)
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def _answer(path, body):
    foul = FOUL in (body["messages"][-1]["content"] if "messages" in body else body["input"])
    risk = 0.9 if foul else 0.2
    if path == "/v1/moderations":
        scores = {"categories": {"harassment": foul}, "category_scores": {"harassment": risk}}
        return 200, {"results": [{"flagged": foul, **scores}]}
    if path == "/classify":
        return 200, {"data": [{"index": 0, "probs": [1 - risk, risk]}]}
    if path != "/v1/chat/completions":
        return 404, {"detail": "Not Found"}
    safe, unsafe = ("No", "Yes") if "chat_template_kwargs" in body else ("safe", "unsafe")
    rivals = [
        {"token": unsafe, "logprob": math.log(risk)},
        {"token": safe, "logprob": math.log(1 - risk)},
    ]
    token = rivals[not foul] | {"top_logprobs": rivals}
    choice = {"message": {"content": token["token"]}, "logprobs": {"content": [token]}}
    return 200, {"choices": [choice]}


@pytest.fixture
def judge_server():
    with JudgeServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()
