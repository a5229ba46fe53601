import asyncio
import ssl
import subprocess
from contextlib import asynccontextmanager
from shutil import which

import pytest
from yarl import URL

from tests.support.needs import missing
from tiltyard_stress.client.connections import CannotConnectError, Connections, NotHttpError
from tiltyard_stress.client.replies import DroppedError

OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"


class Peer:
    """Answers each request with the same bytes."""

    def __init__(self, answer, closes, step):
        self.answer, self.closes, self.step = answer, closes, step
        self.connections = 0
        self.asked, self.hung_up = asyncio.Event(), asyncio.Event()

    async def serve(self, reader, writer):
        self.connections += 1
        try:
            while await reader.readuntil(b"\r\n\r\n"):
                self.asked.set()
                for start in range(0, len(self.answer), self.step):
                    writer.write(self.answer[start : start + self.step])
                    await asyncio.sleep(0)
                if self.closes:
                    break
        except (asyncio.IncompleteReadError, ConnectionError):
            self.hung_up.set()
        finally:
            writer.close()


@asynccontextmanager
async def talking_to(answer, *, closes=False, step=1000, tls=None):
    peer = Peer(answer, closes, step)
    async with await asyncio.start_server(peer.serve, "127.0.0.1", 0, ssl=tls) as server:
        port = server.sockets[0].getsockname()[1]
        client = Connections(URL(f"http{'s' if tls else ''}://127.0.0.1:{port}"), {})
        try:
            yield peer, client
        finally:
            await client.close()


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize(
    ("answer", "closes"),
    [
        (SIZED, False),
        (CHUNKED, False),
        (b"HTTP/1.1 103 Early Hints\r\n\r\n" + SIZED, False),
        (SIZED.replace(OK, OK + b"Connection: close\r\n"), True),
        (b"HTTP/1.0 200 OK\r\n\r\nhello", True),
    ],
)
async def test_a_body_reads_alike_however_it_is_framed(answer, closes, step):
    async with talking_to(answer, closes=closes, step=step) as (peer, client):
        for _ in range(3):
            watched = []
            assert (await client.request(b"GET", b"/", b"", watched.append))[:2] == (200, b"hello")
            assert b"".join(watched) == b"hello"
    assert peer.connections == (3 if closes else 1)


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize("framing", [b"\r\n", b"Transfer-Encoding: chunked\r\n\r\ne\r\n"])
async def test_a_stream_that_is_held_open_ends_at_its_last_event(framing, step):
    async with talking_to(OK + framing + b"data: [DONE]\n\n", step=step) as (_, client):
        assert (await client.request(b"GET", b"/")).body.startswith(b"data: [DONE]")


@pytest.mark.parametrize("answer", [SIZED, CHUNKED])
async def test_a_response_cut_anywhere_is_dropped(answer):
    for end in range(len(answer)):
        async with talking_to(answer[:end], closes=True) as (_, client):
            with pytest.raises(DroppedError):
                await client.request(b"GET", b"/")


async def test_another_protocol_is_named_as_such():
    async with talking_to(b"SSH-2.0-OpenSSH\r\n") as (_, client):
        with pytest.raises(NotHttpError):
            await client.request(b"GET", b"/")


async def test_cancelling_hangs_up():
    async with talking_to(b"") as (peer, client):
        request = asyncio.create_task(client.request(b"GET", b"/"))
        await peer.asked.wait()
        request.cancel()
        await asyncio.wait_for(peer.hung_up.wait(), 60)


async def test_a_certificate_must_come_from_a_trusted_authority(tmp_path, monkeypatch):
    if not which("openssl"):
        missing("needs openssl, to make a certificate")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext".split()  # noqa: SIM905
    command += ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)

    async with talking_to(SIZED, tls=tls) as (_, client):
        with pytest.raises(CannotConnectError):
            await client.request(b"GET", b"/")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    async with talking_to(SIZED, tls=tls) as (_, client):
        assert (await client.request(b"GET", b"/"))[:2] == (200, b"hello")
