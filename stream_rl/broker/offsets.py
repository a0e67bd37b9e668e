"""What only the broker knows: where topics end, when they were last written, and how far a consumer group is."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient

from stream_rl.broker.kafka_connection import connection_options, stop
from stream_rl.broker.log import OutageError
from stream_rl.config import Config
from stream_rl.errors import StreamRLError, describe

T = TypeVar("T")
_DEADLINE, _STOP_DEADLINE = 20.0, 2.0


class Offsets:
    def __init__(self, address: str, admin: AIOKafkaAdminClient, consumer: AIOKafkaConsumer) -> None:
        self._address = address
        self._admin = admin
        self._consumer = consumer

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, config: Config, address: str) -> AsyncIterator["Offsets"]:
        options = connection_options(config, address)
        admin, consumer = AIOKafkaAdminClient(**options), AIOKafkaConsumer(**options, fetch_max_wait_ms=200)
        try:
            await _ask(address, admin.start)
            await _ask(address, consumer.start)
            yield cls(address, admin, consumer)
        finally:
            await asyncio.gather(stop(admin, _STOP_DEADLINE), stop(consumer, _STOP_DEADLINE))

    async def ends(self, topic: str) -> dict[int, int]:
        async def ask() -> dict[int, int]:
            (described,) = await self._admin.describe_topics([topic])
            partitions = [TopicPartition(topic, part["partition"]) for part in described["partitions"]]
            return {part.partition: end for part, end in (await self._consumer.end_offsets(partitions)).items()}

        return await _ask(self._address, ask)

    async def committed(self, group: str, topic: str) -> dict[int, int]:
        offsets = await _ask(self._address, lambda: self._admin.list_consumer_group_offsets(group))
        return {part.partition: at.offset for part, at in offsets.items() if part.topic == topic}

    async def members(self, group: str) -> int:
        async def ask() -> int:
            (response,) = await self._admin.describe_consumer_groups([group])
            code, _, _, _, _, members, *_ = response.groups[0]
            if code not in (errors.NoError.errno, errors.GroupIdNotFound.errno):
                raise errors.for_code(code)(group)
            return len(members)

        return await _ask(self._address, ask)

    async def last_written(self, topic: str) -> float | None:
        """The Unix time of the topic's newest record, by its writer's clock."""
        ends = {TopicPartition(topic, partition): end for partition, end in (await self.ends(topic)).items() if end}

        async def ask() -> float | None:
            self._consumer.assign(list(ends))
            for partition, end in ends.items():
                self._consumer.seek(partition, max(0, end - 3))  # the last offsets may be markers of transactions
            times: list[float] = []
            while any([await self._consumer.position(partition) < end for partition, end in ends.items()]):
                fetched = await self._consumer.getmany(timeout_ms=50)
                times += [record.timestamp / 1000 for records in fetched.values() for record in records]
            return max(times, default=None)

        return await _ask(self._address, ask) if ends else None


async def _ask(address: str, request: Callable[[], Awaitable[T]]) -> T:
    """A new broker takes a moment to find a group's coordinator, so what may pass is tried again."""
    try:
        async with asyncio.timeout(_DEADLINE):
            while True:
                try:
                    return await request()
                except (errors.KafkaError, ConnectionError) as error:
                    if not getattr(error, "retriable", True):
                        raise StreamRLError(f"Kafka at {address} failed: {describe(error)}") from error
                await asyncio.sleep(0.2)
    except TimeoutError:
        raise OutageError(f"Kafka at {address} did not answer within {_DEADLINE:.0f} s.") from None
