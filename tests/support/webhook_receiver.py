"""A receiver of webhooks on a thread, which verifies them with the specification's own library."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "whsec_" + "Ab3+" * 11
OTHER_SECRET = "whsec_" + "Zy9/" * 11


@dataclass
class Receiver:
    """It may be changed while it runs."""

    secret: str = SECRET
    status: int | None = 204
    """With none, it answers nothing."""
    url: str = ""
    attempts: list = field(default_factory=list)
    """The id of each request whose signature was right."""
    taken: list = field(default_factory=list)
    """The id and the body of each that it answered with a success."""


@contextmanager
def webhook_receiver(**fields):
    from standardwebhooks import Webhook, WebhookVerificationError

    receiver, closing = Receiver(**fields), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, status = self.rfile.read(int(self.headers["content-length"])), receiver.status
            try:
                content = Webhook(receiver.secret).verify(body, dict(self.headers))
                receiver.attempts.append(self.headers["webhook-id"])
            except WebhookVerificationError:
                status = 401
            if status is None:
                closing.wait()
                return
            if status < 300:
                receiver.taken.append((self.headers["webhook-id"], content))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        receiver.url = f"http://127.0.0.1:{server.server_port}/hooks/pR1vAtEpAtH"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield receiver
        finally:
            closing.set()
            server.shutdown()
