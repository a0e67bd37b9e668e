"""Where a run's work is, read from the log without joining it. `status` and the learner's metrics both show this."""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from typing import NamedTuple

from msgspec.structs import replace

from stream_rl.batching.dead_letters import refused_as_held_out
from stream_rl.broker.kafka import KafkaLog
from stream_rl.broker.log import Log, Reader, read_all
from stream_rl.broker.offsets import Offsets
from stream_rl.runtime.errors import TaskError
from stream_rl.stream.events import DEAD_LETTERS, READY, Group, Position, Round
from stream_rl.stream.inbox import Inbox
from stream_rl.stream.ledger import Ledger, LedgerFollower, groups_settled_by
from stream_rl.stream.source_states import TasksState
from stream_rl.stream.topics import Topics


class Queues(NamedTuple):
    tasks_waiting: int
    """Inbox records after the last admitted one, less dead letters. A repeated task counts until it is passed."""
    open: Counter[Round]
    """Groups that are admitted and not yet in the ledger, by the round that will probably take them."""
    unsampled: Counter[Round]
    """The open groups that no worker has committed."""
    dead_letters: int
    workers: int


class Pipeline:
    """It begins at the newest snapshot, so neither its time nor its memory grows with the run."""

    def __init__(
        self, topics: Topics, batch_size: int, follower: LedgerFollower, ready: Reader, dead: Reader, offsets: Offsets
    ) -> None:
        self._batch_size = batch_size
        self._topics = topics
        self._follower, self._ready, self._dead = follower, ready, dead
        self.ledger = follower.ledger
        self.offsets = offsets
        self.start = self.ledger.tasks_at_snapshot
        self.admitted = 0
        """How many tasks have been admitted since `start`."""
        self._open: dict[Position, Group] = {}
        self._settled: set[str] = set()
        self._admitted_up_to = dict(self.start.inbox_from)
        self._dead_letters = self.ledger.dead_letters_at_snapshot.count
        self._dead_in_inbox: set[Position] = set()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, log: KafkaLog, topics: Topics, batch_size: int) -> AsyncIterator["Pipeline"]:
        async with Ledger(topics.weights, history=False).following(log) as follower:
            start, letters = follower.ledger.tasks_at_snapshot, follower.ledger.dead_letters_at_snapshot
            async with (
                log.reader(topics.ready, start.ready_from or None, skip_deleted=True) as ready,
                log.reader(topics.dead_letters, letters.until or None, skip_deleted=True) as dead,
                log.offsets() as offsets,
            ):
                yield cls(topics, batch_size, follower, ready, dead, offsets)

    async def refresh(self) -> Queues:
        """Read on to the present."""
        topics = self._topics
        await self._follower.catch_up(lambda event: self._settled.update(groups_settled_by(event)))
        await self._read_groups()
        await self._read_dead_letters()
        held, passed = await self.offsets.held(topics.tasks), self._admitted_up_to
        self._dead_in_inbox = {at for at in self._dead_in_inbox if at.offset >= passed.get(at.partition, 0)}
        waiting = sum(span.stop - max(span.start, passed.get(partition, 0)) for partition, span in held.items())
        committed = await self.offsets.committed(topics.worker_group, topics.ready)
        unsampled = {at for at in self._open if at.offset >= committed.get(at.partition, 0)}
        rounds = self._likely_rounds(unsampled)
        return Queues(
            max(0, waiting - len(self._dead_in_inbox)),
            Counter(rounds.values()),
            Counter(rounds[at] for at in unsampled),
            self._dead_letters,
            await self.offsets.members(topics.worker_group),
        )

    def _likely_rounds(self, unsampled: set[Position]) -> dict[Position, Round]:
        """The next update takes the groups that are due and then those that are sampled, once they fill a batch."""
        version, groups = self.ledger.latest.number if self.ledger.latest else 0, self._open
        training = [at for at, group in groups.items() if not group.round.validation]
        training.sort(key=lambda at: (groups[at].due > version, at in unsampled, groups[at].order))
        is_waiting_for_tasks = len(training) < self._batch_size and unsampled.isdisjoint(training)
        likely = {at: Round(version + is_waiting_for_tasks + n // self._batch_size) for n, at in enumerate(training)}
        return {at: likely.get(at, group.round) for at, group in groups.items()}

    async def _read_groups(self) -> None:
        was_open = set(self.start.open)
        self._keep_the_open_ones()
        async for records in self._ready.drain():
            for record, group in READY.decode_all(self._topics.ready, records):
                is_new = record.offset >= self.start.ready_until.get(record.partition, 0)
                if is_new and (origin := group.origin) is not None:
                    self.admitted += 1
                    before = self._admitted_up_to.get(origin.partition, 0)
                    self._admitted_up_to[origin.partition] = max(before, origin.offset + 1)
                if is_new or group.id in was_open:
                    self._open[Position(record.partition, record.offset)] = replace(group, task=b"")
            self._keep_the_open_ones()
        self._settled.clear()  # a group is admitted before it is settled, so none of these is still to come

    def _keep_the_open_ones(self) -> None:
        self._open = {at: g for at, g in self._open.items() if g.id not in self._settled and self.ledger.may_await(g)}

    async def _read_dead_letters(self) -> None:
        async for records in self._dead.drain():
            for _, letter in DEAD_LETTERS.decode_all(self._topics.dead_letters, records):
                self._dead_letters += 1
                if letter.topic == self._topics.tasks:
                    self._dead_in_inbox.add(Position(letter.partition, letter.offset))


async def read_inbox(log: Log, topics: Topics, start: TasksState) -> tuple[Inbox, int]:
    """The ids that the learner knows or will know, and how many distinct tasks have been published since `start`."""
    inbox, count = Inbox(start.recent_ids), 0
    offsets = dict.fromkeys(await log.held_offsets(topics.tasks), 0) | start.inbox_from
    refused = await refused_as_held_out(log, topics.dead_letters)
    async for records in read_all(log, topics.tasks, offsets, skip_deleted=True):
        for record in (record for record in records if Position(record.partition, record.offset) not in refused):
            with contextlib.suppress(TaskError):  # a dead letter
                count += inbox.accept(record) is not None
    return inbox, count


async def known_ids(log: Log, topics: Topics) -> Inbox:
    inbox, _ = await read_inbox(log, topics, (await Ledger.read(log, topics, history=False)).tasks_at_snapshot)
    return inbox
