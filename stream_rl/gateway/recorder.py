"""A gateway's way into the log: straight to the broker while that is prompt, and through the spool while it is not.

A record is stamped and held in memory until the broker or the spool has it. The broker gets the records in order, and
the spool takes all that are in memory at once. So whenever the gateway dies, the two hold a series without gaps.

A record for which the spool has no room depends on the broker alone. Such records have a series of their own, which
ends when they are given up, so they leave no gap either.
"""

import asyncio
import contextlib
import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from stream_rl.broker.log import Log
from stream_rl.gateway.abandoned import AbandonedSpools
from stream_rl.gateway.delivery import BATCH_BYTES, Delivery, delivering
from stream_rl.gateway.metrics import GatewayMetrics
from stream_rl.gateway.spool import Disk, Entry, Spool, SpoolError, room_for
from stream_rl.runtime.concurrency import run_all
from stream_rl.runtime.errors import StreamRLError
from stream_rl.runtime.retrying import Reminder
from stream_rl.stream.connection import through_outages
from stream_rl.stream.topics import Topics

PATIENCE = 0.5
"""How many seconds a record waits for the broker before it goes to the spool."""
_LONGEST_WAIT, _RETRY_DELAY, _ENDS_EVERY = 10.0, 1.0, 60.0
logger = logging.getLogger(__name__)


@dataclass
class _Series:
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    counts: Counter[str] = field(default_factory=Counter)


class _Write(NamedTuple):
    entries: list[Entry]
    room: int
    """What it would take of the spool, or 0 if it may not go there."""
    is_kept: "asyncio.Future[bool]"

    def settle(self, is_kept: bool) -> None:
        if not self.is_kept.done():
            self.is_kept.set_result(is_kept)


