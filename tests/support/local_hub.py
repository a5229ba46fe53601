"""One folder served as a Hugging Face repo, with faults or a throttle."""

import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "ab" * 20
_PIECE = 2**20


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, size=0, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": size, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def do_GET(self):
        hub = self.server
        hub.paths.append(self.path)
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self.answer(401, X_Error_Code="GatedRepo")
        folder = next((f for name, f in hub.repos.items() if f"/{name}/" in self.path), hub.folder)
        if "/api/models/" in self.path:
            if self.path.rpartition("/")[2] not in ("main", "v1"):
                return self.answer(404, X_Error_Code="RevisionNotFound")
            files = [{"rfilename": path.name} for path in folder.iterdir()]
            body = json.dumps({"sha": COMMIT, "siblings": files}).encode()
            self.answer(200, len(body))
            return self.wfile.write(body)
        path = folder / self.path.rpartition("/")[2]
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        size = path.stat().st_size
        stop = min(last + 1, size)
        hub.ranges.add((path.name, start, stop))
        fault = hub.faults.pop(0) if hub.faults and start else None
        if isinstance(fault, int):
            return self.answer(fault, Retry_After=0)
        self.answer(206, stop - start, Content_Range=f"bytes {start}-{stop - 1}/{size}")
        stop = (start + stop) // 2 if fault == "drop" else stop
        with path.open("rb") as file, suppress(ConnectionError):
            for at in range(start, stop, _PIECE):
                hub.pace(min(_PIECE, stop - at))
                self.connection.sendfile(file, at, min(_PIECE, stop - at))


class _Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def pace(self, size):
        """All connections share one link."""
        if self.rate:
            with self.lock:
                self.free_at = due = max(self.free_at, time.monotonic() - 0.005) + size / self.rate
            time.sleep(max(due - time.monotonic(), 0))


@contextmanager
def local_hub(folder, token=None, faults=(), bytes_per_second=None, repos=()):
    """Each fault, a status or `drop`, meets one request for weights. `repos` gives some names
    folders of their own."""
    with _Hub(("127.0.0.1", 0), _Handler) as hub:
        hub.folder, hub.token, hub.faults, hub.paths = Path(folder), token, list(faults), []
        hub.rate, hub.free_at, hub.lock = bytes_per_second, 0, threading.Lock()
        hub.url, hub.repos, hub.ranges = f"http://127.0.0.1:{hub.server_port}", dict(repos), set()
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
