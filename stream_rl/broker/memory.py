"""The log as lists in one process, for offline machines and tests."""

import asyncio
import contextlib
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence

from stream_rl.broker.assignment import balance
from stream_rl.broker.log import FencedError, Message, Record, TopicSpec
from stream_rl.errors import StreamRLError


class MemoryLog:
    address = "memory"

    def __init__(self) -> None:
        self._topics: dict[str, list[list[Record]]] = {}
        self._holders: dict[str, _Writer] = {}
        self._groups: dict[str, _Group] = {}
        self._changed = asyncio.Event()

    async def partition_counts(self) -> dict[str, int]:
        return {name: len(partitions) for name, partitions in self._topics.items()}

    async def create_topics(self, specs: Sequence[TopicSpec]) -> None:
        for spec in specs:
            self._topics.setdefault(spec.name, [[] for _ in range(spec.partitions)])

    @contextlib.asynccontextmanager
    async def writer(self, transactional_id: str | None = None) -> AsyncIterator["_Writer"]:
        writer = _Writer(self, transactional_id)
        if transactional_id is not None:
            self._holders[transactional_id] = writer
        yield writer

    @contextlib.asynccontextmanager
    async def reader(self, topic: str, start: Mapping[int, int] | None = None) -> AsyncIterator["_Reader"]:
        partitions = self._partitions(topic)
        yield _Reader(self, partitions, dict.fromkeys(range(len(partitions)), 0) if start is None else dict(start))

    @contextlib.asynccontextmanager
    async def member(self, topic: str, group: str) -> AsyncIterator["_Member"]:
        partitions = self._partitions(topic)
        shared = self._groups.setdefault(group, _Group(len(partitions)))
        member = _Member(self, partitions, shared)
        shared.members.append(member)
        try:
            shared.rebalance()
            yield member
        finally:
            shared.members.remove(member)
            shared.rebalance()

    def _partitions(self, topic: str) -> list[list[Record]]:
        if topic not in self._topics:
            raise StreamRLError(f"The log has no topic {topic}.")
        return self._topics[topic]

    def _append(self, message: Message) -> int:
        partitions = self._partitions(message.topic)
        number = zlib.crc32(message.key or b"") % len(partitions) if message.partition is None else message.partition
        records = partitions[number]
        records.append(Record(number, len(records), message.key, message.value))
        self._changed.set()
        self._changed = asyncio.Event()
        return len(records) - 1


class _Writer:
    def __init__(self, log: MemoryLog, transactional_id: str | None) -> None:
        self._log = log
        self._id = transactional_id

    async def write(self, messages: Sequence[Message]) -> list[int]:
        await asyncio.sleep(0)
        if self._id is not None and self._log._holders[self._id] is not self:
            raise FencedError
        return [self._log._append(message) for message in messages]


class _Reader:
    def __init__(self, log: MemoryLog, partitions: list[list[Record]], positions: dict[int, int]) -> None:
        self._log = log
        self._records = partitions
        self.positions = positions

    async def poll(self, timeout: float) -> list[Record]:
        await asyncio.sleep(0)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not (records := self._take()):
                    await self._log._changed.wait()
                return records
        return []

    async def drain(self) -> AsyncGenerator[list[Record], None]:
        if records := self._take():
            yield records

    def _take(self) -> list[Record]:
        records = [record for p, offset in self.positions.items() for record in self._records[p][offset:]]
        self.positions.update({record.partition: record.offset + 1 for record in records})
        return records


class _Group:
    def __init__(self, partitions: int) -> None:
        self.committed = dict.fromkeys(range(partitions), 0)
        self.members: list[_Member] = []

    def rebalance(self) -> None:
        for member, share in balance({member: member.positions for member in self.members}, self.committed).items():
            member.positions = {partition: self.committed[partition] for partition in share}


class _Member(_Reader):
    def __init__(self, log: MemoryLog, partitions: list[list[Record]], group: _Group) -> None:
        super().__init__(log, partitions, {})
        self._group = group

    @property
    def partitions(self) -> set[int]:
        return set(self.positions)

    async def commit(self, offsets: Mapping[int, int]) -> bool:
        if not offsets.keys() <= self.positions.keys():
            return False
        self._group.committed.update(offsets)
        return True
