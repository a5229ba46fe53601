import asyncio
from collections import Counter
from contextlib import AsyncExitStack
from random import Random

from aiokafka import TopicPartition

from tests.support.installation import on_kafka
from tiltyard_chassis.bus import open_bus
from tiltyard_chassis.bus.consumer_groups import consumer_groups
from tiltyard_chassis.bus.kafka_assignor import share
from tiltyard_chassis.settings import Settings
from tiltyard_schemas import Topic


def test_shares_are_even_and_only_what_must_move_does():
    draw = Random(0)
    for count in range(1, 13):
        partitions = [TopicPartition("t", number) for number in range(count)]
        members, owners = {"a"}, {}
        for _ in range(50):
            members = (members ^ {changed := draw.choice("abcdef")}) or {"g"}
            shares = share(partitions, sorted(members), owners)
            sizes = [len(each) for each in shares.values()]
            assert max(sizes) - min(sizes) <= 1
            assert sorted(each for own in shares.values() for each in own) == partitions
            before, owners = owners, {each: name for name, own in shares.items() for each in own}
            moves = [(old, owners[each]) for each, old in before.items() if old != owners[each]]
            assert all(changed in move or "g" in move for move in moves)


async def test_each_quantizer_gets_its_share_of_the_submissions(kafka, tmp_path):
    settings = Settings(home=tmp_path, partitions=6, **on_kafka(kafka))
    topics, members = consumer_groups()["quantizer"], []
    async with open_bus(settings, service=True) as bus, AsyncExitStack() as stack:
        for count in (1, 2, 3):
            before = [each.assignment for each in members]
            members.append(await stack.enter_async_context(bus.subscribe("quantizer", topics)))
            while not members[-1].generation or sum(len(e.assignment) for e in members) != 13:
                await asyncio.gather(*(each.poll(0.1) for each in members))
            for member in members:
                by_topic = Counter(each.topic for each in member.assignment)
                assert by_topic[Topic.SUBMISSION_CREATED] == 6 // count
                assert by_topic[Topic.STRESS_CHECKED] == 6 // count
            assert all(e.assignment <= old for e, old in zip(members, before, strict=False))
