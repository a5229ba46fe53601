"""This module lets a browser visit the gateway of a simulation, where an hour takes a moment."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue
from threading import Thread

from tests.support.latency_curves import run_virtually


class _Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        given = {"content": body, "headers": dict(self.headers)}
        answer = self.server.run(lambda it: it.http.request(self.command, self.path, **given))
        self.send_response(answer.status_code)
        for name, value in answer.headers.multi_items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer.content)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


class _Site(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.url, self.jobs = f"http://127.0.0.1:{self.server_port}", SimpleQueue()

    def run(self, work):
        """Awaits `work(scene)` in the simulation, whose clock stands still between such calls."""
        self.jobs.put((work, done := Future()))
        return done.result(120)


@contextmanager
def simulated_site(opening):
    """`opening` is an async context manager. It gives a scene whose `http` reaches a gateway."""
    ready = Future()

    async def serve():
        async with opening as scene:
            ready.set_result(None)
            for work, done in iter(site.jobs.get, None):
                try:
                    done.set_result(await asyncio.wait_for(work(scene), 3600))
                except Exception as error:
                    done.set_exception(error)

    with _Site() as site, ThreadPoolExecutor(1) as pool:
        serving = pool.submit(run_virtually, serve())
        serving.add_done_callback(lambda it: ready.done() or ready.set_exception(it.exception()))
        ready.result()
        Thread(target=site.serve_forever, daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()
            site.jobs.put(None)
        serving.result()
