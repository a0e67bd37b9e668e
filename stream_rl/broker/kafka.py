"""The log on Apache Kafka, through aiokafka."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from stream_rl.broker.kafka_connection import Connection
from stream_rl.broker.kafka_reading import KafkaMember, KafkaReader, StickyAssignor
from stream_rl.broker.kafka_segments import SHORT_MS, short_segments
from stream_rl.broker.kafka_transactions import commit_what_was_left
from stream_rl.broker.log import MAX_RECORD_BYTES, Message, TopicReport, TopicSpec, Writer
from stream_rl.broker.offsets import Offsets
from stream_rl.config.deployment import KafkaConfig
from stream_rl.runtime.errors import StreamRLError

_IMPATIENT = {"request_timeout_ms": 8000}
"""A request that picks a frozen broker is repeated after this long. Writes and group members keep the usual 40 s."""
_CONSUMER_OPTIONS = _IMPATIENT | {
    "enable_auto_commit": False,
    "auto_offset_reset": "none",  # a missing offset means lost data, which a reset would hide
    "isolation_level": "read_committed",
    "fetch_max_wait_ms": 200,
}
_SKIP_DELETED = {"auto_offset_reset": "earliest"}
_UNCOMMITTED = {"isolation_level": "read_uncommitted"}
_MEMBER_OPTIONS = _SKIP_DELETED | {
    "request_timeout_ms": 40_000,
    "session_timeout_ms": 8000,
    "heartbeat_interval_ms": 500,
}
_WAY_OUT = dict.fromkeys(
    (errors.InvalidConfigurationError.errno, errors.PolicyViolationError.errno),
    " If it lets no client choose a setting, name that in kafka.fixed_topic_settings.",
)


class KafkaLog:
    def __init__(self, address: str, config: KafkaConfig) -> None:
        self.address = address
        self.connection = Connection(address, config)

    async def check(self) -> None:
        await self.connection.check()

    async def partition_counts(self) -> dict[str, int]:
        async with self._admin() as admin:
            return {one["topic"]: len(one["partitions"]) for one in await self.connection.ask(admin.describe_topics)}

    async def create_topics(self, specs: Sequence[TopicSpec]) -> None:
        async with self._admin() as admin, self.connection.request():
            brokers = len((await self.connection.ask(admin.describe_cluster))["brokers"])
            replicas = self.connection.config.replication_factor or min(3, brokers)
            # A write must be on two replicas before it counts, wherever one more can still be lost.
            durable = {"min.insync.replicas": "2"} if replicas >= 3 else {}
            fixed, topics = self.connection.config.fixed_topic_settings, []
            for spec in specs:
                settings = {key: value for key, value in {**durable, **spec.settings}.items() if key not in fixed}
                topics.append(NewTopic(spec.name, spec.partitions, replicas, topic_configs=settings))
            for name, code, *detail in (await admin.create_topics(topics)).topic_errors:
                if code not in (errors.NoError.errno, errors.TopicAlreadyExistsError.errno):
                    cause = detail[0] if detail and detail[0] else errors.for_code(code).__name__
                    raise StreamRLError(
                        f"Kafka at {self.address} refused to create {name}: {cause}{_WAY_OUT.get(code, '')}"
                    )
            while not {spec.name for spec in specs} <= set(await admin.list_topics()):
                await asyncio.sleep(0.05)

    async def held_offsets(self, topic: str) -> dict[int, range]:
        async with self.offsets() as offsets:
            return await offsets.held(topic)

    async def delete_before(self, topic: str, offsets: Mapping[int, int]) -> None:
        if doomed := {TopicPartition(topic, p): RecordsToDelete(offset) for p, offset in offsets.items() if offset}:
            async with self._admin() as admin:
                await self.connection.ask(lambda: admin.delete_records(doomed))

    async def stable_end(self, topic: str) -> int:
        partition = TopicPartition(topic, 0)
        async with self.connection.using(await self._consumer()) as consumer:
            return int((await self.connection.ask(lambda: consumer.end_offsets([partition])))[partition])

    async def roll(self, topics: Sequence[str], writer: Writer) -> list[str]:
        """Kafka begins a new segment when a record arrives for one that is too old, even a record that is aborted."""
        assert isinstance(writer, _Writer)
        async with self._admin() as admin, short_segments(self.connection, admin, topics) as refused:
            await asyncio.sleep(2 * SHORT_MS / 1000)
            await writer.write_and_abort([Message(topic, b"", b"roll", 0) for topic in topics])
        return refused

    async def describe_topics(self, names: Sequence[str]) -> list[TopicReport]:
        async with self._admin() as admin, self.connection.request():
            brokers = len((await self.connection.ask(admin.describe_cluster))["brokers"])
            described = await self.connection.ask(lambda: admin.describe_topics(list(names)))
            resources = [ConfigResource(ConfigResourceType.TOPIC, name) for name in names]
            (configs,) = await self.connection.ask(lambda: admin.describe_configs(resources))
        settings = {name: {key: value for key, value, *_ in entries} for _, _, _, name, entries in configs.resources}
        replicas = {topic["topic"]: min(len(part["replicas"]) for part in topic["partitions"]) for topic in described}
        return [TopicReport(name, brokers, replicas[name], settings[name]) for name in names]

    @contextlib.asynccontextmanager
    async def writer(self, transactional_id: str | None = None, topics: Sequence[str] = ()) -> AsyncIterator["_Writer"]:
        producer = AIOKafkaProducer(
            **await self.connection.client_options(),
            enable_idempotence=True,
            transactional_id=transactional_id,
            max_request_size=MAX_RECORD_BYTES,
            max_batch_size=2**18,
            compression_type="snappy",  # the client's lz4 is the slow, thorough kind
        )
        async with self.connection.using(producer):
            if unfinished := await self._with_open_transactions(topics):
                async with self.connection.request():
                    await commit_what_was_left(producer, unfinished)
            yield _Writer(producer, self.connection, transactional=transactional_id is not None)

    @contextlib.asynccontextmanager
    async def reader(
        self,
        topic: str,
        start: Mapping[int, int] | None = None,
        *,
        skip_deleted: bool = False,
        uncommitted: bool = False,
    ) -> AsyncIterator["KafkaReader"]:
        if start is None:
            counts = await self.partition_counts()
            if topic not in counts:
                raise StreamRLError(f"Kafka at {self.address} has no topic {topic}.")
            start = dict.fromkeys(range(counts[topic]), 0)
        options = (_SKIP_DELETED if skip_deleted else {}) | (_UNCOMMITTED if uncommitted else {})
        async with self.connection.using(await self._consumer(**options)) as consumer:
            consumer.assign([TopicPartition(topic, partition) for partition in start])
            for partition, offset in start.items():
                consumer.seek(TopicPartition(topic, partition), offset)
            yield KafkaReader(consumer, topic, self.connection)

    @contextlib.asynccontextmanager
    async def member(self, topic: str, group: str) -> AsyncIterator["KafkaMember"]:
        assignors = [StickyAssignor(topic)]
        consumer = await self._consumer(**_MEMBER_OPTIONS, group_id=group, partition_assignment_strategy=assignors)
        member = KafkaMember(consumer, topic, self.connection)
        consumer.subscribe([topic], listener=member)
        async with self.connection.using(consumer):
            yield member

    @contextlib.asynccontextmanager
    async def offsets(self) -> AsyncIterator[Offsets]:
        everything = await self._consumer(**_SKIP_DELETED, **_UNCOMMITTED)
        async with self.connection.using(everything) as consumer, self._admin() as admin:
            yield Offsets(self.connection, admin, consumer)

    @contextlib.asynccontextmanager
    async def _admin(self) -> AsyncIterator[AIOKafkaAdminClient]:
        options = await self.connection.client_options() | _IMPATIENT
        async with self.connection.using(AIOKafkaAdminClient(**options)) as admin:
            yield admin

    async def _with_open_transactions(self, topics: Sequence[str]) -> list[TopicPartition]:
        if not topics:
            return []
        async with self.offsets() as offsets, self.connection.using(await self._consumer()) as committed:
            ends = {TopicPartition(one, p): end for one in topics for p, end in (await offsets.ends(one)).items()}
            readable = await self.connection.ask(lambda: committed.end_offsets(list(ends)))
        return [partition for partition, end in ends.items() if readable[partition] < end]

    async def _consumer(self, **options: Any) -> AIOKafkaConsumer:
        return AIOKafkaConsumer(**await self.connection.client_options() | _CONSUMER_OPTIONS | options)


class _Writer:
    def __init__(self, producer: AIOKafkaProducer, connection: Connection, *, transactional: bool) -> None:
        self._producer = producer
        self._connection = connection
        self._transactional = transactional

    async def write(self, messages: Sequence[Message]) -> list[int]:
        if not self._transactional:
            async with self._connection.request():
                return await self._send(messages)
        # No abort on failure: the writer is given up, and its successor's first act aborts the transaction.
        async with self._connection.request():
            await self._producer.begin_transaction()
            offsets = await self._send(messages)
            await self._producer.commit_transaction()
            return offsets

    async def write_and_abort(self, messages: Sequence[Message]) -> None:
        async with self._connection.request():
            await self._producer.begin_transaction()
            await self._send(messages)
            await self._producer.abort_transaction()

    async def _send(self, messages: Sequence[Message]) -> list[int]:
        """Messages that name their partition go in whole batches, which costs far less than one send each."""
        by_partition: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
        sent: list[tuple[list[int], Any]] = []
        for index, m in enumerate(messages):
            if m.partition is None:
                sent.append(([index], await self._producer.send(m.topic, m.value, m.key)))
            else:
                by_partition[m.topic, m.partition].append(index)
        for (topic, partition), indices in by_partition.items():
            while indices:
                batch, count = self._producer.create_batch(), 0
                for index in indices:  # a batch always takes its first message
                    if batch.append(timestamp=None, key=messages[index].key, value=messages[index].value) is None:
                        break
                    count += 1
                sent.append((indices[:count], await self._producer.send_batch(batch, topic, partition=partition)))
                indices = indices[count:]
        offsets = [0] * len(messages)
        for indices, acknowledged in sent:
            for offset, index in enumerate(indices, (await acknowledged).offset):
                offsets[index] = offset
        return offsets
