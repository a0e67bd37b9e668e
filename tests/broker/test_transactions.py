import pytest
from aiokafka import AIOKafkaProducer

from stream_rl.broker.embedded.server import EmbeddedBroker
from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import Message, TopicSpec, read_all
from stream_rl.config.deployment import KafkaConfig


@pytest.mark.slow
async def test_a_new_writer_can_read_a_commit_that_kafka_left_without_its_marker(tmp_path):
    """A kill does that only by chance. Here the coordinator is never told of one of the transaction's partitions."""

    async def values_in(topic):
        return [record.value async for records in read_all(log, topic) for record in records]

    settings = {"transaction.partition.verification.enable": "false"}
    async with EmbeddedBroker(tmp_path).serve(settings=settings) as address:
        await (log := KafkaLog(address, KafkaConfig())).create_topics([TopicSpec(name, 1, {}) for name in "ab"])
        async with AIOKafkaProducer(bootstrap_servers=address, transactional_id="learner") as old, old.transaction():
            await old.send_and_wait("a", b"marked")
            old._txn_manager.maybe_add_partition_to_txn = lambda _: None
            await old.send_and_wait("b", b"unmarked")
        async with log.writer("learner"):
            assert (await values_in("a"), await values_in("b")) == ([b"marked"], [])
        async with log.writer("learner", ["a", "b"]) as writer:
            assert await values_in("b") == [b"unmarked"]
            assert await writer.write([Message("a", b"next", partition=0)]) == [2]
