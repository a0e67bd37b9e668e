"""A topic and its archive read as one, on real Kafka and in memory alike."""

import contextlib
import random
import uuid

import pytest

from stream_rl.broker.archive import archive_of, tombstone
from stream_rl.broker.archived import ArchivedLog
from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.kafka_segments import short_segments
from stream_rl.broker.log import Message, OutageError, RecordsGoneError, TopicSpec, next_records, read_all
from stream_rl.broker.memory import MemoryLog
from stream_rl.broker.moving import copy_to_archive
from stream_rl.config.deployment import KafkaConfig
from tests.support.cluster import until


class Topic:
    def __init__(self, plain):
        self.plain, self.log, self.name = plain, ArchivedLog(plain), f"test-{uuid.uuid4().hex[:8]}.live"

    async def write(self, count):
        rng = random.Random(count)
        async with self.log.writer() as writer:
            keys = [None if n % 2 else b"key %d" % n for n in range(count)]
            await writer.write([Message(self.name, rng.randbytes(300), key, 0) for key in keys])

    async def read(self, start=0, **options):
        return [one async for records in read_all(self.log, self.name, {0: start}, **options) for one in records]

    async def move(self, erased=(), *, trim=True):
        async def kept_of(records):
            return [record for record in records if record.offset not in erased]

        end = await self.plain.stable_end(self.name)
        async with self.plain.writer(self.name) as writer:
            await copy_to_archive(self.plain, writer, self.name, end, kept_of)
        if trim:
            await self.plain.delete_before(self.name, {0: end})

    async def held(self):
        return (await self.log.held_offsets(self.name))[0]


@pytest.fixture(params=["kafka", "memory"])
def log(request):
    return KafkaLog(request.getfixturevalue("broker"), KafkaConfig()) if request.param == "kafka" else MemoryLog()


@pytest.fixture
async def topic(log):
    topic = Topic(log)
    await topic.log.create_topics([TopicSpec(topic.name, 1, {"retention.ms": "86400000"})])
    return topic


async def test_moved_records_keep_their_offsets_keys_and_times(topic):
    await topic.write(9000)
    before, erased = await topic.read(), {0, 1, *range(3000, 4500), 8999}
    async with topic.log.reader(topic.name, {0: 0}) as overtaken:
        seen = await next_records(overtaken)
        await topic.move(erased, trim=False)  # as if it had crashed there
        await topic.write(10)
        before += await topic.read(9000)
        await topic.move(erased)
        await topic.write(5)
        kept = [one for one in before + await topic.read(9010) if one.offset not in erased]
        while seen[-1].offset < 9014:
            seen += await overtaken.poll(0.1)
    assert [one for one in seen if one.offset not in erased] == kept == await topic.read()
    assert await topic.held() == range(9015) and (await topic.plain.held_offsets(topic.name))[0].start == 9010
    async with topic.log.reader(topic.name, {0: 9012}) as reader:
        for offset in (8000, 3500, 9011, 0, 8999, 4500, 9009):
            reader.seek(0, offset)
            assert (await next_records(reader))[0] == next(one for one in kept if one.offset >= offset)
    if isinstance(topic.plain, KafkaLog):
        (archive,) = await topic.plain.describe_topics([archive_of(topic.name)])
        assert archive.settings["retention.ms"] == "86400000"


async def test_trimmed_records_are_gone_and_erased_ones_are_gaps(topic):
    await topic.write(100)
    await topic.log.delete_before(topic.name, {0: 10})
    with pytest.raises(RecordsGoneError):
        await topic.read(9)
    assert (await topic.read(skip_deleted=True))[0].offset == 10
    await topic.move({10, 11, 50})
    await topic.write(20)
    for start, first in ((10, 12), (30, 30), (110, 110)):
        await topic.log.delete_before(topic.name, {0: start})
        assert await topic.held() == range(start, 120)
        assert (await topic.read(start))[0].offset == (await topic.read(skip_deleted=True))[0].offset == first
        with pytest.raises(RecordsGoneError):
            await topic.read(start - 1)
    await topic.move({110})
    assert await topic.held() == range(110, 120) and len(await topic.read(110)) == 9


async def test_a_tombstone_removes_a_record_and_rolling_leaves_the_settings_as_they_were(topic):
    async def has_segments_of(milliseconds):
        (report,) = await topic.plain.describe_topics([topic.name])
        return (report.settings["segment.ms"], report.settings["retention.ms"]) == (milliseconds, "86400000")

    await topic.write(50)
    await topic.move()
    if isinstance(topic.plain, KafkaLog):  # as after a crash in the middle of an earlier roll
        async with topic.plain._admin() as admin:
            with contextlib.suppress(OutageError):
                async with short_segments(topic.plain.connection, admin, [topic.name]):
                    raise OutageError
        await until(lambda: has_segments_of("500"))
    async with topic.plain.writer(topic.name) as writer:
        await writer.write([tombstone(topic.name, 0), tombstone(topic.name, 20)])
        assert await topic.plain.roll([topic.name, archive_of(topic.name)], writer) == []

    async def is_compacted():
        return [one.offset for one in await topic.read()] == [n for n in range(1, 50) if n != 20]

    await until(is_compacted)
    if isinstance(topic.plain, KafkaLog):
        await until(lambda: has_segments_of("604800000"))
