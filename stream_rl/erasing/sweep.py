"""One sweep over `live`, `rewards` and `dead-letters`, which serves all open requests.

1. Close the topics' files, and wait until no transaction is open in them.
2. Read `live` for the conversations that the requests cover.
3. Log which records go with those, and copy the others to the archives.
4. Have the caller forget them. From here on the learner writes no dead letter about one.
5. Do steps 1 and 3 for the dead letters.
6. Remove: trim the topics, and write tombstones for what was in an archive already.
7. Read the archives until Kafka has compacted those away, and log that the requests are done.

Nothing is removed before the log says what it was, and every step starts from what the log holds. So after a crash at
any point, the next sweep simply begins at step 1.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable

from stream_rl.broker.archive import archive_of, entries_in, tombstone
from stream_rl.broker.archived import ArchivedLog
from stream_rl.broker.log import Log, Message, Record, Writer, next_records
from stream_rl.broker.moving import PATIENCE, copy_to_archive, pieces
from stream_rl.erasing.findings import Findings
from stream_rl.stream.erasures import ERASURES, Erased, Erasing, Erasure, ErasureDone, ErasureEvent, Erasures
from stream_rl.stream.requests import CONTROL, Retract
from stream_rl.stream.topics import Topics

Forget = Callable[[Erasures], Awaitable[None]]
_POLL, _QUIET_POLLS = 0.5, 10
_LONGEST_COMPACTION = 1800.0
_TOMBSTONES_AT_ONCE = 10_000
logger = logging.getLogger(__name__)


class Sweep:
    def __init__(self, log: Log, writer: Writer, topics: Topics, erasures: Erasures) -> None:
        """`log` shows the archives as topics of their own, and `erasures` was read after `writer` was opened."""
        self._log = log
        self._writer = writer
        self._topics = topics
        self._erasures = erasures
        self._findings = Findings(topics, erasures)
        self._closed_until: dict[str, int] = {}
        self._ends: dict[str, int] = {}
        self._archived: dict[str, dict[int, int]] = {}
        """For each topic, the covered records that its archive holds: from their positions there to their offsets."""
        self._unrolled: list[str] = []
        self._has_left_bytes = False

    async def run(self, forget: Forget) -> None:
        """Raise TimeoutError after a long wait, which a new writer may end."""
        topics = self._topics
        await self._log_events([Erasing("searching the log")])
        await self._close(topics.live, topics.rewards)
        async with contextlib.aclosing(
            pieces(ArchivedLog(self._log), topics.live, range(self._ends[topics.live]))
        ) as read:
            async for records in read:
                await self._kept_of(topics.live, records)
        await self._sift(topics.live)
        await self._sift(topics.rewards)
        await forget(self._erasures)
        await self._close(topics.dead_letters)
        await self._sift(topics.dead_letters)
        await self._remove()
        await self._finish(self._erasures.open)

    async def _close(self, *topics: str) -> None:
        self._closed_until |= {topic: await self._end_of(topic) for topic in topics}
        if written := [topic for topic in topics if self._closed_until[topic]]:
            self._unrolled += await self._log.roll(written, self._writer)
        for topic in topics:
            self._ends[topic] = await self._end_of(topic)
            async with asyncio.timeout(PATIENCE):
                await self._wait(f"another producer to end its transaction on {topic}", self._is_stable, topic)

    async def _sift(self, topic: str) -> None:
        """A copy that a crashed sweep left in an aborted transaction must go too, so those are read as well."""

        async def kept_of(records: list[Record]) -> list[Record]:
            kept = await self._kept_of(topic, records)
            # One that came while the files were being closed may lie in the next file, which takes another sweep.
            if len(kept) < len(records):
                self._has_left_bytes |= max(set(records) - set(kept)).offset >= self._closed_until[topic]
            return kept

        self._archived[topic] = {}
        if (archive := archive_of(topic)) in await self._log.partition_counts():
            held = (await self._log.held_offsets(archive))[0]
            async with contextlib.aclosing(pieces(self._log, archive, held, uncommitted=True)) as read:
                async for records in read:
                    for position, offset, record in entries_in(records):
                        if record and self._findings.covers(topic, record):
                            self._archived[topic][position] = offset
                    await self._log_findings()
        await copy_to_archive(self._log, self._writer, topic, self._ends[topic], kept_of)

    async def _remove(self) -> None:
        for topic, end in self._ends.items():
            await self._log.delete_before(topic, {0: end})
            offsets = sorted(set(self._archived[topic].values()))
            for at in range(0, len(offsets), _TOMBSTONES_AT_ONCE):
                await self._writer.write([tombstone(topic, one) for one in offsets[at : at + _TOMBSTONES_AT_ONCE]])
        existing = await self._log.partition_counts()
        if archives := [archive_of(topic) for topic in self._ends if archive_of(topic) in existing]:
            await self._log.roll(archives, self._writer)
        for topic in self._ends:
            async with asyncio.timeout(_LONGEST_COMPACTION):
                await self._wait(f"Kafka to compact {archive_of(topic)}", self._is_removed, topic)

    async def _finish(self, erasures: list[Erasure]) -> None:
        """A retraction is asked for only now, since it makes a learner begin afresh, which would end this sweep."""
        ids = [erasure.request.id for erasure in erasures]
        again = [Erased(ids[0])] if self._has_left_bytes else []
        retractions = [
            Message(self._topics.control, CONTROL.encode(Retract(one.request.id, erasure=True)), partition=0)
            for one in erasures
            if one.request.retrain and one.done is None
        ]
        await self._log_events([*(ErasureDone(id, self._unrolled) for id in ids), *again], retractions)
        logger.info("Erased what %d requests cover", len(ids))

    async def _is_stable(self, topic: str) -> bool:
        return await self._log.stable_end(topic) >= self._ends[topic]

    async def _is_removed(self, topic: str) -> bool:
        is_trimmed = (await self._log.held_offsets(topic))[0].start >= self._ends[topic]
        return is_trimmed and not await _holds_any(self._log, archive_of(topic), self._archived[topic])

    async def _wait(self, awaited: str, is_over: Callable[[str], Awaitable[bool]], topic: str) -> None:
        polls = 0
        while not await is_over(topic):
            if (polls := polls + 1) == _QUIET_POLLS:
                logger.warning("The eraser is waiting for %s.", awaited)
                await self._log_events([Erasing(f"waiting for {awaited}")])
            await asyncio.sleep(_POLL if polls < _QUIET_POLLS else 2 * _POLL)

    async def _kept_of(self, topic: str, records: list[Record]) -> list[Record]:
        kept = [record for record in records if not self._findings.covers(topic, record)]
        await self._log_findings()
        return kept

    async def _log_findings(self) -> None:
        await self._log_events(self._findings.take_unlogged())

    async def _log_events(self, events: Iterable[ErasureEvent], along: Iterable[Message] = ()) -> None:
        if messages := [Message(self._topics.erasures, ERASURES.encode(event), partition=0) for event in events]:
            await self._writer.write([*messages, *along])

    async def _end_of(self, topic: str) -> int:
        return (await self._log.held_offsets(topic))[0].stop


async def _holds_any(log: Log, topic: str, offsets: Collection[int]) -> bool:
    if not (unchecked := sorted(offsets, reverse=True)):
        return False
    async with log.reader(topic, {0: unchecked[-1]}, skip_deleted=True, uncommitted=True) as reader:
        while unchecked:
            reader.seek(0, unchecked[-1])
            if not (records := await next_records(reader)):
                break
            if any(record.offset in offsets for record in records):
                return True
            while unchecked and unchecked[-1] <= records[-1].offset:
                unchecked.pop()
    return False
