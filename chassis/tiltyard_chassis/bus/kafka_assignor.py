"""A group's members share each topic evenly, and a rebalance moves as few partitions as it can.

Kafka's sticky assignor evens out only the totals. It can give one quantizer every partition of
`submission-created`, and another only those of a quieter topic.
"""

from collections.abc import Iterable, Mapping

from aiokafka import TopicPartition
from aiokafka.cluster import ClusterMetadata
from aiokafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor
from aiokafka.coordinator.protocol import (
    ConsumerProtocolMemberAssignment,
    ConsumerProtocolMemberMetadata,
)


def share(
    partitions: Iterable[TopicPartition],
    members: Iterable[str],
    owners: Mapping[TopicPartition, str],
) -> dict[str, list[TopicPartition]]:
    """Deals out one topic's partitions. Each stays with its owner unless evenness moves it."""
    shares: dict[str, list[TopicPartition]] = {each: [] for each in members}
    for partition in sorted(partitions, key=lambda each: owners.get(each) not in shares):
        smallest = min(shares.values(), key=len)
        shares.get(owners.get(partition, ""), smallest).append(partition)
    while len(largest := max(shares.values(), key=len)) > 1 + len(
        smallest := min(shares.values(), key=len)
    ):
        smallest.append(largest.pop())
    return shares


def new_assignor() -> type[StickyPartitionAssignor]:
    """aiokafka keeps a member's last assignment on the class, so each member needs its own."""

    class EvenByTopic(StickyPartitionAssignor):  # type: ignore[misc]
        """It keeps the sticky protocol's name and metadata, so it shares a group with 0.1.0."""

        @classmethod
        def assign(
            cls, cluster: ClusterMetadata, members: Mapping[str, ConsumerProtocolMemberMetadata]
        ) -> dict[str, ConsumerProtocolMemberAssignment]:
            said = {name: cls.parse_member_metadata(members[name]) for name in sorted(members)}
            owners = {each: name for name in said for each in said[name].partitions}
            assigned: dict[str, list[tuple[str, list[int]]]] = {name: [] for name in said}
            for topic in sorted({each for name in said for each in said[name].subscription}):
                numbers = sorted(cluster.partitions_for_topic(topic) or ())
                partitions = [TopicPartition(topic, number) for number in numbers]
                readers = [name for name in said if topic in said[name].subscription]
                for name, own in share(partitions, readers, owners).items():
                    assigned[name].append((topic, sorted(each.partition for each in own)))
            return {
                name: ConsumerProtocolMemberAssignment(cls.version, own, b"")
                for name, own in assigned.items()
            }

    return EvenByTopic
