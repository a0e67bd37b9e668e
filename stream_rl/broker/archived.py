"""A log in which a topic and its archive read as one topic, with the old offsets and with gaps for what was erased.

A topic is trimmed only once its archive can be read up to there. So a reader simply asks the topic, and turns to the
archive when it is told that its records are gone. That also holds for one that is overtaken while it reads, and it
costs nothing as long as no record has moved.
"""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager

from stream_rl.broker.archive import SUFFIXES, Archive, archive_of
from stream_rl.broker.log import Log, Member, Reader, Record, RecordsGoneError, TopicSpec, Writer


class ArchivedLog:
    def __init__(self, plain: Log) -> None:
        self.plain = plain
        self.address = plain.address

    async def partition_counts(self) -> dict[str, int]:
        return await self.plain.partition_counts()

    async def create_topics(self, specs: Sequence[TopicSpec]) -> None:
        await self.plain.create_topics(specs)

    async def stable_end(self, topic: str) -> int:
        return await self.plain.stable_end(topic)

    async def roll(self, topics: Sequence[str], writer: Writer) -> list[str]:
        return await self.plain.roll(topics, writer)

    def writer(
        self, transactional_id: str | None = None, topics: Sequence[str] = ()
    ) -> AbstractAsyncContextManager[Writer]:
        return self.plain.writer(transactional_id, topics)

    def member(self, topic: str, group: str) -> AbstractAsyncContextManager[Member]:
        return self.plain.member(topic, group)

    async def held_offsets(self, topic: str) -> dict[int, range]:
        held = await self.plain.held_offsets(topic)
        if topic.endswith(SUFFIXES) and held[0].start:
            async with Archive.open(self.plain, topic) as archive:
                if archive and (entries := await archive.next_entries()):
                    held[0] = range(min(entries[0].offset, held[0].start), held[0].stop)
        return held

    async def delete_before(self, topic: str, offsets: Mapping[int, int]) -> None:
        if topic.endswith(SUFFIXES) and offsets.get(0):
            async with Archive.open(self.plain, topic) as archive:
                if archive:
                    await self._trim(archive, topic, offsets[0])
        await self.plain.delete_before(topic, offsets)

    async def _trim(self, archive: Archive, topic: str, offset: int) -> None:
        """The entry at or before the offset stays as the beginning, unless the archive is not needed at all."""
        end = await self.plain.stable_end(archive_of(topic))
        if (first := await archive.seek(offset)) is None:
            return
        is_needless = (
            first.offset < offset
            and (await self.plain.held_offsets(topic))[0].start <= offset
            and first == await archive.seek()
        )
        await self.plain.delete_before(archive_of(topic), {0: end if is_needless else first.position})

    @contextlib.asynccontextmanager
    async def reader(
        self,
        topic: str,
        start: Mapping[int, int] | None = None,
        *,
        skip_deleted: bool = False,
        uncommitted: bool = False,
    ) -> AsyncIterator[Reader]:
        if not topic.endswith(SUFFIXES):
            async with self.plain.reader(topic, start, skip_deleted=skip_deleted, uncommitted=uncommitted) as reader:
                yield reader
            return
        async with self.plain.reader(topic, start, uncommitted=uncommitted) as reader:
            with_archive = _Reader(self.plain, topic, reader, start, skip_deleted)
            async with with_archive.opened:
                yield with_archive


def plain_of(log: Log) -> Log:
    return log.plain if isinstance(log, ArchivedLog) else log


class _Reader:
    def __init__(
        self, log: Log, topic: str, inbox: Reader, start: Mapping[int, int] | None, skip_deleted: bool
    ) -> None:
        self._log = log
        self._topic = topic
        self._inbox = inbox
        self._skip_deleted = skip_deleted
        self._reads_all = start is None
        self._positions = {0: 0} | dict(start or {})
        self._moved_until = 0
        """What lies before this offset is read from the archive. The other reader waits here meanwhile."""
        self._archive: Archive | None = None
        self._is_in_place = False
        self.opened = contextlib.AsyncExitStack()

    async def poll(self, timeout: float) -> list[Record]:
        while True:
            if records := await self._from_the_archive():
                return records
            try:
                return self._passed(await self._inbox.poll(timeout))
            except RecordsGoneError as error:
                await self._turn_to_the_archive(error)

    async def drain(self) -> AsyncGenerator[list[Record], None]:
        while True:
            while records := await self._from_the_archive():
                yield records
            try:
                async with contextlib.aclosing(self._inbox.drain()) as pieces:
                    async for records in pieces:
                        yield self._passed(records)
                        if self._positions[0] < self._moved_until:  # the caller has gone back
                            break
                    else:
                        return
            except RecordsGoneError as error:
                await self._turn_to_the_archive(error)

    def seek(self, partition: int, offset: int) -> None:
        self._positions[partition], self._is_in_place = offset, False
        self._inbox.seek(partition, offset if partition else max(offset, self._moved_until))

    def _passed(self, records: list[Record]) -> list[Record]:
        self._positions.update({record.partition: record.offset + 1 for record in records})
        return records

    async def _turn_to_the_archive(self, error: RecordsGoneError) -> None:
        held = await self._log.held_offsets(self._topic)
        positions = (dict.fromkeys(held, 0) if self._reads_all else {}) | self._positions
        behind = [partition for partition, offset in positions.items() if offset not in _reach(held[partition])]
        self._archive = self._archive or await self.opened.enter_async_context(Archive.open(self._log, self._topic))
        is_moved = self._archive is not None and behind == [0] and positions[0] < held[0].start
        if not (is_moved or self._skip_deleted):
            raise error
        for partition in behind:
            self.seek(partition, held[partition].start)
        if self._archive and positions[0] < held[0].start:
            self._positions[0], self._moved_until = positions[0], held[0].start

    async def _from_the_archive(self) -> list[Record]:
        while self._archive and (position := self._positions[0]) < self._moved_until:
            # A read that is cancelled may have moved the archive's reader.
            is_in_place, self._is_in_place = self._is_in_place, False
            if not is_in_place and await self._archive.seek(position) is None and not self._skip_deleted:
                raise RecordsGoneError(f"{self._topic} no longer has records that this run needs.")
            entries = await self._archive.next_entries()
            self._is_in_place = bool(entries) and entries[-1].offset < self._moved_until
            self._positions[0] = max(position, entries[-1].offset + 1) if self._is_in_place else self._moved_until
            if records := [e.record for e in entries if e.record and position <= e.offset < self._moved_until]:
                return records
        return []


def _reach(held: range) -> range:
    """The offsets from which a reader may go on."""
    return range(held.start, held.stop + 1)
