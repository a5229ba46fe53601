"""This module sends the stress check's requests to a standalone server."""

import json
from random import Random

from tiltyard_stress.client.prompts import WORDS
from tiltyard_stress.client.replies import ReplyError, ServerReply
from tiltyard_stress.standalone.dialects import Dialect, check_choices
from tiltyard_stress.standalone.server import RequestRejectedError, Server


class StandaloneCheck:
    """Each request is a chat turn that any model can continue."""

    def __init__(self, server: Server, random: Random, output_tokens: int, best_of: int) -> None:
        self._server, self._random = server, random
        self._output_tokens, self._best_of = output_tokens, best_of
        self._dialect = Dialect(stream=False, stream_options=False, ignore_eos=False)

    async def ask(self, timeout: float) -> None:
        """Raises unless some reply is legible. A user sees only one of them, so one is enough."""
        reply = await self._server.find_route(lambda: self._send(timeout))
        check_choices(reply, self._best_of)
        if any(_is_legible(character) for text in reply.texts for character in text):
            return
        if reply.has_tokens and not any(reply.texts):
            raise ReplyError(
                "The model wrote only reasoning, and no reply.", "Raise --output-tokens."
            )
        raise ReplyError("The reply is empty or unreadable.", "Check the model that is served.")

    async def _send(self, timeout: float) -> ServerReply:
        topic = " and ".join(self._random.sample(WORDS, 2))
        asked = f"Tell me a short story about {topic}."
        request = self._dialect.fields(self._server, self._output_tokens, self._best_of)
        if self._server.route.api == "chat":
            request["messages"] = [{"role": "user", "content": asked}]
        else:
            request["prompt"] = f"{topic}\nUser: {asked}\nBot: Once upon a time"
        try:
            return await self._server.complete(json.dumps(request).encode(), timeout)
        except RequestRejectedError as error:
            if (renamed := self._dialect.renamed_for(error)) == self._dialect:
                raise
            self._dialect = renamed
        return await self._send(timeout)


def _is_legible(character: str) -> bool:
    return character.isprintable() and character not in " \N{REPLACEMENT CHARACTER}"
