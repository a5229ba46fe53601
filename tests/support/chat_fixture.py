"""A real context and gateway, whose submissions are put straight onto engines that a test runs."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from aiohttp import web

from tiltyard_chassis.runtime.wiring import open_context
from tiltyard_chassis.settings import Settings
from tiltyard_chassis.telemetry.probes import listen
from tiltyard_schemas import Deployed, Quantized, StressChecked, SubmissionCreated
from tiltyard_schemas.events.quantize import Artifact


@dataclass
class Addresses:
    """All of a cluster that chat and the profile use."""

    urls: dict = field(default_factory=dict)

    async def address(self, name):
        return self.urls.get(name)

    async def observe(self, name):
        return None


class ChatFixture:
    def __init__(self, context, chat):
        self.context, self.chat = context, chat

    async def add(self, name, folder=None, server=None, *, checked=True, reward=None, **spec):
        """Publishes a life up to its stress check. `server` has the `url` and `model` to ask."""
        artifact = self._store(name, Path(folder)) if folder else None
        if folder:
            spec["model_repo"] = "tests/model"
            self.context.cluster.urls[server.model] = server.url
        deployment = server.model if server else None
        life = [
            SubmissionCreated(**spec),
            Quantized(artifact=artifact, reward_model=reward),
            Deployed(deployment=deployment),
        ]
        if checked:
            life += [StressChecked(rounds=()), Deployed(deployment=deployment, role="profiler")]
        await self.publish(name, *life)

    async def publish(self, subject, *payloads):
        await self.context.publish_all([self.context.event(subject, each) for each in payloads])
        await self.context.view.catch_up()

    def _store(self, name, folder):
        key = self.context.artifact_folder(name)
        no_weights = shutil.ignore_patterns("*.safetensors")
        shutil.copytree(folder, self.context.store.local_path(key), ignore=no_weights)
        config = json.loads((folder / "config.json").read_text())
        return Artifact(
            folder=key,
            profile="none",
            architecture=config["architectures"][0],
            context_length=config.get("max_position_embeddings"),
            num_parameters=1,
            size_bytes=1,
        )

    @asynccontextmanager
    async def gateway(self):
        """The real service, on a free port. Gives its URL."""
        from tiltyard_gateway.service import build

        with listen("127.0.0.1", 0) as port:
            (loop,) = build(self.context, port).loops
            running = asyncio.create_task(loop())
            try:
                yield f"http://127.0.0.1:{port.getsockname()[1]}"
            finally:
                running.cancel()
                with suppress(asyncio.CancelledError):
                    await running


@asynccontextmanager
async def open_chat_fixture(home, **settings):
    async with open_context("test", Settings(home=home, **settings)) as context:
        context.cluster = Addresses()
        context.random.seed(0)
        yield ChatFixture(context, context.chat)


@pytest.fixture
async def chat_fixture(tmp_path):
    async with open_chat_fixture(tmp_path / "home") as opened:
        yield opened


@dataclass
class StubEngine:
    """For faults, and for replies that a test must choose. It keeps the bodies that it is sent."""

    model: str
    url: str = ""
    bodies: list = field(default_factory=list)
    asked: asyncio.Event = field(default_factory=asyncio.Event)
    hung_up: asyncio.Event = field(default_factory=asyncio.Event)


@asynccontextmanager
async def stub_engine(answer, model="stub"):
    """`await answer(request, body)` gives a response, or JSON."""
    stub = StubEngine(model)

    async def handle(request):
        stub.bodies.append(await request.json())
        stub.asked.set()
        try:
            answered = await answer(request, stub.bodies[-1])
        except asyncio.CancelledError:
            stub.hung_up.set()
            raise
        return web.json_response(answered) if isinstance(answered, dict) else answered

    app = web.Application()
    app.router.add_post("/{path:.*}", handle)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        stub.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield stub
    finally:
        await runner.cleanup()


def completions(*replies):
    """An engine's answer. Each reply is a text, or a text with its tokens and their logprobs."""
    choices = []
    for index, reply in enumerate(replies):
        text, tokens, logprobs = (reply, [9], [-1.0]) if isinstance(reply, str) else reply
        names = [f"token_id:{token}" for token in tokens]
        logprobs = {"tokens": names, "token_logprobs": logprobs}
        choices.append(
            {"index": index, "text": text, "finish_reason": "length", "logprobs": logprobs}
        )
    return {"choices": choices, "usage": {"prompt_tokens": 1, "completion_tokens": len(replies)}}


def answering(body):
    async def answer(request, _):
        return body

    return answer


async def hanging(request, body):
    await asyncio.Event().wait()


def streaming(*texts, then="[DONE]"):
    """Streams one reply, and then finishes, or does as `then` says: `hang` or `drop`."""

    async def answer(request, body):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for number, text in enumerate(texts, 1):
            reason = "length" if number == len(texts) and then == "[DONE]" else None
            chunk = {"choices": [{"index": 0, "text": text, "finish_reason": reason}]}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
        if then == "hang":
            await hanging(request, body)
        await response.write_eof(b"data: [DONE]\n\n" if then == "[DONE]" else b"")
        return response

    return answer