class Recorder:
    def __init__(
        self, log: Log, topics: Topics, disk: Disk, clock: Callable[[], float], limit: int, metrics: GatewayMetrics
    ) -> None:
        """`clock` is the wall clock, since another process may send what this one has spooled."""
        self._log = log
        self.topics = topics
        self._disk = disk
        self._clock = clock
        self._limit = limit
        self._run_id = ""
        self._spool: Spool | None = None
        self._abandoned = AbandonedSpools(disk)
        self._memory: dict[int, _Write] = {}
        """By the position of each one's last entry."""
        self._series, self._unspooled_series = _Series(), _Series()
        self._ends = Counter[str]()
        """For each topic, an offset that it has reached."""
        self._taken = self._tried = self._sent = self._spooled = 0
        """The last position that has come that far."""
        self._reserved = 0
        self._is_writable = self._is_connected = self._is_prompt = False
        self._to_send, self._to_tidy, self._is_overdue = asyncio.Event(), asyncio.Event(), False
        self._warn = Reminder(logger, "%s")
        self.ready = asyncio.Event()
        """It knows its run, and has tried its spool."""
        metrics.spool_limit.set(limit)
        metrics.spool_bytes.set_function(lambda: sum(spool.size for spool in self._spools))
        metrics.spool_records.set_function(lambda: sum(spool.records for spool in self._spools))

    async def run(self, wait_for_topics: Callable[[], Awaitable[object]] | None = None) -> None:
        async def send() -> None:
            if wait_for_topics:
                await wait_for_topics()
            await through_outages(self._session)

        try:
            await run_all([send(), self._keep_spool()])
        finally:
            if self._spool is not None:
                await self._spool.close()

    async def begin_without_the_broker(self) -> bool:
        """Spool for the run that was last served here, and say whether there was one."""
        if self._spool is None and (run_id := self._disk.last_run_id()):
            self._run_id, self._spool = run_id, self._disk.new_spool(run_id)
            self._to_tidy.set()
        if self._spool is not None:
            await self.ready.wait()
        return self._spool is not None

    def reached(self, topic: str) -> int:
        """No record that is written from now on will lie before this offset."""
        return self._ends[topic]

    def reserve(self, room: int) -> bool:
        """Hold room in the spool until it is released, if there is that much."""
        if self._spool is None or not self._is_writable or self._spool.size + self._reserved + room > self._limit:
            return False
        self._reserved += room
        return True

    def release(self, room: int) -> None:
        self._reserved -= room

    async def write(self, topic: str, values: Sequence[bytes], *, is_reserved: bool = False) -> bool:
        """Return whether all are sure to reach the log. If not, they may reach it all the same."""
        room = sum(room_for(len(value)) for value in values)
        if is_reserved:
            self._reserved += room
        elif not self.reserve(room):
            room = 0
            if not self._is_connected or self._spooled > self._sent:
                if self._is_writable:
                    self._warn("The spool is full (serve.spool_bytes), so replies and feedback are not logged.")
                return False
        series, loop, entries = self._series if room else self._unspooled_series, asyncio.get_running_loop(), []
        for value in values:
            self._taken += 1
            stamp = series.id, series.counts[topic]
            entries.append(Entry(self._taken, topic, *stamp, self._clock(), self._ends[topic], value))
            series.counts[topic] += 1
        self._memory[self._taken] = write = _Write(entries, room, loop.create_future())
        self._to_send.set()
        if room:
            timer = loop.call_later(PATIENCE if self._is_prompt else 0, self._lose_patience)
            write.is_kept.add_done_callback(lambda _: timer.cancel())
        await asyncio.wait([write.is_kept], timeout=_LONGEST_WAIT)  # the disk may hang too
        return write.is_kept.done() and write.is_kept.result()

    async def flush(self, seconds: float) -> None:
        """Before a stop: wait until nothing is only in memory, and while the broker takes what the spool has."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._memory or (self._is_connected and self._spool is not None and self._spool.records):
                    await asyncio.sleep(0.02)
        if lost := sum(len(write.entries) for write in self._memory.values()):
            logger.warning("Neither the broker nor the spool took the last %d records.", lost)

    @property
    def _spools(self) -> list[Spool]:
        return [*self._abandoned.held, *([self._spool] if self._spool else [])]

    def _lose_patience(self) -> None:
        self._is_prompt, self._is_overdue = False, True
        self._to_tidy.set()

    def _forget(self, write: _Write, *, is_kept: bool) -> None:
        if self._memory.pop(write.entries[-1].position, None) is not None:
            self._reserved -= write.room
        write.settle(is_kept)

    async def _session(self) -> None:
        async with delivering(self._log, self.topics, self._clock) as delivery:
            if self._spool is None:
                self._run_id, self._spool = delivery.run_id, self._disk.new_spool(delivery.run_id)
            if delivery.run_id != self._run_id:
                raise StreamRLError(
                    f"{self.topics.weights} now belongs to another run than the one that this gateway served, so it "
                    "stops. What its spool holds stays there, and goes to no other run."
                )
            await self._note_ends()
            self._to_tidy.set()
            sending = self._send(delivery, self._spool), self._abandoned.keep_draining(delivery)
            await run_all([*sending, self._keep_noting_ends()])

    async def _send(self, delivery: Delivery, spool: Spool) -> NoReturn:
        now = asyncio.get_running_loop().time
        self._is_connected = True
        try:
            while True:
                self._to_send.clear()
                writes = [] if (is_spooled := self._spooled > self._sent) else self._oldest_in_memory()
                entries = [entry for write in writes for entry in write.entries]
                if not (entries := await self._read(spool) if is_spooled else entries):
                    self._is_prompt = True
                    await self._to_send.wait()
                    continue
                tried, self._tried, began = self._tried, max(self._tried, entries[-1].position), now()
                have_waited = is_spooled or self._clock() - entries[0].time >= PATIENCE
                reached = await delivery.send(entries, tried, have_waited=have_waited)
                self._ends |= Counter(reached)
                self._sent = max(self._sent, entries[-1].position)
                for write in writes:
                    self._forget(write, is_kept=True)
                # New records stay off the disk from here on, or under steady traffic it would never be empty.
                self._is_prompt = now() - began < PATIENCE and spool.size < BATCH_BYTES
                if spool.records:
                    self._to_tidy.set()
        finally:
            self._is_connected = self._is_prompt = False
            for write in [write for write in self._memory.values() if not write.room]:
                self._forget(write, is_kept=False)
                self._unspooled_series = _Series()

    async def _read(self, spool: Spool) -> list[Entry]:
        while True:
            try:
                return await spool.after(self._sent, BATCH_BYTES)
            except SpoolError as error:
                self._warn(error)
                await asyncio.sleep(_RETRY_DELAY)

    def _oldest_in_memory(self) -> list[_Write]:
        writes, size = [], 0
        for write in self._memory.values():
            writes.append(write)
            if (size := size + sum(len(entry.value) for entry in write.entries)) >= BATCH_BYTES:
                break
        return writes

    async def _keep_spool(self) -> NoReturn:
        """Move what is overdue to the spool, in one commit, and delete from it what the broker has."""
        while True:
            await self._to_tidy.wait()
            self._to_tidy.clear()
            assert self._spool is not None
            writes = [write for write in self._memory.values() if write.room] if self._is_overdue else []
            self._is_overdue = False
            try:
                if writes or not self._is_writable:
                    await self._spool.add([entry for write in writes for entry in write.entries])
                    self._is_writable = True
                for write in writes:
                    self._spooled = write.entries[-1].position
                    self._forget(write, is_kept=True)
                    self._to_send.set()
                if self._spool.records:
                    await self._spool.remove_through(self._sent)
            except SpoolError as error:
                self._warn(f"{error} Until it can, only what the broker takes at once is logged.")
                self._is_writable, self._is_overdue = False, True
                for write in writes:  # they stay in memory, since later numbers may have been promised
                    write.settle(is_kept=False)
                asyncio.get_running_loop().call_later(_RETRY_DELAY, self._to_tidy.set)
            self.ready.set()

    async def _note_ends(self) -> None:
        for topic in (self.topics.live, self.topics.rewards):
            end = (await self._log.held_offsets(topic))[0].stop
            self._ends[topic] = max(self._ends[topic], end)

    async def _keep_noting_ends(self) -> NoReturn:
        """Others write to the topics too, and reading back should not have to go through all of that."""
        while True:
            await asyncio.sleep(_ENDS_EVERY)
            await self._note_ends()
