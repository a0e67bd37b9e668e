"""Keeps the index up to date with `live` and `rewards`, and knows up to which time it has all of both.

That time is the broker's, and only records carry it. So while something waits for a time to pass and no call comes, the
indexer writes a tick to `live` and reads it back.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Callable
from typing import NoReturn, TypeVar

from stream_rl.batching.dead_letters import DeadLetterWriter
from stream_rl.batching.feedback.index import Index
from stream_rl.batching.feedback.waiting import Waiting
from stream_rl.broker.log import Log, Message, Reader, Record, Writer
from stream_rl.runtime.errors import StreamRLError
from stream_rl.stream.erasures import Erasures
from stream_rl.stream.feedback import decode_feedback
from stream_rl.stream.live_events import LIVE, Replied, Tick
from stream_rl.stream.topics import Topics

T = TypeVar("T")
_POLL = 0.25
_SAVE_EVERY = 5.0
_A_BACKLOG = 100
_WORTH_A_NOTICE = 100_000
logger = logging.getLogger(__name__)


class Indexer:
    def __init__(self, log: Log, topics: Topics, index: Index, letters: DeadLetterWriter, window: float) -> None:
        self._log = log
        self._topics = topics
        self._index = index
        self._letters = letters
        self._window = window
        self._now = asyncio.get_running_loop().time
        self._saved_at = self._now()
        self.erasures = Erasures(topics)
        """What they cover stays out of the index."""
        self.on_covered: Callable[[], None] = lambda: None
        self.clock = 0.0
        """The index has all that was readable on both topics at this time."""

    async def catch_up(self, live_until: int, rewards_until: int) -> None:
        """Read at least as far as the ledger says that a learner has."""
        index, topics = self._index, self._topics
        await self.erasures.read_on(self._log)
        for topic, needed, read in (
            (topics.live, live_until, index.live_until),
            (topics.rewards, rewards_until, index.rewards_until),
        ):
            end = (await self._log.held_offsets(topic))[0].stop if needed or read else 0
            if end < needed:
                raise StreamRLError(
                    f"The topic {topic} has been deleted, so this run cannot go on. Its checkpoints are untouched: "
                    "`stream-rl export` gives a model to start a new run from."
                )
            if end < read:  # the broker has been restored from a backup
                index.clear()
        if (behind := max(live_until - index.live_until, rewards_until - index.rewards_until)) <= 0:
            return
        if behind > _WORTH_A_NOTICE:
            logger.warning("The index of feedback is %s records behind the log, and reads them first.", f"{behind:,}")
        async with self._readers() as (live, rewards):
            for reader, add in ((live, self._add_live), (rewards, self._add_rewards)):
                async for records in reader.drain():
                    await add(records, None)
        # The last records may have been deleted since.
        index.live_until, index.rewards_until = (
            max(index.live_until, live_until),
            max(index.rewards_until, rewards_until),
        )

    async def follow(self, waiting: Waiting, on_change: Callable[[], None]) -> NoReturn:
        async with self._readers() as (live, rewards), contextlib.AsyncExitStack() as own:
            writer: Writer | None = None
            read_at = -math.inf  # the last record may be old, and only a tick can tell how old
            look_at_rewards = -math.inf
            while True:
                if arrived := await live.poll(_POLL):
                    await self._add_live(arrived, waiting)
                    read_at = self._now() if writer else read_at
                if len(arrived) >= _A_BACKLOG and self._now() < look_at_rewards:
                    continue  # asking where `rewards` ends takes as long as reading thousands of replies
                if self.clock < self._index.clock or arrived:
                    async for records in rewards.drain():
                        await self._add_rewards(records, waiting)
                    self.clock, look_at_rewards = self._index.clock, self._now() + 1
                    waiting.reach(self.clock)
                    on_change()
                    continue
                while records := await rewards.poll(0):
                    await self._add_rewards(records, waiting)
                if (
                    deadline := self._next_deadline(waiting)
                ) < math.inf and self._now() - read_at >= deadline - self.clock:
                    writer = writer or await own.enter_async_context(self._log.writer())
                    await writer.write([Message(self._topics.live, LIVE.encode(Tick()), partition=0)])
                self._save_if_due()

    def _next_deadline(self, waiting: Waiting) -> float:
        """When feedback is next due, or an episode may next end."""
        first_open = self._index.replies_from(self._index.first_logged_after(self.clock - self._window), 1)
        return min([waiting.next_due, *(reply.logged + self._window for reply in first_open)])

    @contextlib.asynccontextmanager
    async def _readers(self) -> AsyncIterator[tuple[Reader, Reader]]:
        async with (
            self._log.reader(self._topics.live, {0: self._index.live_until}, skip_deleted=True) as live,
            self._log.reader(self._topics.rewards, {0: self._index.rewards_until}, skip_deleted=True) as rewards,
        ):
            yield live, rewards

    async def _add_live(self, records: list[Record], waiting: Waiting | None) -> None:
        events = await self._decoded(self._topics.live, records, LIVE.decode)
        replies = [(at, one) for at, one in events if isinstance(one, Replied)]
        if len(kept := [pair for pair in replies if not self.erasures.covers_reply(*pair)]) < len(replies):
            self.on_covered()
        self._index.add_replies(kept, self._window)
        self._index.live_until, self._index.clock = records[-1].offset + 1, max(self._index.clock, records[-1].time)
        if waiting is not None:
            waiting.wake_for_replies_from(records[0].offset)
        self._save_if_due()

    async def _add_rewards(self, records: list[Record], waiting: Waiting | None) -> None:
        pieces = await self._decoded(self._topics.rewards, records, decode_feedback)
        kept = [(at, None if self.erasures.covers_feedback(at) else one) for at, one in pieces]
        if any(one is None for _, one in kept):
            self.on_covered()
        self._index.add_feedback(kept)
        self._index.rewards_until = records[-1].offset + 1
        if waiting is not None:
            waiting.add_all_from(records[0].offset)
        self._save_if_due()

    async def _decoded(
        self, topic: str, records: list[Record], decode: Callable[[bytes | None], T]
    ) -> list[tuple[Record, T]]:
        """The others become dead letters first, since the index will not have them read again."""
        usable, refused = list[tuple[Record, T]](), list[tuple[Record, str]]()
        for record in records:
            try:
                usable.append((record, decode(record.value)))
            except ValueError as error:
                refused.append((record, str(error)))
        mentioned_in = self.erasures.request_mentioned_in
        letters = [pair for pair in refused if not (self.erasures.requests and mentioned_in(pair[0].value))]
        if len(letters) < len(refused):
            self.on_covered()
        await self._letters.write(topic, letters)
        return usable

    def _save_if_due(self) -> None:
        if self._now() - self._saved_at >= _SAVE_EVERY and self._index.db.in_transaction:
            self._index.save()
            self._saved_at = self._now()
