"""One learner's sole right to write a run's ledger and to admit its tasks.

A learner takes the run's transactional id, and from then on Kafka refuses the writes of every earlier learner. It then
reads the ledger to its end and announces itself there. So the ledger has one writer at a time, and that writer knows
all that is in it.
"""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple, NoReturn

from stream_rl.broker.log import FencedError, Log, Message, OutageError, RecordsGoneError, Writer
from stream_rl.broker.ordered import OrderedWriter
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import LEDGER, SNAPSHOT_KEY, LedgerEvent, RunOpened, RunSnapshot
from stream_rl.stream.topics import Topics
from stream_rl.stream.versions import Version

_SUCCESSOR_GRACE = 3.0
_WATCH_EVERY = 10.0


class Terms(NamedTuple):
    """What a learner says about the run whenever it announces itself."""

    run_id: str
    model: str
    max_staleness: int
    reward_window: float
    max_drop: float = 0.05
    detectable_fall: float | None = None
    has_upstream: bool = False


class Leadership:
    def __init__(self, log: Log, topics: Topics, ledger: Ledger, terms: Terms) -> None:
        self.log = log
        self.topics = topics
        self._terms = terms
        self._id = uuid.uuid4().hex
        self._is_announced = False
        self.gate = ""
        """What the next announcement says about the gate."""
        self.ledger = ledger
        self.writer: Writer

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Raise FencedError once another learner has the run, and OutageError if this one may simply try again."""
        if self._is_announced:
            await self._yield_to_a_successor()  # taking the id again would fence it
        try:
            own = self.topics.weights, self.topics.ready, self.topics.dead_letters
            async with self.log.writer(self.topics.learner_id, own) as writer:
                self.writer = OrderedWriter(writer)
                await self._yield_to_a_successor()  # this also reads what the learner just fenced had added
                yield
        except FencedError:
            if not self._is_announced:
                raise
            # Kafka also fences a writer whose transaction timed out. The ledger tells that from a successor.
            await asyncio.sleep(_SUCCESSOR_GRACE)
            await self._yield_to_a_successor()
            raise OutageError("Kafka has fenced this learner's writer.") from None
        except RecordsGoneError:
            await self._yield_to_a_successor()  # it may have deleted them while this learner was frozen
            raise

    async def watch_for_a_successor(self) -> NoReturn:
        """Kafka tells a learner that it is fenced only when it writes, and one that waits for steps may never write."""
        while True:
            await asyncio.sleep(_WATCH_EVERY)
            end = (await self.log.held_offsets(self.topics.weights))[0].stop
            if end > self.ledger.next_offset + 1:  # the marker that ends a transaction has an offset too
                # A ledger of its own is read, or a commit that is under way would be applied twice.
                self._yield_if_taken(await Ledger.read(self.log, self.topics, history=False))

    async def announce(self, version: Version) -> None:
        await self.commit(RunOpened(**self._terms._asdict(), version=version, learner=self._id, gate=self.gate))
        self._is_announced = True

    async def commit(self, event: LedgerEvent, along: Sequence[Message] | None = None) -> None:
        """With `along`, those are written in the same transaction, and it returns only once all of it can be read."""
        key = SNAPSHOT_KEY if isinstance(event, RunSnapshot) else None
        messages = [Message(self.ledger.topic, LEDGER.encode(event), key, 0), *(along or ())]
        offsets = await self.writer.write(messages)
        self.ledger.apply(event)
        self.ledger.next_offset = offsets[0] + 1
        if along is not None:
            await self._until_readable(messages, offsets)

    async def _until_readable(self, messages: Sequence[Message], offsets: Sequence[int]) -> None:
        """Kafka acknowledges a commit first, and then lets readers have it, one partition after another."""
        for topic in dict.fromkeys(message.topic for message in messages):
            awaited = {m.partition or 0: at for m, at in zip(messages, offsets, strict=True) if m.topic == topic}
            async with self.log.reader(topic, awaited) as reader:
                unseen = set(awaited)
                while unseen:
                    unseen -= {record.partition for record in await reader.poll(1.0)}

    async def _yield_to_a_successor(self) -> None:
        await self.ledger.read_on(self.log)
        self._yield_if_taken(self.ledger)

    def _yield_if_taken(self, ledger: Ledger) -> None:
        if (opened := ledger.opened) is None:
            return
        if opened.run_id != self._terms.run_id or (self._is_announced and opened.learner != self._id):
            raise FencedError
