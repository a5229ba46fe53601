"""A `/v1/completions` server on a thread, with the faults and dialects that real ones have."""

import asyncio
import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field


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
    url: str = ""
    requests: list = field(default_factory=list)


def _application(script):
    from aiohttp import web

    places = asyncio.Semaphore(script.places)

    def error(status, message):
        return web.json_response({"error": {"message": message}}, status=status)

    async def models(request):
        if not script.lists_models:
            return error(404, "Not Found")
        return web.json_response({"data": [{"id": "model"}, {"id": "other"}]})

    async def completions(request):
        body = await request.json()
        if script.key and (given := request.headers.get("Authorization")) != f"Bearer {script.key}":
            return error(401, f"Incorrect API key: {given}")
        if body["model"] != "model":
            return error(404, f"The model `{body['model']}` does not exist.")
        prompt = body["prompt"]
        if isinstance(prompt, list) and max(prompt) >= (script.vocabulary or 0):
            return error(400, "Those token ids are not taken.")
        if any(name in body for name in script.unknown_fields):
            return error(400, "Unknown field.")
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
        prompt = body["prompt"]
        n = 1 if fault == "ignores n" else body.get("n", 1)
        tokens = body["max_tokens"] - (fault == "stops early")
        # Text gets a token of the server's own at its start.
        counted = len(prompt) if isinstance(prompt, list) else len(prompt.split()) + 1
        usage = {
            "prompt_tokens": min(counted, 10) if fault == "cuts prompts" else counted,
            "completion_tokens": n * tokens,
        }
        usage = None if fault == "no usage" else usage
        word = {"empty": " ", "garbled": "\ufffd\x00"}.get(fault, " word")
        if not (body.get("stream") and script.streams):
            choices = [{"index": i, "text": word * tokens} for i in range(n)]
            return web.json_response({"choices": choices, "usage": usage})

        reasons = [None] * (tokens - 1) + ["length"]
        events = [
            {"choices": [{"index": i, "text": word, "finish_reason": reason}]}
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
        [web.get("/v1/models", models), web.post("/v1/completions", completions)]
    )
    return application


@contextmanager
def scripted_server(**fields):
    from aiohttp import web

    script = Script(**fields)
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(_application(script), handler_cancellation=True, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start())
    script.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield script
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result(60)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
