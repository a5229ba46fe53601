"""The service sends a deployment's measured requests with the load client.

Messages name the model and never its address, because they enter events.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from yarl import URL

from tiltyard_chassis.inference.deployed_models import DeployedModel
from tiltyard_chassis.inference.errors import (
    SEE_LOG,
    TRY_AGAIN,
    EngineError,
    EngineFullError,
    EngineUnavailableError,
)
from tiltyard_stress.client.connections import CannotConnectError, NotHttpError
from tiltyard_stress.client.load_client import LoadClient, RefusedError
from tiltyard_stress.client.replies import DroppedError, ReplyError, ServerReply

_FIXED_LENGTH = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}


class EngineLoad:
    """It has no timeout, and cancelling a call hangs up."""

    def __init__(self, model: DeployedModel) -> None:
        self._model = model
        self._name = f"The engine of {model.id}"
        self._clients: dict[str, tuple[LoadClient, bytes]] = {}

    async def aclose(self) -> None:
        for client, _ in self._clients.values():
            await client.aclose()

    async def write(self, body: dict[str, Any], on_first_token: Callable[[], None]) -> ServerReply:
        """Asks for replies of exactly `max_tokens`, and raises unless the engine did all of it."""
        client, base = await self._client()
        request = msgspec.json.encode({"model": self._model.served_name, **body, **_FIXED_LENGTH})
        read, written = len(body["prompt"]), body["n"] * body["max_tokens"]
        try:
            reply = await client.complete(
                base + b"/v1/completions", request, on_first_token, written
            )
        except CannotConnectError as error:
            cause = f"{self._name} cannot be reached; it may be restarting."
            raise EngineUnavailableError(cause, TRY_AGAIN) from error
        except (DroppedError, NotHttpError) as error:
            cause = f"{self._name} hung up before it finished."
            raise EngineUnavailableError(cause, TRY_AGAIN) from error
        except RefusedError as error:
            raise self._refusal(error) from error
        except ReplyError as error:
            raise EngineError(f"{self._name} failed. {error.cause[:300]}", SEE_LOG) from error
        if (len(reply.texts), reply.input_tokens, reply.output_tokens) != (
            body["n"],
            read,
            written,
        ):
            raise EngineError(
                f"{self._name} was to read {read} tokens and write {written} in {body['n']} "
                f"replies, but reported {reply.input_tokens} and {reply.output_tokens} in "
                f"{len(reply.texts)}.",
                SEE_LOG,
            )
        return reply

    async def metrics(self) -> bytes:
        """Returns what the engine has at `/metrics`, or else nothing."""
        client, base = await self._client()
        try:
            response = await client.get(base + b"/metrics")
        except (CannotConnectError, DroppedError, NotHttpError):
            return b""
        return response.body if response.status == 200 else b""

    async def _client(self) -> tuple[LoadClient, bytes]:
        """Asks the cluster each time, since a restarted engine has another address."""
        if not (url := await self._model.context.cluster.address(self._model.deployment)):
            cause = f"{self._name} is not running; it may be restarting."
            raise EngineUnavailableError(cause, TRY_AGAIN)
        if url not in self._clients:
            self._clients[url] = LoadClient(URL(url)), URL(url).raw_path.rstrip("/").encode()
        return self._clients[url]

    def _refusal(self, error: RefusedError) -> Exception:
        if error.status == 429:
            return EngineFullError(f"{self._name} is full.", TRY_AGAIN)
        if error.status == 404:
            # After a restart, its old address may be another engine's.
            return EngineUnavailableError(f"{self._name} does not have its model.", TRY_AGAIN)
        cause = f"{self._name} answered {error.status}: {error.words[:300].rstrip('.')}."
        if error.status in (502, 503, 504):
            return EngineUnavailableError(cause, TRY_AGAIN)
        return EngineError(cause, SEE_LOG)
