"""The log on Apache Kafka, through aiokafka."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRebalanceListener, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment, ConsumerProtocolMemberMetadata

from stream_rl.broker.assignment import balance
from stream_rl.broker.kafka_connection import client_options, explain_refusal, started
from stream_rl.broker.log import MAX_RECORD_BYTES, FencedError, Message, OutageError, Record, TopicSpec
from stream_rl.config.deployment import KafkaConfig
from stream_rl.errors import StreamRLError, describe

_REQUEST_DEADLINE = 120.0
_CONSUMER_OPTIONS = {
    "enable_auto_commit": False,
    "auto_offset_reset": "none",  # a missing offset means lost data, which a reset would hide
    "isolation_level": "read_committed",
    "fetch_max_wait_ms": 200,
}
_MEMBER_OPTIONS = {"session_timeout_ms": 8000, "heartbeat_interval_ms": 500}
_LASTING = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
    errors.TransactionalIdAuthorizationFailed,
    errors.MessageSizeTooLargeError,
    errors.RecordTooLargeError,
    errors.UnsupportedCodecError,
    errors.InvalidSessionTimeoutError,
    errors.InconsistentGroupProtocolError,
)
_REBALANCED = (errors.CommitFailedError, errors.IllegalStateError)


class KafkaLog:
    def __init__(self, address: str, config: KafkaConfig) -> None:
        self.address = address
        self._config = config
        self._options = client_options(address, config)

    async def check(self) -> None:
        """Fail with the cause unless the broker answers within `kafka.connect_timeout`."""
        await explain_refusal(self.address, self._config, self._partition_counts)

    async def partition_counts(self) -> dict[str, int]:
        async with _request(self.address):
            return await self._partition_counts()

    async def _partition_counts(self) -> dict[str, int]:
        async with started(AIOKafkaAdminClient(**self._options)) as admin:
            return {topic["topic"]: len(topic["partitions"]) for topic in await admin.describe_topics()}

    async def create_topics(self, specs: Sequence[TopicSpec]) -> None:
        async with _request(self.address), started(AIOKafkaAdminClient(**self._options)) as admin:
            replicas = self._config.replication_factor or min(3, len((await admin.describe_cluster())["brokers"]))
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
            **self._options,
            enable_idempotence=True,
            transactional_id=transactional_id,
            max_request_size=MAX_RECORD_BYTES,
            max_batch_size=2**18,
            compression_type="snappy",  # the client's lz4 is the slow, thorough kind
        )
        async with contextlib.AsyncExitStack() as stack:
            async with _request(self.address):
                await stack.enter_async_context(started(producer))
            yield _Writer(producer, self.address, transactional=transactional_id is not None)

    @contextlib.asynccontextmanager
    async def reader(self, topic: str, start: Mapping[int, int] | None = None) -> AsyncIterator["_Consumer"]:
        consumer = AIOKafkaConsumer(**self._options, **_CONSUMER_OPTIONS)
        if start is None:
            counts = await self.partition_counts()
            if topic not in counts:
                raise StreamRLError(f"Kafka at {self.address} has no topic {topic}.")
            start = dict.fromkeys(range(counts[topic]), 0)
        async with contextlib.AsyncExitStack() as stack:
            async with _request(self.address):
                await stack.enter_async_context(started(consumer))
                consumer.assign([TopicPartition(topic, partition) for partition in start])
                for partition, offset in start.items():
                    consumer.seek(TopicPartition(topic, partition), offset)
            yield _Consumer(consumer, topic, self.address)

    @contextlib.asynccontextmanager
    async def member(self, topic: str, group: str) -> AsyncIterator["_Member"]:
        assignor = _StickyAssignor(topic)
        options = self._options | _CONSUMER_OPTIONS | _MEMBER_OPTIONS
        consumer = AIOKafkaConsumer(**options, group_id=group, partition_assignment_strategy=[assignor])
        member = _Member(consumer, topic, self.address)
        consumer.subscribe([topic], listener=member)
        async with contextlib.AsyncExitStack() as stack:
            async with _request(self.address):
                await stack.enter_async_context(started(consumer))
            yield member


class _Writer:
    def __init__(self, producer: AIOKafkaProducer, address: str, *, transactional: bool) -> None:
        self._producer = producer
        self._address = address
        self._transactional = transactional

    async def write(self, messages: Sequence[Message]) -> list[int]:
        if not self._transactional:
            async with _request(self._address):
                return await self._send(messages)
        # No abort on failure: the writer is given up, and its successor's first act aborts the transaction.
        async with _request(self._address):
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
    def __init__(self, consumer: AIOKafkaConsumer, topic: str, address: str) -> None:
        self._consumer = consumer
        self._topic = topic
        self._address = address

    async def poll(self, timeout: float) -> list[Record]:
        with _explained(self._address):
            fetched = await self._consumer.getmany(timeout_ms=int(timeout * 1000), max_records=5000)
        return [Record(r.partition, r.offset, r.key, r.value) for records in fetched.values() for r in records]

    async def drain(self) -> AsyncGenerator[list[Record], None]:
        async with _request(self._address):
            ends = await self._consumer.end_offsets(list(self._consumer.assignment()))
        clock = asyncio.get_running_loop().time
        progressed = clock()
        while await self._is_behind(ends):
            if records := await self.poll(0.05):
                yield records
                progressed = clock()
            elif clock() - progressed > _REQUEST_DEADLINE:
                raise OutageError(f"Kafka at {self._address} stopped delivering {self._topic}.")

    async def _is_behind(self, ends: Mapping[TopicPartition, int]) -> bool:
        async with _request(self._address):
            return any([await self._consumer.position(partition) < end for partition, end in ends.items()])


class _Member(_Consumer, ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, consumer: AIOKafkaConsumer, topic: str, address: str) -> None:
        super().__init__(consumer, topic, address)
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
        async with _request(self._address):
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


@contextlib.asynccontextmanager
async def _request(address: str) -> AsyncIterator[None]:
    with _explained(address):
        async with asyncio.timeout(_REQUEST_DEADLINE):
            yield


@contextlib.contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except (errors.ProducerFenced, errors.InvalidProducerEpoch) as error:
        raise FencedError from error
    except errors.OffsetOutOfRangeError as error:
        raise StreamRLError(
            f"Kafka at {address} no longer has records that this run needs ({error}). "
            "Its topics must keep everything: see `stream-rl topics`."
        ) from error
    except TimeoutError as error:
        raise OutageError(f"Kafka at {address} did not answer within {_REQUEST_DEADLINE:.0f} s.") from error
    except _LASTING as error:
        raise StreamRLError(f"Kafka at {address} refused a request: {describe(error)}") from error
    except (errors.KafkaError, ConnectionError) as error:
        raise OutageError(f"Kafka at {address} failed: {describe(error)}") from error
