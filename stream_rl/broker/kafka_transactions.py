"""Finishes a transaction that Kafka has committed, and has left without its markers.

A broker that is killed just after it acknowledged a commit may, as it restarts, record that transaction as complete and
never mark its partitions. Kafka 4.3 did so in one of five such kills. No reader sees those records until the same
producer ends its next transaction there. So a new learner would decide from a log that lacks them, and they would then
appear beside its own.
"""

from collections.abc import Sequence

from aiokafka import AIOKafkaProducer, TopicPartition


async def commit_what_was_left(producer: AIOKafkaProducer, partitions: Sequence[TopicPartition]) -> None:
    """A transaction without records writes the missing markers. The second cannot begin until the first has."""
    for _ in range(2):
        async with producer.transaction():
            for partition in partitions:
                producer._txn_manager.maybe_add_partition_to_txn(partition)  # the public way needs a record
