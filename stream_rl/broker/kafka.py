"""The log on Apache Kafka, through aiokafka."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRebalanceListener, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment, ConsumerProtocolMemberMetadata

from stream_rl.broker.assignment import balance
from stream_rl.broker.kafka_connection import REQUEST_DEADLINE, Connection
from stream_rl.broker.log import MAX_RECORD_BYTES, Message, OutageError, Record, TopicSpec
from stream_rl.broker.offsets import Offsets
from stream_rl.config.deployment import KafkaConfig
from stream_rl.errors import StreamRLError

_CONSUMER_OPTIONS = {
    "enable_auto_commit": False,
    "auto_offset_reset": "none",  # a missing offset means lost data, which a reset would hide
    "isolation_level": "read_committed",
    "fetch_max_wait_ms": 200,
}
_MEMBER_OPTIONS = {"session_timeout_ms": 8000, "heartbeat_interval_ms": 500}
_REBALANCED = (errors.CommitFailedError, errors.IllegalStateError)


class KafkaLog:
    def __init__(self, address: str, config: KafkaConfig) -> None:
        self.address = address
        self.connection = Connection(address, config)

    async def check(self) -> None:
        await self.connection.check()

    async def partition_counts(self) -> dict[str, int]:
        async with self._admin() as admin, self.connection.request():
            return {topic["topic"]: len(topic["partitions"]) for topic in await admin.describe_topics()}

    async def create_topics(self, specs: Sequence[TopicSpec]) -> None:
        async with self._admin() as admin, self.connection.request():
            brokers = len((await admin.describe_cluster())["brokers"])
            replicas = self.connection.config.replication_factor or min(3, brokers)
            topics = [NewTopic(s.name, s.partitions, replicas, topic_configs=dict(s.settings)) for s in specs]
            for name, code, *detail in (await admin.create_topics(topics)).topic_errors:
                if code not in (errors.NoError.errno, errors.TopicAlreadyExistsError.errno):
                    cause = detail[0] if detail and detail[0] else errors.for_code(code).__name__
                    raise StreamRLError(f"Kafka at {self.address} refused to create {name}: {cause}")
            while not {spec.name for spec in specs} <= set(await admin.list_topics()):
                await asyncio.sleep(0.05)

    @contextlib.asynccontextmanager
    async def writer(self, transactional_id: str | None = None) -> AsyncIterator["_Writer"]:
        producer = AIOKafkaProducer(
            **self.connection.options,
            enable_idempotence=True,
            transactional_id=transactional_id,
            max_request_size=MAX_RECORD_BYTES,
            max_batch_size=2**18,
            compression_type="snappy",  # the client's lz4 is the slow, thorough kind
        )
        async with self.connection.using(producer):
            yield _Writer(producer, self.connection, transactional=transactional_id is not None)

    @contextlib.asynccontextmanager
    async def reader(self, topic: str, start: Mapping[int, int] | None = None) -> AsyncIterator["_Consumer"]:
        if start is None:
            counts = await self.partition_counts()
            if topic not in counts:
                raise StreamRLError(f"Kafka at {self.address} has no topic {topic}.")
            start = dict.fromkeys(range(counts[topic]), 0)
        async with self.connection.using(self._consumer()) as consumer:
            consumer.assign([TopicPartition(topic, partition) for partition in start])
            for partition, offset in start.items():
                consumer.seek(TopicPartition(topic, partition), offset)
            yield _Consumer(consumer, topic, self.connection)

    @contextlib.asynccontextmanager
    async def member(self, topic: str, group: str) -> AsyncIterator["_Member"]:
        assignors = [_StickyAssignor(topic)]
        consumer = self._consumer(**_MEMBER_OPTIONS, group_id=group, partition_assignment_strategy=assignors)
        member = _Member(consumer, topic, self.connection)
        consumer.subscribe([topic], listener=member)
        async with self.connection.using(consumer):
            yield member

    @contextlib.asynccontextmanager
    async def offsets(self) -> AsyncIterator[Offsets]:
        everything = self._consumer(isolation_level="read_uncommitted")
        async with self.connection.using(everything) as consumer, self._admin() as admin:
            yield Offsets(self.connection, admin, consumer)

    def _admin(self) -> AbstractAsyncContextManager[AIOKafkaAdminClient]:
        return self.connection.using(AIOKafkaAdminClient(**self.connection.options))

    def _consumer(self, **options: Any) -> AIOKafkaConsumer:
        return AIOKafkaConsumer(**self.connection.options | _CONSUMER_OPTIONS | options)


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


class _Consumer:
    def __init__(self, consumer: AIOKafkaConsumer, topic: str, connection: Connection) -> None:
        self._consumer = consumer
        self._topic = topic
        self._connection = connection

    async def poll(self, timeout: float) -> list[Record]:
        with self._connection.explained():
            fetched = await self._consumer.getmany(timeout_ms=int(timeout * 1000), max_records=5000)
        return [Record(r.partition, r.offset, r.key, r.value) for records in fetched.values() for r in records]

    async def drain(self) -> AsyncGenerator[list[Record], None]:
        async with self._connection.request():
            ends = await self._consumer.end_offsets(list(self._consumer.assignment()))
        clock = asyncio.get_running_loop().time
        progressed = clock()
        while await self._is_behind(ends):
            if records := await self.poll(0.05):
                yield records
                progressed = clock()
            elif clock() - progressed > REQUEST_DEADLINE:
                raise OutageError(f"Kafka at {self._connection.address} stopped delivering {self._topic}.")

    async def _is_behind(self, ends: Mapping[TopicPartition, int]) -> bool:
        async with self._connection.request():
            return any([await self._consumer.position(partition) < end for partition, end in ends.items()])


class _Member(_Consumer, ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, consumer: AIOKafkaConsumer, topic: str, connection: Connection) -> None:
        super().__init__(consumer, topic, connection)
        self.partitions: set[int] = set()

    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        """Every rebalance revokes everything. What was really lost shows in the next assignment."""

    async def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        for partition in assigned:
            self._consumer.seek(partition, 0)  # so that a partition with no commit is never reset
        self._consumer.pause(*assigned)
        try:
            if assigned:
                await self._consumer.seek_to_committed(*assigned)
        finally:
            self._consumer.resume(*assigned)
            self.partitions = {partition.partition for partition in assigned}

    async def commit(self, offsets: Mapping[int, int]) -> bool:
        async with self._connection.request():
            try:
                await self._consumer.commit({TopicPartition(self._topic, p): o for p, o in offsets.items()})
            except _REBALANCED:
                return False
        return True


class _StickyAssignor:
    """aiokafka's own keeps its state on the class, where the members of one process would mix theirs up."""

    name = "stream-rl-sticky"

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._held: list[int] = []

    def metadata(self, topics: set[str]) -> Any:
        return ConsumerProtocolMemberMetadata(0, list(topics), msgspec.json.encode(self._held))

    def assign(self, cluster: Any, members: Mapping[str, Any]) -> dict[str, Any]:
        held = {name: msgspec.json.decode(member.user_data, type=list[int]) for name, member in members.items()}
        shares = balance(held, cluster.partitions_for_topic(self._topic) or ())
        return {name: ConsumerProtocolMemberAssignment(0, [(self._topic, own)], b"") for name, own in shares.items()}

    def on_assignment(self, assignment: Any) -> None:
        self._held = [partition.partition for partition in assignment.partitions()]
