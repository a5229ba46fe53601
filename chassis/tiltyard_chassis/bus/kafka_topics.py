"""This module creates the topics on Kafka, and checks their retention."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from math import inf
from typing import NamedTuple

import structlog
from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from tiltyard_chassis.bus.kafka_access import client_options, translate_errors
from tiltyard_chassis.errors import PermanentError, TransientError
from tiltyard_chassis.settings import Settings
from tiltyard_schemas.topics import TRAITS, Topic

_OPTIONAL = ("segment.ms", "min.insync.replicas")
"""Serverless brokers set these themselves, and refuse a topic that names them."""
_LAG = "max.compaction.lag.ms"
_ERASING = ("cleanup.policy", _LAG)
"""With these a tombstone erases its records in time. Release 0.1.0 set neither."""
_TOPIC_OVERRIDE = 1
"""A described value has this source if it was set on the topic itself."""

log = structlog.get_logger()


@asynccontextmanager
async def admin_client(settings: Settings) -> AsyncIterator[AIOKafkaAdminClient]:
    admin = AIOKafkaAdminClient(**client_options(settings))
    try:
        with translate_errors(settings):
            await admin.start()
            yield admin
    finally:
        await admin.close()


def topic_config(topic: Topic, settings: Settings) -> dict[str, str]:
    match TRAITS[topic].retention:
        case "forever":
            return {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
        case "compacted":
            # Only closed segments are compacted, and by default one stays open for a week.
            return {"cleanup.policy": "compact", "segment.ms": "3600000"}
        case "expires":
            retention_ms = round(settings.retention_periods[topic].total_seconds() * 1000)
            # Only a closed segment is deleted, so on a quiet topic one must close in time.
            segment = max(retention_ms // 10, 60_000)
            config = {
                "cleanup.policy": "delete",
                "retention.ms": f"{retention_ms}",
                "segment.ms": f"{segment}",
            }
            lag = round(settings.erasure_lag_seconds * 1000)
            erasing = {"cleanup.policy": "compact,delete", _LAG: f"{lag}"}
            return config | erasing if TRAITS[topic].erasable else config


async def ensure_topics(
    admin: AIOKafkaAdminClient, wanted: Mapping[Topic, int], settings: Settings
) -> dict[Topic, int]:
    """Creates the missing topics, and returns each topic's number of partitions."""
    for _ in range(150):
        counts = await _partition_counts(admin, settings)
        if not (missing := {topic: n for topic, n in wanted.items() if topic not in counts}):
            break
        await _create(admin, missing, settings)
        await asyncio.sleep(0.2)
    else:
        raise TransientError("Kafka's new topics have no leaders.", "Check its controller.")
    return counts


async def _partition_counts(admin: AIOKafkaAdminClient, settings: Settings) -> dict[Topic, int]:
    # Ask for all topics, because a broker may auto-create one that is asked for by name.
    counts = {
        each["topic"]: len(each["partitions"])
        for each in await admin.describe_topics()
        if each["partitions"] and all(partition["leader"] >= 0 for partition in each["partitions"])
    }
    names = {topic: settings.topic_prefix + topic for topic in Topic}
    return {topic: counts[name] for topic, name in names.items() if name in counts}


async def _create(
    admin: AIOKafkaAdminClient, topics: Mapping[Topic, int], settings: Settings
) -> None:
    replicas = settings.kafka_replication or min(
        3, len((await admin.describe_cluster())["brokers"])
    )
    in_sync = {"min.insync.replicas": "2" if replicas > 2 else "1"}
    for left_out in ((), _OPTIONAL[:1], _OPTIONAL[1:], _OPTIONAL, (*_OPTIONAL, _LAG)):
        response = await admin.create_topics(
            [
                NewTopic(
                    settings.topic_prefix + topic,
                    partitions,
                    replicas,
                    topic_configs={
                        key: value
                        for key, value in (topic_config(topic, settings) | in_sync).items()
                        if key not in left_out
                    },
                )
                for topic, partitions in topics.items()
            ]
        )
        refusals = [
            f"{name}: {(detail and detail[0]) or error.message}"
            for name, code, *detail in response.topic_errors
            if (error := errors.for_code(code)) is not errors.NoError
            and not (error is errors.TopicAlreadyExistsError or error.retriable)
        ]
        if not refusals:
            return
    raise PermanentError(
        f"Kafka would not create {refusals[0]}",
        "Check kafka_replication, and that this user may create topics.",
    )


