"""What only the broker knows: where topics end, when they were last written, and how far a consumer group is."""

from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient

from stream_rl.broker.kafka_connection import Connection
from stream_rl.broker.log import OutageError


class Offsets:
    """`KafkaLog.offsets` opens one."""

    def __init__(self, connection: Connection, admin: AIOKafkaAdminClient, consumer: AIOKafkaConsumer) -> None:
        self._connection = connection
        self._admin = admin
        self._consumer = consumer

    async def held(self, topic: str) -> dict[int, range]:
        async def ask() -> dict[int, range]:
            (described,) = await self._admin.describe_topics([topic])
            if not (partitions := [TopicPartition(topic, part["partition"]) for part in described["partitions"]]):
                raise OutageError(f"Kafka at {self._connection.address} lists no partitions of {topic}.")
            starts = await self._consumer.beginning_offsets(partitions)
            ends = await self._consumer.end_offsets(partitions)
            return {part.partition: range(starts[part], ends[part]) for part in partitions}

        return await self._connection.ask(ask)

    async def ends(self, topic: str) -> dict[int, int]:
        return {partition: held.stop for partition, held in (await self.held(topic)).items()}

    async def committed(self, group: str, topic: str) -> dict[int, int]:
        offsets = await self._connection.ask(lambda: self._admin.list_consumer_group_offsets(group))
        return {part.partition: at.offset for part, at in offsets.items() if part.topic == topic}

    async def members(self, group: str) -> int:
        async def ask() -> int:
            (response,) = await self._admin.describe_consumer_groups([group])
            code, _, _, _, _, members, *_ = response.groups[0]
            if code not in (errors.NoError.errno, errors.GroupIdNotFound.errno):
                raise errors.for_code(code)(group)
            return len(members)

        return await self._connection.ask(ask)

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

        return await self._connection.ask(ask) if ends else None
