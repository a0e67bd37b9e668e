"""The learner's side of the log: tasks go out through the scheduler, and batches come in through the assembler.

Those two are state machines that do no I/O. The feed does all of it for them, and can rebuild both from the log.
"""

import asyncio
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import NoReturn

from stream_rl.broker.log import Log, Message, Reader, Record, Writer
from stream_rl.concurrency import run_all
from stream_rl.config import Config
from stream_rl.errors import TaskError
from stream_rl.escaping import one_line
from stream_rl.learner.assembler import AssembledGroup, Assembler
from stream_rl.learner.scheduler import Placement, Scheduler
from stream_rl.stream.events import DEAD_LETTERS, READY, STEPS, DeadLetter, Round, read_events
from stream_rl.stream.inbox import Task
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.topics import Topics

_TICK = 0.1
_STEPS_INTERVAL = 0.03
"""A fetch costs both ends as much as dozens of records do, so steps are left to gather for this long."""
_WARNINGS_PER_POLL = 10
logger = logging.getLogger(__name__)


class Feed:
    def __init__(self, config: Config, log: Log, writer: Writer, ledger: Ledger, partitions: dict[str, int]) -> None:
        self._log = log
        self._writer = writer
        self._ledger = ledger
        self._topics = topics = Topics(config.run.name)
        self._scheduler = Scheduler(config, partitions[topics.ready], ledger.first_version)
        self._assembler = Assembler()
        self._inbox_partitions = partitions[topics.tasks]
        self._steps_offsets = dict.fromkeys(range(partitions[topics.steps]), 0)
        self._buried: dict[tuple[str, int], int] = {}
        """For each topic and partition, the last offset that an earlier learner made a dead letter."""
        self._now = asyncio.get_running_loop().time
        self._group_completed = asyncio.Event()

    async def restore(self) -> None:
        """Rebuild the state from the log."""
        needed: dict[int, int] = {}
        async for record, group in read_events(self._log, self._topics.ready, READY):
            in_flight = self._ledger.awaits(group.round)
            self._scheduler.restore(Placement(record.partition, group), in_flight=in_flight)
            self._steps_offsets[record.partition] = group.steps_offset
            if in_flight:
                self._assembler.expect(group)
                needed.setdefault(record.partition, group.steps_offset)
        self._steps_offsets |= needed
        async for _, letter in read_events(self._log, self._topics.dead_letters, DEAD_LETTERS):
            self._buried[letter.topic, letter.partition] = letter.offset

    async def follow(self, dataset: Iterator[tuple[bytes, bytes]]) -> None:
        """Keep reading `tasks` and `steps`, also while the learner trains. `dataset` gives keys and tasks."""
        await run_all([self._follow_inbox(dataset), self._follow_steps()])

    async def take(self, round: Round) -> list[AssembledGroup]:
        while (groups := self._assembler.take(round)) is None:
            self._group_completed.clear()
            await self._group_completed.wait()
        return groups

    def progress(self, round: Round) -> str:
        """What the learner is held up by while it wants this round."""
        groups = self._assembler.groups(round)
        if not groups and round.validation:
            return "saving"
        if not groups:
            queued = f" ({self._scheduler.queued} so far)" if self._scheduler.queued else ""
            return f"waiting for tasks on {self._topics.tasks}{queued}"
        if not any(group.started and not group.complete for group in groups):
            return "waiting for a worker"
        done = sum(group.complete for group in groups)
        return f"{'validating' if round.validation else 'sampling'}: {done} of {len(groups)} groups done"

    def is_admitted(self, round: Round) -> bool:
        return bool(self._assembler.groups(round))

    async def admit(self) -> None:
        """Admit every batch that the ledger's version allows."""
        while batch := self._scheduler.admit(self._ledger.version.number, self._now(), self._steps_offsets):
            await self._send(batch)

    async def admit_validation(self, version: int, tasks: Sequence[bytes]) -> None:
        held_out = [Task(f"val-{index}", task, None) for index, task in enumerate(tasks)]
        await self._send(self._scheduler.admit_validation(version, held_out, self._steps_offsets))

    async def _send(self, placements: list[Placement]) -> None:
        for _, group in placements:
            self._assembler.expect(group)
        await self._writer.write(
            [Message(self._topics.ready, READY.encode(g), g.id.encode(), partition) for partition, g in placements]
        )

    async def _follow_inbox(self, dataset: Iterator[tuple[bytes, bytes]]) -> NoReturn:
        """The data set goes into the inbox only as needed, so other tasks and a changed data.train get their turn."""
        topic, scheduler = self._topics.tasks, self._scheduler
        unseen = (Message(topic, task, key) for key, task in dataset if key.decode() not in scheduler.inbox)
        start = dict.fromkeys(range(self._inbox_partitions), 0) | scheduler.inbox_offsets
        async with self._log.reader(topic, start) as reader, self._log.writer() as producer:
            await self._read_inbox(reader)
            while True:
                if messages := list(itertools.islice(unseen, scheduler.shortfall(self._ledger.version.number))):
                    await producer.write(messages)
                    await self._read_inbox(reader)
                await self.admit()
                if scheduler.has_room:
                    await self._offer(await reader.poll(_TICK))
                else:
                    await asyncio.sleep(_TICK)

    async def _read_inbox(self, reader: Reader) -> None:
        """Up to its present end, or until the scheduler has all it can use."""
        async for records in reader.drain():
            await self._offer(records)
            if not self._scheduler.has_room and not self._scheduler.shortfall(self._ledger.version.number):
                return

    async def _offer(self, records: list[Record]) -> None:
        refused = []
        for record in records:
            try:
                self._scheduler.offer(record, self._now())
            except TaskError as error:
                refused.append((record, str(error)))
        await self._bury(self._topics.tasks, refused)

    async def _follow_steps(self) -> NoReturn:
        async with self._log.reader(self._topics.steps, self._steps_offsets) as reader:
            while True:
                refused, next_poll = [], self._now() + _STEPS_INTERVAL
                for record in await reader.poll(1.0):
                    self._steps_offsets[record.partition] = record.offset + 1
                    try:
                        event = STEPS.decode(record.value)
                    except ValueError as error:
                        refused.append((record, str(error)))
                        continue
                    if self._assembler.add(event):
                        self._scheduler.finished(record.partition)
                        self._group_completed.set()
                await self._bury(self._topics.steps, refused)
                await asyncio.sleep(next_poll - self._now())

    async def _bury(self, topic: str, refused: list[tuple[Record, str]]) -> None:
        """Write dead letters, but not those that an earlier learner wrote."""
        letters = [
            DeadLetter.of(topic, record, reason)
            for record, reason in refused
            if record.offset > self._buried.get((topic, record.partition), -1)
        ]
        if letters:
            await self._writer.write([Message(self._topics.dead_letters, DEAD_LETTERS.encode(one)) for one in letters])
        for letter in letters[:_WARNINGS_PER_POLL]:
            logger.warning(
                "Record %d:%d of %s is a dead letter: %s.",
                letter.partition,
                letter.offset,
                topic,
                one_line(letter.reason),
            )
        if len(letters) > _WARNINGS_PER_POLL:
            logger.warning("%d more are in %s.", len(letters) - _WARNINGS_PER_POLL, self._topics.dead_letters)
