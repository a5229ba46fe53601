"""The server implements the part of vLLM's HTTP API that Tiltyard uses."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ValidationError

from tiltyard_engine import responses
from tiltyard_engine.adapters import AdapterRegistry
from tiltyard_engine.errors import RequestError
from tiltyard_engine.generation import steps
from tiltyard_engine.generation.choices import TokenDelta
from tiltyard_engine.generation.sampling import Ranked
from tiltyard_engine.generation.scheduler import Scheduler
from tiltyard_engine.models.base import Adapter
from tiltyard_engine.models.loading import ServedModel
from tiltyard_engine.requests import (
    AdapterBody,
    ClassifyBody,
    CompletionBody,
    LoadAdapterBody,
    Prompt,
    RequestBody,
    TokenizeBody,
)

BodyT = TypeVar("BodyT", bound=BaseModel)


class EngineApi:
    def __init__(
        self, name: str, served: ServedModel, scheduler: Scheduler, adapters: AdapterRegistry
    ) -> None:
        self.name = name
        self._served = served
        self._scheduler = scheduler
        self._adapters = adapters

    def application(self, *, loads_adapters: bool) -> web.Application:
        app = web.Application(middlewares=[_error_responses], client_max_size=16 << 20)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/tokenize", self._tokenize)
        if loads_adapters:
            app.router.add_post("/v1/load_lora_adapter", self._load_adapter)
            app.router.add_post("/v1/unload_lora_adapter", self._unload_adapter)
        if self._served.classifies:
            app.router.add_post("/classify", self._classify)
        else:
            app.router.add_post("/v1/completions", self._complete)
        return app

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _metrics(self, _: web.Request) -> web.Response:
        running, waiting = self._scheduler.load
        return web.Response(
            text=f"vllm:num_requests_running {running}\nvllm:num_requests_waiting {waiting}\n"
        )

    async def _models(self, _: web.Request) -> web.Response:
        card = {"object": "model", "owned_by": "tiltyard_engine"}
        base = {"id": self.name, **card, "parent": None, "max_model_len": self._served.max_length}
        adapters = [
            {"id": name, **card, "parent": self.name, "root": str(folder)}
            for name, folder in self._adapters.folders.items()
        ]
        return web.json_response({"object": "list", "data": [base, *adapters]})

    async def _load_adapter(self, request: web.Request) -> web.Response:
        body = await _read(request, LoadAdapterBody)
        if (name := body.lora_name) == self.name:
            raise RequestError(f"The lora adapter '{name}' conflicts with a served base model.")
        await self._adapters.load(name, Path(body.lora_path))
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def _unload_adapter(self, request: web.Request) -> web.Response:
        name = (await _read(request, AdapterBody)).lora_name
        await self._adapters.unload(name)
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await _read(request, TokenizeBody)
        self._model_name(body)
        tokens = self._encode(body.prompt, body)
        return web.json_response(
            {"count": len(tokens), "max_model_len": self._served.max_length, "tokens": tokens}
        )

    async def _classify(self, request: web.Request) -> web.Response:
        body, served = await _read(request, ClassifyBody), self._served
        head, adapter = self._head("classify", "list", body), await self._adapter(body)
        prompts = [self._tokens(prompt, body, max_tokens=0) for prompt in body.prompts]
        begin = partial(steps.classify, served, adapter, prompts)
        with self._scheduler.run(begin, 1, body.priority) as emitted:
            data = [
                responses.classification(index, logits, served, activate=body.use_activation)
                for index, logits in enumerate([each async for each in emitted])
            ]
        usage = responses.usage(sum(map(len, prompts)), 0)
        return web.json_response({**head, "data": data, "usage": usage})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body, served = await _read(request, CompletionBody), self._served
        head, adapter = self._head("cmpl", "text_completion", body), await self._adapter(body)
        prompt = self._tokens(body.prompt, body, max_tokens=body.max_tokens)
        scored: list[Ranked] = []
        begin = partial(steps.complete, served, adapter, prompt, body, scored)
        with self._scheduler.run(begin, body.n, body.priority) as emitted:
            if body.stream:
                return await self._stream(request, head, body, len(prompt), emitted)
            choices: list[list[TokenDelta]] = [[] for _ in range(body.n)]
            async for deltas in emitted:
                for delta in deltas:
                    choices[delta.index].append(delta)
        asked = body.prompt_logprobs is not None
        shared = {"prompt_logprobs": responses.prompt_logprobs(scored, served) if asked else None}
        return web.json_response(
            {
                **head,
                "choices": [responses.choice(each, body, served) | shared for each in choices],
                "usage": responses.usage(len(prompt), sum(map(len, choices))),
            }
        )

    async def _stream(
        self,
        request: web.Request,
        head: dict[str, Any],
        body: CompletionBody,
        prompt_tokens: int,
        emitted: AsyncIterator[list[TokenDelta]],
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        written = 0

        async def send(*chunks: dict[str, Any]) -> None:
            await response.write("".join(f"data: {json.dumps(c)}\n\n" for c in chunks).encode())

        with suppress(ConnectionError):
            await response.prepare(request)
            try:
                async for deltas in emitted:
                    written += len(deltas)
                    choices = (responses.choice([delta], body, self._served) for delta in deltas)
                    await send(*({**head, "choices": [choice]} for choice in choices))
                if body.stream_options.include_usage:
                    usage = responses.usage(prompt_tokens, written)
                    await send({**head, "choices": [], "usage": usage})
            except RequestError as error:
                await send(responses.error(str(error), error.status))
            await response.write_eof(b"data: [DONE]\n\n")
        return response

    def _head(self, prefix: str, kind: str, body: RequestBody) -> dict[str, Any]:
        identifier, model = f"{prefix}-{uuid.uuid4().hex}", self._model_name(body)
        return {"id": identifier, "object": kind, "created": int(time.time()), "model": model}

    async def _adapter(self, body: RequestBody) -> Adapter | None:
        name = self._model_name(body)
        return None if name == self.name else await self._adapters.get(name)

    def _model_name(self, body: RequestBody) -> str:
        if body.model not in (None, self.name) and body.model not in self._adapters.folders:
            raise RequestError(f"The model `{body.model}` does not exist. Use `{self.name}`.", 404)
        return body.model or self.name

    def _encode(self, text: str, body: RequestBody) -> list[int]:
        encoding = self._served.tokenizer.encode(text, add_special_tokens=body.add_special_tokens)
        return list(encoding.ids)

    def _tokens(self, prompt: Prompt, body: RequestBody, max_tokens: int) -> list[int]:
        tokens = self._encode(prompt, body) if isinstance(prompt, str) else prompt
        most, vocab_size = self._served.max_length, self._served.model.vocab_size
        if not tokens:
            raise RequestError("The prompt is empty. Send at least one token.")
        if len(tokens) + max_tokens > most:
            raise RequestError(
                f"This model's maximum context length is {most} tokens, but the prompt has "
                f"{len(tokens)} and the reply may have {max_tokens}. Shorten one of them."
            )
        if min(tokens) < 0 or max(tokens) >= vocab_size:
            raise RequestError(f"A token id is out of vocabulary. Use 0 to {vocab_size - 1}.")
        return tokens


async def _read(request: web.Request, kind: type[BodyT]) -> BodyT:
    try:
        return kind.model_validate_json(await request.read())
    except ValidationError as error:
        first = error.errors()[0]
        raise RequestError(f"{(first['loc'] or ['body'])[0]}: {first['msg']}") from None


@web.middleware
async def _error_responses(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        return web.json_response(
            responses.error(str(error), error.status),
            status=error.status,
            headers={"Retry-After": "1"} if error.status == 429 else None,
        )
