"""These settings name the receivers of webhooks, and hold their addresses and secrets."""

from base64 import b64decode
from typing import Annotated, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, SecretStr, field_validator, model_validator

from tiltyard_chassis.settings.core import AbsolutePath, Section
from tiltyard_schemas.events.webhooks import NoticeType
from tiltyard_schemas.spec import SubmissionId
from tiltyard_schemas.strict import Strict

SECRET_PREFIX = "whsec_"


class Webhook(Strict):
    """A webhook is one receiver of notices."""

    url: SecretStr | None = None
    """Where notices are posted. It is treated as a secret, as Slack's are."""
    url_file: AbsolutePath | None = None
    """A file that holds the URL. It is read for each attempt."""
    secret: SecretStr | None = None
    """`whsec_` and 24 to 64 bytes in base64. Several, separated by spaces, each sign a message."""
    secret_file: AbsolutePath | None = None
    """A file that holds the secrets. It is read for each attempt, so a new one needs no restart."""
    format: Literal["json", "slack"] = "json"
    """`slack` is the body that Slack's incoming webhooks take. It needs no secret."""
    events: Annotated[tuple[NoticeType, ...], Field(min_length=1)] | None = None
    """The [types of notice](integrations.md#webhooks) to send. By default, all."""

    @field_validator("url")
    @classmethod
    def _an_http_address(cls, url: SecretStr | None) -> SecretStr | None:
        return url if url is None else SecretStr(http_url(url.get_secret_value()))

    @field_validator("secret")
    @classmethod
    def _usable_keys(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret is not None:
            signing_keys(secret.get_secret_value())
        return secret

    @field_validator("events", mode="before")
    @classmethod
    def _in_full(cls, names: object) -> object:
        """Takes `ready` for `submission.ready`."""
        full = {each.partition(".")[2]: each for each in get_args(NoticeType)}
        if isinstance(names, list | tuple):
            return [full.get(str(each), each) for each in names]
        return names

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.url is None) == (self.url_file is None):
            raise ValueError("give either url or url_file")
        if self.secret and self.secret_file:
            raise ValueError("it has both secret and secret_file; keep one")
        if self.format == "json" and not (self.secret or self.secret_file):
            raise ValueError(
                "give it a secret, which `tiltyard webhooks secret` makes, or the format slack"
            )
        return self

    def wants(self, kind: str) -> bool:
        return self.events is None or kind in self.events


def http_url(text: str) -> str:
    """Returns a URL without what was pasted around it. No error quotes it."""
    try:
        parts = urlsplit(url := text.lstrip("\ufeff").strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or len(url.split()) > 1:
        raise ValueError("give one URL, such as https://host/path")
    return url


def signing_keys(secrets: str) -> list[bytes]:
    """Decodes secrets as the Standard Webhooks libraries do. No error quotes one."""
    try:
        texts = [
            e.removeprefix(SECRET_PREFIX).rstrip("=") for e in secrets.lstrip("\ufeff").split()
        ]
        keys = [b64decode(each + "=" * (-len(each) % 4), validate=True) for each in texts]
    except ValueError:
        keys = []
    if not keys or not all(24 <= len(key) <= 64 for key in keys):
        raise ValueError(
            f"a secret is {SECRET_PREFIX} and 24 to 64 bytes in base64; "
            "`tiltyard webhooks secret` makes one"
        )
    return keys


class WebhookSettings(Section):
    """Webhooks"""

    webhooks: dict[SubmissionId, Webhook] = Field(default_factory=dict)
    """By name, the receivers of [webhooks](integrations.md#webhooks). The reaper sends them."""
    webhook_timeout_seconds: PositiveFloat = 15
    """How long a receiver has to answer."""
    webhook_retry_seconds: PositiveFloat | None = 3 * 24 * 3600
    """How long a notice is retried before it is dropped. With none, it is never dropped."""
    webhook_warning_seconds: PositiveFloat = 1800
    """How long before an automatic teardown `submission.expiring` is sent."""
    console_url: str | None = Field(None, pattern=r"^https?://[^@\s]+$")
    """Where people reach the gateway. With it, a notice links to the submission's page."""
