"""Reading from Kafka: alone, or as one of the members of a group that share a topic's partitions."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import msgspec
from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition, errors
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment, ConsumerProtocolMemberMetadata

from stream_rl.broker.assignment import balance
from stream_rl.broker.kafka_connection import REQUEST_DEADLINE, Connection
from stream_rl.broker.log import OutageError, Record

_REBALANCED = (errors.CommitFailedError, errors.IllegalStateError)


class KafkaReader:
    def __init__(self, consumer: AIOKafkaConsumer, topic: str, connection: Connection) -> None:
        self._consumer = consumer
        self._topic = topic
        self._connection = connection

    async def poll(self, timeout: float) -> list[Record]:
        with self._connection.explained():
            fetched = await self._consumer.getmany(timeout_ms=int(timeout * 1000), max_records=5000)
        now = time.time()  # a time that a producer gave is not believed beyond this
        return [
            Record(
                r.partition,
                r.offset,
                r.key,
                r.value,
                r.timestamp / 1e3 if r.timestamp_type else min(r.timestamp / 1e3, now),
            )
            for records in fetched.values()
            for r in records
        ]

    def seek(self, partition: int, offset: int) -> None:
        self._consumer.seek(TopicPartition(self._topic, partition), offset)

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


class KafkaMember(KafkaReader, ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, consumer: AIOKafkaConsumer, topic: str, connection: Connection) -> None:
        super().__init__(consumer, topic, connection)
        self.partitions: set[int] = set()
        self._is_rebalancing = True

    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        """Every rebalance revokes everything. What was really lost shows in the next assignment."""
        self._is_rebalancing = True

    async def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        for partition in assigned:
            self._consumer.seek(partition, 0)  # a partition with no commit starts at its oldest record
        self._consumer.pause(*assigned)
        try:
            if assigned:
                await self._consumer.seek_to_committed(*assigned)
        finally:
            self._consumer.resume(*assigned)
            self.partitions = {partition.partition for partition in assigned}
            self._is_rebalancing = False

    async def commit(self, offsets: Mapping[int, int]) -> bool:
        """None is sent during a rebalance. It would queue behind the request to join, and be refused after that.

        The client would then join once more, and so never receive a record for as long as commits were tried.
        """
        if self._is_rebalancing:
            return False
        async with self._connection.request():
            try:
                await self._consumer.commit({TopicPartition(self._topic, p): o for p, o in offsets.items()})
            except _REBALANCED:
                return False
        return True


class StickyAssignor:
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
