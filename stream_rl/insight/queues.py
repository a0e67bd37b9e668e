"""Where a run's work is, read from the log without joining it. `status` and the learner's metrics both show this."""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import Log, Reader, read_all
from stream_rl.broker.offsets import Offsets
from stream_rl.config import Config
from stream_rl.errors import TaskError
from stream_rl.stream.events import DEAD_LETTERS, READY, Position, Round
from stream_rl.stream.inbox import Inbox
from stream_rl.stream.ledger import Ledger, LedgerFollower
from stream_rl.stream.topics import Topics


class Queues(NamedTuple):
    tasks_waiting: int
    """Inbox records after the last admitted one, less dead letters. A repeated task counts until it is passed."""
    open: Counter[Round]
    """Groups that are admitted, and not yet in the ledger."""
    unsampled: Counter[Round]
    """The open groups that no worker has committed."""
    dead_letters: int
    workers: int


class Pipeline:
    def __init__(
        self, topics: Topics, follower: LedgerFollower, readers: Mapping[str, Reader], offsets: Offsets
    ) -> None:
        self._topics = topics
        self._readers = readers
        self.offsets = offsets
        self._follower = follower
        self.ledger = follower.ledger
        self.admitted = 0
        self._open: dict[Position, Round] = {}
        self._admitted_up_to: dict[int, int] = {}
        self._dead_letters = 0
        self._dead_in_inbox: set[Position] = set()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, config: Config, log: KafkaLog) -> AsyncIterator["Pipeline"]:
        topics = Topics(config.run.name)
        async with contextlib.AsyncExitStack() as stack:
            follower = await stack.enter_async_context(Ledger(topics.weights).following(log))
            names = (topics.ready, topics.dead_letters)
            readers = {name: await stack.enter_async_context(log.reader(name)) for name in names}
            yield cls(topics, follower, readers, await stack.enter_async_context(log.offsets()))

    async def refresh(self) -> Queues:
        """Read on to the present."""
        topics = self._topics
        await self._follower.catch_up()
        await self._read_groups()
        await self._read_dead_letters()
        ends, passed = await self.offsets.ends(topics.tasks), self._admitted_up_to
        self._dead_in_inbox = {at for at in self._dead_in_inbox if at.offset >= passed.get(at.partition, 0)}
        waiting = sum(end - passed.get(partition, 0) for partition, end in ends.items()) - len(self._dead_in_inbox)
        committed = await self.offsets.committed(topics.worker_group, topics.ready)
        unsampled = Counter(round for at, round in self._open.items() if at.offset >= committed.get(at.partition, 0))
        workers = await self.offsets.members(topics.worker_group)
        return Queues(waiting, Counter(self._open.values()), unsampled, self._dead_letters, workers)

    async def _read_groups(self) -> None:
        self._open = {at: round for at, round in self._open.items() if self.ledger.awaits(round)}
        async for records in self._readers[self._topics.ready].drain():
            for record, group in READY.decode_all(self._topics.ready, records):
                if (origin := group.origin) is not None:
                    self.admitted += 1
                    before = self._admitted_up_to.get(origin.partition, 0)
                    self._admitted_up_to[origin.partition] = max(before, origin.offset + 1)
                if self.ledger.awaits(group.round):
                    self._open[Position(record.partition, record.offset)] = group.round

    async def _read_dead_letters(self) -> None:
        async for records in self._readers[self._topics.dead_letters].drain():
            for _, letter in DEAD_LETTERS.decode_all(self._topics.dead_letters, records):
                self._dead_letters += 1
                if letter.topic == self._topics.tasks:
                    self._dead_in_inbox.add(Position(letter.partition, letter.offset))


async def read_inbox(log: Log, topics: Topics) -> Inbox:
    """Every distinct task that was published."""
    inbox = Inbox()
    async for records in read_all(log, topics.tasks):
        for record in records:
            try:
                inbox.accept(record)
            except TaskError:
                continue  # a dead letter
    return inbox
