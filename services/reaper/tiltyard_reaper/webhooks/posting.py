"""A notice is posted in its receiver's format, and signed as Standard Webhooks specifies."""

import asyncio
import hmac
import json
from base64 import b64encode
from collections.abc import Callable, Sequence
from datetime import datetime
from html import escape
from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import SecretStr

from tiltyard_chassis.inference.endpoints.refusals import retry_after
from tiltyard_chassis.inference.endpoints.transport import NoAnswerError, Transport
from tiltyard_chassis.settings.webhooks import Webhook, http_url, signing_keys
from tiltyard_schemas.events.webhooks import Notice
from tiltyard_schemas.release import RELEASE

T = TypeVar("T")


class Refusal(NamedTuple):
    why: str
    """It completes "The receiver ...", and holds no address, no secret and none of the answer."""
    status: int | None = None
    retry_after: float | None = None


class _UnreadableError(Exception):
    """A file of the receiver's cannot be used. The text is a refusal's."""


def body_of(notice: Notice, webhook: Webhook) -> bytes:
    content: dict[str, object]
    if webhook.format == "slack":
        text = f"{notice.text}\n{notice.data.get('url') or ''}".strip()
        # A reason is a user's text. It must not mention a channel or disguise a link.
        content = {"text": escape(text, quote=False), "mrkdwn": False, "unfurl_links": False}
    else:
        data = notice.data | {"text": notice.text}
        content = {"type": notice.type, "timestamp": notice.timestamp.isoformat(), "data": data}
    return json.dumps(content, separators=(",", ":")).encode()


def headers_of(
    message_id: str, body: bytes, keys: Sequence[bytes], now: datetime
) -> dict[str, str]:
    timestamp = str(int(now.timestamp()))
    signed = f"{message_id}.{timestamp}.".encode() + body
    signatures = [f"v1,{b64encode(hmac.digest(key, signed, 'sha256')).decode()}" for key in keys]
    return {
        "content-type": "application/json",
        "user-agent": f"Tiltyard/{RELEASE}",
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
    } | ({"webhook-signature": " ".join(signatures)} if keys else {})


async def post(
    transport: Transport, webhook: Webhook, notice: Notice, now: datetime, seconds: float
) -> Refusal | None:
    """Makes one attempt. Returns None if the receiver took the notice."""
    body = body_of(notice, webhook)
    try:
        url = _read(webhook.url, webhook.url_file, http_url)
        keys = _read(webhook.secret, webhook.secret_file, signing_keys) or []
        assert url, "the settings require one"
        headers = headers_of(notice.id, body, keys, now)
        async with asyncio.timeout(seconds), transport.send(url, headers, body) as answer:
            if 200 <= answer.status < 300:
                return None
            why = f"answered {answer.status}"
            why += ", and redirects are not followed" * (300 <= answer.status < 400)
            return Refusal(why, answer.status, retry_after(answer.headers, now))
    except TimeoutError:
        return Refusal(f"did not answer within {seconds:g} s")
    except (NoAnswerError, _UnreadableError) as error:
        return Refusal(str(error))
    except Exception as error:
        # Such an error's text may quote the URL.
        return Refusal(f"could not be sent a request ({type(error).__name__})")


def _read(given: SecretStr | None, path: Path | None, parse: Callable[[str], T]) -> T | None:
    if path is None:
        return parse(given.get_secret_value()) if given else None
    try:
        return parse(path.read_text(encoding="utf-8", errors="replace"))
    except OSError as error:
        raise _UnreadableError(f"needs {path}, which cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise _UnreadableError(f"needs {path}, which cannot be used: {error}") from None
