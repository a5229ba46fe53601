"""The consumer groups derive from the tables of stages and topics. Lag is measured here."""

from tiltyard_chassis.bus import Bus
from tiltyard_schemas.api.reports import Lag
from tiltyard_schemas.pipeline import STAGES
from tiltyard_schemas.topics import FOLDED, JOB_TOPICS, TRAITS, Topic

RATINGS_GROUP = "scorer-ratings"
FEEDBACK_GROUP = "scorer-feedback"


def consumer_groups() -> dict[str, tuple[Topic, ...]]:
    """A service's group reads the topics that it owns, and those that wake its stages."""
    read = [(owner, topic) for topic in (*FOLDED, *JOB_TOPICS) if (owner := TRAITS[topic].owner)]
    read += [(stage.service, kind.topic) for stage in STAGES.values() for kind in stage.woken_by]
    groups: dict[str, tuple[Topic, ...]] = {}
    for service, topic in dict.fromkeys(read):
        groups[service] = (*groups.get(service, ()), topic)
    return groups | {RATINGS_GROUP: (Topic.BATTLES,), FEEDBACK_GROUP: (Topic.FEEDBACK,)}


async def lags(bus: Bus) -> list[Lag]:
    """Only finished work is committed, so a running job counts as lag, as does all behind it."""
    found = []
    for group, topics in consumer_groups().items():
        committed = await bus.committed(group, topics)
        ends = await bus.end_offsets(topics)
        for topic in topics:
            behind = (end - committed[each] for each, end in ends.items() if each.topic is topic)
            found.append(Lag(group=group, topic=topic, lag=sum(behind)))
    return found
