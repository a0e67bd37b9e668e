"""The log as lists in one process, for offline machines and tests."""

import asyncio
import bisect
import contextlib
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field

from stream_rl.broker.assignment import balance
from stream_rl.broker.log import FencedError, Message, Record, RecordsGoneError, TopicSpec, Writer
from stream_rl.runtime.errors import StreamRLError


@dataclass
class _Partition:
    start: int = 0
    records: list[Record] = field(default_factory=list)
    end: int = 0
    is_compacted: bool = False

    def records_from(self, offset: int) -> list[Record]:
        return self.records[bisect.bisect_left(self.records, offset, key=lambda record: record.offset) :]


class MemoryLog:
    address = "memory"

    def __init__(self) -> None:
        self._topics: dict[str, list[_Partition]] = {}
        self._holders: dict[str, _Writer] = {}
        self._groups: dict[str, _Group] = {}
        self._changed = asyncio.Event()

    async def partition_counts(self) -> dict[str, int]:
        return {name: len(partitions) for name, partitions in self._topics.items()}

    async def create_topics(self, specs: Sequence[TopicSpec]) -> None:
        for spec in specs:
            is_compacted = "compact" in spec.settings.get("cleanup.policy", "")
            self._topics.setdefault(spec.name, [_Partition(is_compacted=is_compacted) for _ in range(spec.partitions)])

    async def held_offsets(self, topic: str) -> dict[int, range]:
        return {number: range(one.start, one.end) for number, one in enumerate(self._partitions(topic))}

    async def delete_before(self, topic: str, offsets: Mapping[int, int]) -> None:
        for number, offset in offsets.items():
            if offset > (partition := self._partitions(topic)[number]).start:
                partition.start, partition.records = offset, partition.records_from(offset)
                partition.end = max(partition.end, offset)

    async def stable_end(self, topic: str) -> int:
        return self._partitions(topic)[0].end

    async def roll(self, topics: Sequence[str], writer: Writer) -> list[str]:
        for partition in (one for topic in topics for one in self._partitions(topic) if one.is_compacted):
            newest = {record.key: record for record in partition.records}
            partition.records = [record for record in partition.records if newest[record.key] is record]
        return []

    @contextlib.asynccontextmanager
    async def writer(self, transactional_id: str | None = None, topics: Sequence[str] = ()) -> AsyncIterator["_Writer"]:
        writer = _Writer(self, transactional_id)
        if transactional_id is not None:
            self._holders[transactional_id] = writer
        yield writer

    @contextlib.asynccontextmanager
    async def reader(
        self,
        topic: str,
        start: Mapping[int, int] | None = None,
        *,
        skip_deleted: bool = False,
        uncommitted: bool = False,
    ) -> AsyncIterator["_Reader"]:
        partitions = self._partitions(topic)
        yield _Reader(
            self, partitions, dict.fromkeys(range(len(partitions)), 0) if start is None else dict(start), skip_deleted
        )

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

    def _partitions(self, topic: str) -> list[_Partition]:
        if topic not in self._topics:
            raise StreamRLError(f"The log has no topic {topic}.")
        return self._topics[topic]

    def _append(self, message: Message) -> int:
        partitions = self._partitions(message.topic)
        number = zlib.crc32(message.key or b"") % len(partitions) if message.partition is None else message.partition
        partition = partitions[number]
        now = asyncio.get_running_loop().time()
        partition.records.append(Record(number, partition.end, message.key, message.value, now))
        partition.end += 1
        self._changed.set()
        self._changed = asyncio.Event()
        return partition.end - 1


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
    def __init__(
        self, log: MemoryLog, partitions: list[_Partition], positions: dict[int, int], skip_deleted: bool
    ) -> None:
        self._log = log
        self._partitions = partitions
        self._skip_deleted = skip_deleted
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

    def seek(self, partition: int, offset: int) -> None:
        self.positions[partition] = offset

    def _take(self) -> list[Record]:
        records = []
        for number, offset in self.positions.items():
            if offset < (partition := self._partitions[number]).start and not self._skip_deleted:
                raise RecordsGoneError("The log no longer has records that this run needs.")
            records += partition.records_from(offset)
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
    def __init__(self, log: MemoryLog, partitions: list[_Partition], group: _Group) -> None:
        super().__init__(log, partitions, {}, skip_deleted=True)
        self._group = group

    @property
    def partitions(self) -> set[int]:
        return set(self.positions)

    async def commit(self, offsets: Mapping[int, int]) -> bool:
        if not offsets.keys() <= self.positions.keys():
            return False
        self._group.committed.update(offsets)
        return True
