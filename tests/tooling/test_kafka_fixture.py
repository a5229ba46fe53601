"""What the tests on Kafka take for granted of the broker and of Apache's console producer."""

import asyncio
import uuid

from aiokafka import AIOKafkaConsumer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.partitioner import DefaultPartitioner

PARTITIONS = [0, 1, 2]


async def produce_and_read(kafka, lines, **options):
    topic = f"fixture-{uuid.uuid4().hex}"
    admin = AIOKafkaAdminClient(bootstrap_servers=kafka.address)
    await admin.start()
    try:
        await admin.create_topics([NewTopic(topic, len(PARTITIONS), 1)])
    finally:
        await admin.close()
    await asyncio.to_thread(kafka.console_produce, topic, lines, **options)
    async with AIOKafkaConsumer(
        topic, bootstrap_servers=kafka.address, group_id=topic, auto_offset_reset="earliest"
    ) as consumer:
        records = [await asyncio.wait_for(consumer.getone(), 120) for _ in lines]
        await consumer.commit()
    return records


async def test_java_and_aiokafka_put_a_key_on_the_same_partition(kafka):
    records = await produce_and_read(kafka, [f"model-{n}\tcafé {n}" for n in range(12)])

    assert {record.value.decode() for record in records} == {f"café {n}" for n in range(12)}
    for record in records:
        assert record.partition == DefaultPartitioner()(record.key, PARTITIONS, PARTITIONS)


async def test_round_robin_spreads_one_key_over_every_partition(kafka):
    records = await produce_and_read(kafka, ["same\tvalue"] * 3, round_robin=True)

    assert sorted(record.partition for record in records) == PARTITIONS