class RetentionRisk(NamedTuple):
    topic: Topic
    wrong: dict[str, str]
    """These settings differ from what the topic needs, and have these values."""
    overrides: dict[str, str]
    """The topic has these settings of its own."""


async def retention_risks(admin: AIOKafkaAdminClient, settings: Settings) -> list[RetentionRisk]:
    """A topic that this user may not describe has no known risk."""
    topics = {settings.topic_prefix + each: each for each in Topic if each is not Topic.PROGRESS}
    resources = [ConfigResource(ConfigResourceType.TOPIC, name) for name in topics]
    risks = []
    for response in await admin.describe_configs(resources):
        for *_, name, entries in response.resources:
            needed = topic_config(topics[name], settings)
            actual = {key: value for key, value, *_ in entries if key not in _OPTIONAL}
            if actual.get("cleanup.policy", "").replace(" ", "") == "delete,compact":
                actual["cleanup.policy"] = "compact,delete"
            own = {key: value for key, value, _, source, *_ in entries if source == _TOPIC_OVERRIDE}
            if wrong := {k: actual[k] for k, v in needed.items() if actual.get(k, v) != v}:
                risks.append(RetentionRisk(topics[name], wrong, own))
    return risks


async def retention_of(admin: AIOKafkaAdminClient, topic: Topic, settings: Settings) -> float:
    """Returns the seconds for which the topic keeps records. Its own setting wins over ours."""
    seconds = settings.retention_periods[topic].total_seconds()
    for risk in await retention_risks(admin, settings):
        if risk.topic is topic and "retention.ms" in risk.wrong:
            seconds = int(risk.wrong["retention.ms"]) / 1000
    return seconds if seconds >= 0 else inf


def retention_error(risks: list[RetentionRisk], settings: Settings) -> PermanentError:
    causes, commands = [], []
    for topic, wrong, _ in risks:
        name, needed = settings.topic_prefix + topic, topic_config(topic, settings)
        causes += [
            f"The topic {name} has {k}={v}; set it to {needed[k]}." for k, v in wrong.items()
        ]
        listed = {key: f"[{value}]" if "," in value else value for key, value in needed.items()}
        changes = ",".join(f"{key}={listed[key]}" for key in wrong)
        commands.append(f"kafka-configs.sh --alter --topic {name} --add-config {changes}")
    return PermanentError(" ".join(causes), f"Run, with --bootstrap-server: {'; '.join(commands)}")


async def repair_retention(admin: AIOKafkaAdminClient, settings: Settings) -> None:
    """A topic that a producer made the broker create would expire what must be kept, and one from
    release 0.1.0 would not erase what must be forgotten. How long text is kept is left alone."""
    refused = []
    for risk in await retention_risks(admin, settings):
        traits, wrong = TRAITS[risk.topic], risk.wrong
        if (kind := traits.retention) == "expires":
            wrong = {
                key: value for key, value in wrong.items() if traits.erasable and key in _ERASING
            }
        if not wrong:
            continue
        name, needed = settings.topic_prefix + risk.topic, topic_config(risk.topic, settings)
        # This call replaces all of a topic's own settings.
        configs = risk.overrides | {key: needed[key] for key in wrong}
        (response,) = await admin.alter_configs(
            [ConfigResource(ConfigResourceType.TOPIC, name, configs)]
        )
        if not response.resources[0][0]:
            log.warning(f"Repaired the retention of {name}, which had {wrong}.")
        elif kind == "forever":
            refused.append(risk)
        elif traits.erasable:
            error = retention_error([risk._replace(wrong=wrong)], settings)
            log.warning(f"Kafka will not erase forgotten users' text in time. {error}")
    if refused:
        raise retention_error(refused, settings)
