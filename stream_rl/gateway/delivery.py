"""Puts a gateway's records into the log once each, over one connection.

A write that was not acknowledged may be in the log all the same, and so may any record in a dead gateway's spool.
Before such a record is sent, its topic is read back for its stamp.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Sequence

from stream_rl.broker.log import Log, Message, OutageError, Writer
from stream_rl.gateway.spool import Entry
from stream_rl.runtime.errors import StreamRLError
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.live_events import LIVE, Stamp, Tick
from stream_rl.stream.topics import Topics

WRITE_DEADLINE = 5.0
BATCH_BYTES = 2**20
logger = logging.getLogger(__name__)


class Delivery:
    def __init__(self, log: Log, writer: Writer, clock: Callable[[], float], run_id: str) -> None:
        self._log = log
        self._writer = writer
        self._clock = clock
        self.run_id = run_id
        """That of the run whose topics these are."""
        self._found: dict[tuple[str, str], set[int]] = {}
        """For a topic and a series, the numbers that the log had."""

    async def send(self, entries: Sequence[Entry], tried_through: float, *, have_waited: bool) -> dict[str, int]:
        """Send those that the log lacks, and return an offset that each of their topics has reached.

        Only the entries up to the position `tried_through` may have been sent before. A refusal is an outage too,
        since the records must wait until its cause is mended.
        """
        for entry in entries:
            if entry.position <= tried_through and (entry.topic, entry.series) not in self._found:
                self._found[entry.topic, entry.series] = await self._read_back(entry)
        now, messages, offsets = self._clock(), list[Message](), list[int]()
        for entry in entries:
            if entry.number not in self._found.get((entry.topic, entry.series), ()):
                stamp = Stamp(entry.series, entry.number, now - entry.time if have_waited else 0.0)
                messages.append(Message(entry.topic, entry.value, stamp.as_key(), partition=0))
        try:
            async with asyncio.timeout(WRITE_DEADLINE):
                # A request to erase covers what the log had before it, and Kafka keeps no order between topics.
                for _, part in itertools.groupby(messages, lambda message: message.topic.endswith(".erasures")):
                    offsets += await self._writer.write(list(part))
        except (TimeoutError, StreamRLError) as error:
            cause = str(error) or f"The broker did not answer within {WRITE_DEADLINE:g} s."
            raise OutageError(f"{cause} Replies and feedback wait in the spool.") from error
        return {message.topic: offset for message, offset in zip(messages, offsets, strict=True)}

    def afresh(self) -> "Delivery":
        """One on the same connection that has read nothing back yet."""
        return Delivery(self._log, self._writer, self._clock, self.run_id)

    async def _read_back(self, first: Entry) -> set[int]:
        numbers: set[int] = set()
        try:
            # Another producer's open transaction would hide what lies behind it.
            async with self._log.reader(first.topic, {0: first.since}, skip_deleted=True, uncommitted=True) as reader:
                async for records in reader.drain():
                    stamps = filter(None, map(Stamp.of, records))
                    numbers.update(stamp.number for stamp in stamps if stamp.series == first.series)
        except OutageError:
            raise
        except StreamRLError as error:
            logger.warning(
                "%s may get copies, which the learner ignores, since it cannot be read. %s", first.topic, error
            )
        return numbers


@contextlib.asynccontextmanager
async def delivering(log: Log, topics: Topics, clock: Callable[[], float]) -> AsyncIterator[Delivery]:
    """It waits until a learner has opened the run.

    The tick tells the learner that the run has a gateway. It also queues behind what a broker that was frozen still
    holds of earlier connections, so that reading back finds that.
    """
    async with log.writer() as writer:
        await writer.write([Message(topics.live, LIVE.encode(Tick()), partition=0)])
        async with (ledger := Ledger(topics.weights, history=False)).following(log) as follower:
            await follower.catch_up()
            while ledger.opened is None:
                await follower.poll(1.0)
        yield Delivery(log, writer, clock, ledger.opened.run_id)
