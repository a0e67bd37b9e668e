"""What the services rely on, on real Kafka and in memory alike."""

import asyncio
import uuid

import pytest
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, RecordsToDelete

from stream_rl.broker.batching import BatchingWriter
from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import FencedError, Message, TopicSpec, read_all
from stream_rl.broker.memory import MemoryLog
from stream_rl.config.deployment import KafkaConfig
from stream_rl.runtime.errors import InputError, StreamRLError
from stream_rl.stream.topics import Topics, ensure_topics
from tests.support.cluster import running, until

on_kafka = pytest.mark.parametrize("log", ["kafka"], indirect=True)


@pytest.fixture(params=["kafka", "memory"])
def log(request):
    return KafkaLog(request.getfixturevalue("broker"), KafkaConfig()) if request.param == "kafka" else MemoryLog()


@pytest.fixture
async def topic(log):
    name = f"test-{uuid.uuid4().hex[:8]}"
    await log.create_topics([TopicSpec(name, 2, {"max.message.bytes": str(2**23)})])
    return name


async def values(log, topic, start=None):
    return sorted([record.value async for records in read_all(log, topic, start) for record in records])


async def take(member, count):
    records = []
    async with asyncio.timeout(60):
        while len(records) < count:
            records += await member.poll(0.1)
    return sorted(record.value for record in records)


async def test_write_and_read(log, topic):
    large = b"c" * 3 * 2**20
    async with log.writer() as writer:
        sent = [(b"a", 0), (b"b", 1), (large, 0)]
        assert await writer.write([Message(topic, value, partition=p) for value, p in sent]) == [0, 0, 1]
    assert await values(log, topic) == [b"a", b"b", large]
    assert await values(log, topic, {0: 1}) == [large]


async def test_a_new_writer_fences_the_old_one(log, topic):
    async with log.writer(topic) as old:
        await old.write([Message(topic, b"1", partition=0), Message(topic, b"2", partition=1)])
        async with log.writer(topic) as new:
            with pytest.raises(FencedError):
                await old.write([Message(topic, b"zombie", partition=0)])
            await new.write([Message(topic, b"3", partition=0)])
    await until(lambda: _equals(values(log, topic), [b"1", b"2", b"3"]))


async def _equals(awaitable, expected):
    return await awaitable == expected


async def test_members_share_partitions_and_take_over_from_the_commit(log, topic):
    async with log.writer() as writer:
        await writer.write([Message(topic, f"{p}{n}".encode(), partition=p) for p in (0, 1) for n in (0, 1)])
    async with log.member(topic, topic) as first:
        assert await take(first, 4) == [b"00", b"01", b"10", b"11"]
        assert await first.commit({0: 1, 1: 1})
        async with log.member(topic, topic) as second:
            await until(lambda: len(first.partitions) == len(second.partitions) == 1)
            (theirs,) = second.partitions
            assert await take(second, 1) == [f"{theirs}1".encode()]
            assert not await first.commit({theirs: 2})
        await until(lambda: len(first.partitions) == 2)
        assert await take(first, 2) == [b"01", b"11"]


@on_kafka
async def test_a_member_that_keeps_trying_to_commit_lets_a_rebalance_end(log, topic):
    async def keep_committing():
        while True:
            await asyncio.sleep(0.05)
            await first.commit(dict.fromkeys(first.partitions, 0))

    async with log.member(topic, topic) as first, running(keep_committing()), log.member(topic, topic) as second:
        async with log.member(topic, topic) as third:
            await until(lambda: sum(len(one.partitions) for one in (first, second, third)) == 2)
        await until(lambda: len(first.partitions) == len(second.partitions) == 1)
        await asyncio.sleep(1.5)  # three heartbeats
        generation = first._consumer._coordinator.generation
        await asyncio.sleep(1.5)
        assert first._consumer._coordinator.generation == generation > 0


@on_kafka
async def test_a_dead_writers_open_transaction_is_never_read(log, topic):
    dying = AIOKafkaProducer(bootstrap_servers=log.address, transactional_id=topic)
    await dying.start()
    await dying.begin_transaction()
    await dying.send_and_wait(topic, b"uncommitted", partition=0)
    async with log.writer(topic) as writer:
        await writer.write([Message(topic, b"committed", partition=0)])
    await dying.stop()
    await until(lambda: _equals(values(log, topic), [b"committed"]))


@on_kafka
async def test_deleted_records_are_an_error_and_never_a_reset(log, topic):
    async with log.writer() as writer:
        await writer.write([Message(topic, b"x", partition=0)] * 3)
    admin = AIOKafkaAdminClient(bootstrap_servers=log.address)
    await admin.start()
    await admin.delete_records({TopicPartition(topic, 0): RecordsToDelete(before_offset=2)})
    await admin.close()
    with pytest.raises(StreamRLError, match="no longer has records"):
        await values(log, topic)


async def test_topics_are_created_once_and_checked(log, make_config):
    config = make_config()
    counts = await ensure_topics(log, config)
    assert list(counts.values()) == [1, 4, 4, 1, 1, 1, 1, 1, 1, 1]
    assert await ensure_topics(log, make_config("kafka.partitions=9")) == counts

    other = make_config(f"run.name={config.run.name}-other")
    await log.create_topics([TopicSpec(Topics(other.run.name).weights, 2, {})])
    with pytest.raises(InputError, match="The ledger needs exactly 1"):
        await ensure_topics(log, other)


async def test_a_setting_that_the_cluster_refuses_can_be_left_to_it(broker):
    spec = TopicSpec(uuid.uuid4().hex, 1, {"segment.bytes": "1", "retention.ms": "-1"})
    with pytest.raises(StreamRLError, match="segment.bytes.*kafka.fixed_topic_settings"):
        await KafkaLog(broker, KafkaConfig()).create_topics([spec])
    await (log := KafkaLog(broker, KafkaConfig(fixed_topic_settings=["segment.bytes"]))).create_topics([spec])
    assert (await log.describe_topics([spec.name]))[0].settings["retention.ms"] == "-1"


async def test_writes_that_are_joined_each_get_their_own_offsets(log, topic):
    def messages(n):
        return [Message(topic, b"%d-%d" % (n, k) * 3000, b"key", [0, 1, None][(n + k) % 3]) for k in range(n % 4)]

    async with log.writer() as inner:
        writer = BatchingWriter(inner)
        cancelled, *writes = [asyncio.create_task(writer.write(messages(n))) for n in range(3, 120)]
        await asyncio.sleep(0)
        cancelled.cancel()
        offsets = await asyncio.gather(*writes)
    stored = {record.value: record async for records in read_all(log, topic) for record in records}
    for n, own in enumerate(offsets, 4):
        for message, offset in zip(messages(n), own, strict=True):
            assert stored[message.value].offset == offset
            assert message.partition in (None, stored[message.value].partition)
