"""Decides when to sweep: at once for a new request, and after a rest for a covered record that came late.

A sweep reads the whole log. So that late records cannot keep a learner busy, the rest is a few times as long as the
last sweep took. The learner does not use them meanwhile.
"""

import asyncio
import contextlib
import logging
from typing import NoReturn

from stream_rl.broker.archive import archive_of
from stream_rl.broker.archived import plain_of
from stream_rl.broker.log import FencedError, Log, Message, OutageError
from stream_rl.broker.moving import pieces
from stream_rl.erasing.findings import Findings
from stream_rl.erasing.sweep import Forget, Sweep
from stream_rl.runtime.errors import StreamRLError
from stream_rl.runtime.retrying import retry
from stream_rl.stream.erasures import ERASURES, Erased, Erasing, Erasures
from stream_rl.stream.topics import Topics

_REST = 4.0
_AFTER_A_RIVAL, _AFTER_A_REFUSAL = 5.0, 60.0
logger = logging.getLogger(__name__)


class Eraser:
    def __init__(self, log: Log, topics: Topics, forget: Forget) -> None:
        """`forget` removes what is covered from the caller's own copies, also if another eraser has found it."""
        self._log = plain_of(log)
        self._topics = topics
        self._forget = forget
        self._is_woken = True
        self._size_when_forgotten = 0
        self._clean_until = dict.fromkeys((topics.live, topics.rewards, topics.dead_letters), 0)

    def wake(self) -> None:
        """Say that a covered record has reached the log."""
        self._is_woken = True

    async def run(self) -> NoReturn:
        """Only an outage ends it. An erasure that cannot be carried out must not stop the training."""
        erasures, now, rested_at = Erasures(self._topics), asyncio.get_running_loop().time, 0.0
        async with self._log.reader(self._topics.erasures, {0: 0}, skip_deleted=True) as reader:
            while True:
                erasures.add(records := await reader.poll(1.0))
                self._is_woken |= bool(records)
                is_asked = any(erasure.done is None for erasure in erasures.open)
                has_rested = now() >= rested_at
                if erasures.requests and (is_asked or (self._is_woken and has_rested)):
                    self._is_woken, began = not has_rested, now()
                    await self._try_once(has_rested)
                    rested_at = max(rested_at, now() + _REST * (now() - began))

    async def run_once(self, *, looks_for_late_records: bool = True) -> None:
        """Return once all that the log held is erased. Raise FencedError if another eraser takes over."""
        erasures = await Erasures.read(self._log, self._topics)
        if not erasures.requests:
            return
        late = await self._first_late_finding(erasures) if looks_for_late_records and not erasures.open else None
        if erasures.open:
            erasures = await retry(lambda: self._sweep(late), TimeoutError)
        await self._forget_once(erasures)

    async def _sweep(self, late: Erased | None) -> Erasures:
        inboxes = list(self._clean_until)
        archives = sorted((await self._log.partition_counts()).keys() & map(archive_of, inboxes))
        written = [self._topics.erasures, self._topics.control, *inboxes, *archives]
        async with self._log.writer(self._topics.eraser_id, written) as writer:
            erasures = await Erasures.read(self._log, self._topics)
            if late:  # the sweep finds it again, and logs it
                erasures.apply(Erased(late.request))
            if erasures.open:
                await Sweep(self._log, writer, self._topics, erasures).run(self._forget_once)
        return erasures

    async def _own_topics(self) -> list[str]:
        own = {self._topics.erasures, self._topics.control, *map(archive_of, self._clean_until)}
        return sorted(own & (await self._log.partition_counts()).keys())

    async def _forget_once(self, erasures: Erasures) -> None:
        size = len(erasures.requests) + len(erasures.names) + len(erasures.replies) + len(erasures.feedback)
        if size != self._size_when_forgotten:
            await self._forget(erasures)
            self._size_when_forgotten = size

    async def _try_once(self, has_rested: bool) -> None:
        try:
            await self.run_once(looks_for_late_records=has_rested)
        except OutageError:
            raise
        except FencedError:
            self._is_woken = True
            await asyncio.sleep(_AFTER_A_RIVAL)
        except StreamRLError as error:
            self._is_woken = True
            logger.warning("An erasure has failed, and is tried again in a minute. %s", error)
            async with self._log.writer() as writer:
                note = ERASURES.encode(Erasing(f"waiting to try again. {error}"))
                await writer.write([Message(self._topics.erasures, note, partition=0)])
            await asyncio.sleep(_AFTER_A_REFUSAL)

    async def _first_late_finding(self, erasures: Erasures) -> Erased | None:
        """It reads only what has come since the last sweep. A finding opens its request in `erasures`."""
        findings = Findings(self._topics, erasures)
        for topic, start in self._clean_until.items():
            held = (await self._log.held_offsets(topic))[0]
            unread = range(max(start, held.start), held.stop)
            async with contextlib.aclosing(pieces(self._log, topic, unread, uncommitted=True)) as read:
                async for records in read:
                    if any(findings.covers(topic, one) for one in records) and (
                        found := list(findings.take_unlogged())
                    ):
                        return found[0]
            self._clean_until[topic] = held.stop
        return None
