"""The little that stream-rl asks of a log. Kafka provides it, and so does a list in memory."""

import contextlib
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from stream_rl.runtime.errors import StreamRLError

MAX_RECORD_BYTES = 8 * 2**20


class FencedError(StreamRLError):
    """Another writer has taken this one's transactional id."""

    def __init__(self) -> None:
        super().__init__("Another learner has taken this run over, so this one stops.")


class OutageError(StreamRLError):
    """The broker did not answer, or a client is of no further use. New clients may do better."""


class RecordsGoneError(StreamRLError):
    """Records that were asked for have been deleted, by a topic's retention or by `kafka.keep_updates`."""


class Record(NamedTuple):
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    time: float = 0.0
    """When it was written, in seconds. It is the broker's clock only on a topic that is set up for that."""


class Message(NamedTuple):
    topic: str
    value: bytes | None
    """None is a tombstone, which has a compacted topic drop the earlier records with its key."""
    key: bytes | None = None
    partition: int | None = None


class TopicSpec(NamedTuple):
    name: str
    partitions: int
    settings: Mapping[str, str]


class TopicReport(NamedTuple):
    """How a topic is really set up. `settings` is empty if the cluster does not tell."""

    name: str
    brokers: int
    replicas: int
    settings: Mapping[str, str]


class Writer(Protocol):
    async def write(self, messages: Sequence[Message]) -> list[int]:
        """Return the offsets once all are acknowledged.

        A transactional writer writes all or none, and takes one call at a time.
        """


class Reader(Protocol):
    async def poll(self, timeout: float) -> list[Record]:
        """The next committed records, or none after `timeout` seconds."""

    def drain(self) -> AsyncGenerator[list[Record], None]:
        """Read all records up to where the partitions end now."""

    def seek(self, partition: int, offset: int) -> None: ...


class Member(Protocol):
    """One of the consumers that share a topic's partitions."""

    @property
    def partitions(self) -> set[int]: ...

    async def poll(self, timeout: float) -> list[Record]:
        """After a rebalance, records come again from the committed offsets."""

    async def commit(self, offsets: Mapping[int, int]) -> bool:
        """Store the offsets that the next holder starts from. Return False if a rebalance prevented it."""


class Log(Protocol):
    address: str

    async def partition_counts(self) -> dict[str, int]:
        """Every topic, with its number of partitions."""

    async def create_topics(self, specs: Sequence[TopicSpec]) -> None:
        """A topic that exists is left as it is."""

    async def held_offsets(self, topic: str) -> dict[int, range]:
        """For each partition, the offsets from its oldest record to its end."""

    async def delete_before(self, topic: str, offsets: Mapping[int, int]) -> None: ...

    async def stable_end(self, topic: str) -> int:
        """Where partition 0 ends for now, or where a transaction begins that is still open."""

    async def roll(self, topics: Sequence[str], writer: Writer) -> list[str]:
        """Close the files that hold these topics' records so far, since Kafka deletes and compacts only closed ones.

        It takes a transactional writer of this log, and returns the topics whose files it was not allowed to close.
        """

    def writer(
        self, transactional_id: str | None = None, topics: Sequence[str] = ()
    ) -> AbstractAsyncContextManager[Writer]:
        """Opening a transactional writer fences every earlier one with its id.

        From then on, all that those have committed to these `topics` can be read.
        """

    def reader(
        self,
        topic: str,
        start: Mapping[int, int] | None = None,
        *,
        skip_deleted: bool = False,
        uncommitted: bool = False,
    ) -> AbstractAsyncContextManager[Reader]:
        """Read the partitions in `start` from the given offsets, or else the whole topic.

        Records that have been deleted raise RecordsGoneError, unless `skip_deleted` says to go on after them.
        With `uncommitted` it also reads the records of open and aborted transactions, and those behind them.
        """

    def member(self, topic: str, group: str) -> AbstractAsyncContextManager[Member]: ...


async def read_all(
    log: Log, topic: str, start: Mapping[int, int] | None = None, *, skip_deleted: bool = False
) -> AsyncGenerator[list[Record], None]:
    async with log.reader(topic, start, skip_deleted=skip_deleted) as reader:
        async for records in reader.drain():
            yield records


async def next_records(reader: Reader) -> list[Record]:
    """Some of the records that are there now. It is empty only at the end."""
    async with contextlib.aclosing(reader.drain()) as pieces:
        return await anext(pieces, list[Record]())
