"""The client sleeps through a stream's middle, and still times both of its ends."""

import asyncio
import socket
import sys
import time
from contextlib import aclosing, asynccontextmanager, closing, suppress

import pytest
from yarl import URL

from tiltyard_stress.client import connections, naps
from tiltyard_stress.client.load_client import LoadClient

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux naps")
TOKENS = 100
TOKEN = b'data: {"choices": [{"text": " word"}]}\n\n'


class Paced:
    """Writes a token every 3 ms, and notes when it wrote the first and the last."""

    tokens, nagle = TOKENS, False

    async def serve(self, reader, writer):
        peer = writer.get_extra_info("socket")
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, not self.nagle)
        with closing(writer), suppress(asyncio.CancelledError):
            while await reader.read(1000):
                await self.stream(writer)

    async def stream(self, writer):
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for _ in range(self.tokens):
            await asyncio.sleep(0.003)
            writer.write(b"%x\r\n%s\r\n" % (len(TOKEN), TOKEN))
        self.before_end = time.perf_counter()
        writer.write(b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")
        self.after_end = time.perf_counter()


@asynccontextmanager
async def taught(paced):
    """Gives a function that asks for a stream, on a client that has seen one."""
    async with await asyncio.start_server(paced.serve, "127.0.0.1", 0) as server:
        origin = URL(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        async with aclosing(LoadClient(origin)) as client:

            async def ask(on_first_token=lambda: None):
                return await client.complete(b"/", b"", on_first_token, TOKENS)

            await ask()
            yield ask


@pytest.fixture
def reads(monkeypatch):
    received, seen = connections._Connection.data_received, []

    def counted(self, data, age=0):
        seen.append(data)
        received(self, data, age)

    monkeypatch.setattr(connections._Connection, "data_received", counted)
    return seen


async def test_it_wakes_for_the_first_token_and_the_last_but_for_few_between(reads, monkeypatch):
    monkeypatch.setattr(naps, "SWEEP_SECONDS", 3600)
    before_first = []
    async with taught(Paced()) as ask:
        await ask()
        reads.clear()
        reply = await ask(lambda: before_first.append(b"".join(reads).count(TOKEN)))
    assert reply.texts == (" word" * TOKENS,)
    assert len(reads) < 12
    assert before_first[0] < 5
    assert reads[-1].count(TOKEN) < 5


async def test_it_wakes_early_for_a_server_that_its_naps_hold_back(monkeypatch):
    mark, marks, paced = naps.Naps.mark, [], Paced()
    monkeypatch.setattr(naps.Naps, "mark", lambda *it: marks.append(mark(*it)) or marks[-1])
    monkeypatch.setattr(naps, "AWAKE_SECONDS", 3600)
    paced.nagle = True
    async with taught(paced) as ask:
        await ask()
        await ask()
    assert [bool(each) for each in marks] == [False, True, False]


async def test_a_reply_that_ends_during_a_nap_is_timed_by_when_it_came(monkeypatch):
    monkeypatch.setattr(naps, "SWEEP_SECONDS", 0.4)
    paced = Paced()
    async with taught(paced) as ask:
        paced.tokens = 5
        reply = await ask()
        assert time.perf_counter() > paced.after_end + 0.01
        assert paced.before_end - 0.001 < reply.arrived < paced.after_end + 0.005
        assert (await ask()).texts == (" word" * 5,)
