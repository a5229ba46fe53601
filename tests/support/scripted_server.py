"""An OpenAI-compatible server on a thread, with the faults and dialects that real ones have."""

import asyncio
import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from os.path import commonprefix


@dataclass
class Script:
    """May be changed while the server runs."""

    delay: float = 0.0
    places: int = 10_000
    """Requests served at once. The others queue."""
    fault: str | None = None
    faulty: object = None
    """Given a request's number, whether the fault strikes. By default it always does."""
    key: str | None = None
    lists_models: bool = True
    vocabulary: int | None = 50_000
    """None refuses token ids."""
    unknown_fields: tuple = ()
    streams: bool = True
    streams_usage: bool = True
    base: str = "/v1"
    routes: tuple = ("/completions",)
    forbidden: tuple = ()
    """A proxy answers 403 on these routes."""
    window: int | None = None
    counts_cache: str | None = None
    """`usage` or `metrics`. As in vLLM, each choice after the first finds its whole prompt."""
    url: str = ""
    requests: list = field(default_factory=list)


def _tokens(body):
    """A word is a token. Text gets one more at its start, and a message two."""
    if "messages" in body:
        return [
            t for each in body["messages"] for t in ("<", each["role"], *each["content"].split())
        ]
    prompt = body["prompt"]
    return prompt if isinstance(prompt, list) else ["<", *prompt.split()]


def _application(script):
    from aiohttp import web

    places = asyncio.Semaphore(script.places)

    seen, counters = [[]], {"queries": 0, "hits": 0}

    def cached(prompt, n):
        found = max(len(commonprefix([prompt, other])) for other in seen)  # noqa: RUF071 (lists)
        seen.append(prompt)
        counters["queries"] += n * len(prompt)
        counters["hits"] += found + (n - 1) * len(prompt)
        return found if n == 1 else len(prompt)

    async def metrics(request):
        lines = (f'vllm:prefix_cache_{k}_total{{engine="0"}} {v}\n' for k, v in counters.items())
        return web.Response(text="".join(lines) if script.counts_cache == "metrics" else "")

    def error(status, message):
        return web.json_response({"error": {"message": message}}, status=status)

    async def forbidden(request):
        return error(403, "This route is not allowed.")

    async def models(request):
        if not script.lists_models:
            return error(404, "Not Found")
        return web.json_response(
            {"data": [{"id": "model", "max_model_len": script.window}, {"id": "other"}]}
        )

    async def completions(request):
        body = await request.json()
        if script.key and (given := request.headers.get("Authorization")) != f"Bearer {script.key}":
            return error(401, f"Incorrect API key: {given}")
        if body["model"] != "model":
            return error(404, f"The model `{body['model']}` does not exist.")
        prompt = body["messages" if "/chat/" in request.path else "prompt"]
        if (
            "prompt" in body
            and isinstance(prompt, list)
            and max(prompt) >= (script.vocabulary or 0)
        ):
            return error(400, "Those token ids are not taken.")
        if any(name in body for name in script.unknown_fields):
            return error(400, "Unsupported field. For max_tokens, use max_completion_tokens.")
        if len(_tokens(body)) > (script.window or 1e9):
            return error(400, "The prompt is longer than the model's context.")
        strikes = script.faulty is None or script.faulty(len(script.requests))
        script.requests.append(body)
        fault = script.fault if strikes else None
        async with places:
            await asyncio.sleep(3600 if fault == "hangs" else script.delay)
        if fault == "html":
            return web.Response(text="<html>Sign in</html>", content_type="text/html")
        if fault == "redirects":
            return web.Response(status=307, headers={"Location": "/elsewhere"})
        if fault in ("400", "429", "500"):
            return error(int(fault), "No \x1b[31mroom")
        return await answer(request, body, fault)

    async def answer(request, body, fault):
        n = 1 if fault == "ignores n" else body.get("n", 1)
        tokens = body.get("max_tokens") or body["max_completion_tokens"]
        tokens -= fault in ("stops early", "ignores ignore_eos")
        ending = {"ignores ignore_eos": "stop", "error": "error", "abort": "abort"}.get(
            fault, "length"
        )
        counted, chat = len(_tokens(body)), "messages" in body
        usage = {
            "prompt_tokens": min(counted, 10) if fault == "cuts prompts" else counted,
            "completion_tokens": n * tokens,
        }
        hits = cached(_tokens(body), n) if script.counts_cache else 0
        if script.counts_cache == "usage" and hits:
            usage["prompt_tokens_details"] = {"cached_tokens": hits}
        usage = None if fault == "no usage" else usage
        word = {"empty": " ", "garbled": "\ufffd\x00"}.get(fault, " word")
        if not (body.get("stream") and script.streams):
            said = {"message": {"content": word * tokens}} if chat else {"text": word * tokens}
            choices = [{"index": i, **said, "finish_reason": ending} for i in range(n)]
            return web.json_response({"choices": choices, "usage": usage})

        reasons = [None] * (tokens - 1) + [ending]
        said = {"delta": {"content": word}} if chat else {"text": word}
        events = [
            {"choices": [{"index": i, **said, "finish_reason": reason}]}
            for reason in reasons
            for i in range(n)
        ]
        if script.streams_usage:
            events.append({"choices": [], "usage": usage})
        if fault == "errs in stream":
            events[1:] = [{"error": {"message": "Out of memory"}}]
        lines = [f"data: {json.dumps(event)}\n\n" for event in events] + ["data: [DONE]\n\n"]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write(lines[0].encode())
            if fault == "drops":
                request.transport.close()
            elif fault != "ends early":
                await response.write("".join(lines[1:]).encode())
        return response

    application = web.Application()
    application.add_routes(
        [
            web.get(f"{script.base}/models", models),
            web.get("/metrics", metrics),
            *(web.post(script.base + route, completions) for route in script.routes),
            *(web.post(script.base + route, forbidden) for route in script.forbidden),
        ]
    )
    return application


@contextmanager
def scripted_server(**fields):
    from aiohttp import web

    script = Script(**fields)
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(_application(script), handler_cancellation=True, shutdown_timeout=0.1)
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(runner.setup(), loop).result(60)
        site = web.TCPSite(runner, "127.0.0.1", 0, backlog=1024)
        asyncio.run_coroutine_threadsafe(site.start(), loop).result(60)
        script.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield script
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result(60)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
