"""Every service and command shares these settings."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)

from tiltyard_schemas.topics import DEFAULT_PREFIX, Topic

AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Section(BaseModel):
    """A section is a group of settings. A subclass's docstring is its heading in the docs."""

    model_config = ConfigDict(use_attribute_docstrings=True, allow_inf_nan=False)


class CoreSettings(Section):
    """General"""

    home: AbsolutePath = Field(Path("~/.tiltyard"), validate_default=True)
    """Holds the embedded log, the artifacts and the records of local engines."""
    preset: Literal["production", "small"] = "production"
    """`small` has sample counts that suit a CPU. `tiltyard up` chooses it."""
    bus: str | None = None
    """`kafka://host:9092`, with more brokers after commas, or `sqlite:///path`. By default, the
    log under `home`."""
    store: str | None = None
    """`s3://bucket/prefix`, or a folder. By default, a folder under `home`."""
    cluster: Literal["local", "kserve"] = "local"
    """Whether engines are processes of this machine, or KServe InferenceServices."""
    host: str = "127.0.0.1"
    """The address that a service listens on. To listen beyond loopback, the gateway needs
    `tokens`."""
    port: int | None = Field(None, ge=1, le=65535)
    """The port that a service listens on. By default 8700 for the gateway, and 8701 to 8705 for
    the health and metrics of the quantizer, deployer, stress service, scorer and reaper."""
    url: str = "http://127.0.0.1:8700"
    """Where commands and the Python client find the gateway."""
    token: SecretStr | None = None
    """The bearer token that commands and the Python client send."""
    log_format: Literal["auto", "json", "text"] = "auto"
    """`auto` is text on a terminal, and JSON lines elsewhere."""
    retry_seconds: float = Field(600, gt=0)
    """How long a stage keeps trying through an outage before it fails."""
    shutdown_seconds: float = Field(20, gt=0)
    """How long after SIGTERM a job has to reach a point where it can stop."""

    @field_validator("bus")
    @classmethod
    def _known_bus(cls, bus: str | None) -> str | None:
        broker = r"[\w.\[\]:-]+:\d+"
        if bus and not re.fullmatch(rf"kafka://{broker}(,{broker})*/?|sqlite:///.+", bus):
            raise ValueError("give kafka://host:port, or sqlite:///path")
        return bus

    @property
    def on_kafka(self) -> bool:
        return str(self.bus).startswith("kafka://")

    @property
    def log_path(self) -> Path:
        return Path(self.bus.removeprefix("sqlite://")) if self.bus else self.home / "log.sqlite"


class BusSettings(Section):
    """Topics and Kafka"""

    topic_prefix: str = Field(DEFAULT_PREFIX, pattern=r"^[A-Za-z0-9._-]{0,100}$")
    """The prefix of every topic and consumer group on Kafka."""
    partitions: int = Field(6, ge=1, le=1000)
    """Partitions of each new topic. It caps a service's useful replicas. Partitions that are added
    later are not used."""
    conversation_retention_days: float = Field(30, gt=0)
    """How long the text of battles is kept. On Kafka it applies when the topic is created, and
    `tiltyard doctor` reports a difference."""
    erasure_lag_seconds: float = Field(12 * 3600, ge=1)
    """The `max.compaction.lag.ms` of `conversations`. Kafka rewrites that topic this often, and
    erases a [forgotten user's text](security.md#forgetting-a-user) within 1.25 times this."""
    evaluation_retention_days: float = Field(30, gt=0)
    """How long evaluations' conversations, replies and verdicts are kept. Their results stay."""
    feedback_retention_days: float = Field(30, gt=0)
    """How long an app's feedback is kept. The figures of canaries and experiments stay."""
    progress_retention_days: float = Field(30, gt=0)
    """How long submissions' logs are kept."""
    snapshot_records: int | None = Field(5000, ge=1)
    """After this many new records the reaper renews the snapshot, from which services start, and a
    scorer saves its count of a partition's votes."""
    kafka_replication: int | None = Field(None, ge=1)
    """The replication factor of new topics. By default 3, or the number of brokers if fewer."""
    kafka_tls: bool = False
    """Connect with TLS, and check the brokers' certificates."""
    kafka_ca_file: AbsolutePath | None = None
    """The authority that signed the brokers' certificates. By default, the system's."""
    kafka_cert_file: AbsolutePath | None = None
    """A client certificate, for mutual TLS."""
    kafka_key_file: AbsolutePath | None = None
    """The client certificate's key, if that file does not hold it."""
    kafka_sasl_mechanism: Literal["SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN", "OAUTHBEARER"] = (
        "SCRAM-SHA-512"
    )
    """Used once a user name and a password are set."""
    kafka_username: str | None = None
    """For SASL."""
    kafka_password: SecretStr | None = None
    """For SASL."""
    kafka_oauth_token_url: str | None = Field(None, pattern=r"^https?://[^@\s]+$")
    """For OAUTHBEARER: the token endpoint. `kafka_username` and `kafka_password` are then the
    client's id and secret."""
    kafka_oauth_scope: str | None = None
    """The scope to ask that endpoint for."""
    kafka_oauth_token_file: AbsolutePath | None = None
    """For OAUTHBEARER: a file that holds the token, and is read for each new connection."""
    kafka_request_seconds: float = Field(30, gt=0)
    """How long to wait for a broker's answer."""
    kafka_session_seconds: float = Field(15, gt=0)
    """How long after a replica dies another takes over its work."""
    kafka_poll_interval_seconds: float = Field(300, gt=0)
    """A replica that has not polled for this long loses its work. Long jobs keep polling."""
    stall_seconds: float = Field(300, gt=0)
    """A service fails its probes once records have waited this long and it has read none."""

    @model_validator(mode="after")
    def _oauth_has_one_source(self) -> Self:
        sources = bool(self.kafka_oauth_token_url) + bool(self.kafka_oauth_token_file)
        if sources != (self.kafka_sasl_mechanism == "OAUTHBEARER"):
            raise ValueError(
                "kafka_sasl_mechanism OAUTHBEARER goes with one of kafka_oauth_token_url and "
                "kafka_oauth_token_file; set both the mechanism and one of those, or neither"
            )
        if self.kafka_oauth_token_url and not (self.kafka_username and self.kafka_password):
            raise ValueError("kafka_oauth_token_url needs kafka_username and kafka_password")
        return self

    @property
    def retention_periods(self) -> dict[Topic, timedelta]:
        return {
            Topic.CONVERSATIONS: timedelta(days=self.conversation_retention_days),
            Topic.EVALUATION_REQUESTS: timedelta(days=self.evaluation_retention_days),
            Topic.TRANSCRIPTS: timedelta(days=self.evaluation_retention_days),
            Topic.FEEDBACK: timedelta(days=self.feedback_retention_days),
            Topic.PROGRESS: timedelta(days=self.progress_retention_days),
        }
