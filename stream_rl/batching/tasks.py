"""The source whose examples workers write: tasks, and the demonstrations that come before them.

Both go out as groups through the scheduler, and come back through the assembler. Those and `OpenGroups` are state
machines that do no I/O. This does all of it for them. It can describe their state for a snapshot, and rebuild that from
a snapshot and the records after it. The groups of a validation take the same way.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NoReturn

from stream_rl.batching.assembler import AssembledGroup, Assembler, progress_of
from stream_rl.batching.batcher import Batch, Readiness
from stream_rl.batching.data_set import Mixture
from stream_rl.batching.dead_letters import DeadLetterWriter
from stream_rl.batching.demonstrations import Demonstrations
from stream_rl.batching.scheduler import Placement, Play, Scheduler
from stream_rl.batching.staleness import OpenGroups
from stream_rl.broker.log import Message, OutageError, Reader, Record
from stream_rl.config.learning import TrainConfig
from stream_rl.config.schema import RolloutConfig
from stream_rl.data.sources import RunData
from stream_rl.runtime.concurrency import run_beside
from stream_rl.runtime.errors import TaskError
from stream_rl.stream.events import READY, STEPS, Position, read_events
from stream_rl.stream.examples import Example
from stream_rl.stream.inbox import Task
from stream_rl.stream.leadership import Leadership
from stream_rl.stream.ledger import events_since_the_snapshot, groups_settled_by
from stream_rl.stream.ledger_events import Updated
from stream_rl.stream.source_states import ANY_FILE, TasksState

_TICK = 0.1
_STEPS_INTERVAL = 0.01
"""A fetch costs both ends as much as dozens of records do, so steps are left to gather for this long."""
logger = logging.getLogger(__name__)


class TaskSource:
    def __init__(
        self,
        leader: Leadership,
        dead_letters: DeadLetterWriter,
        rollout: RolloutConfig,
        train: TrainConfig,
        seed: int,
        partitions: dict[str, int],
        data: RunData,
        forgotten: int = 0,
    ) -> None:
        """`forgotten` is how many demonstrations were trained before an in-memory log began."""
        self._log, self._writer, self._ledger = leader.log, leader.writer, leader.ledger
        self._topics = topics = leader.topics
        self._dead_letters = dead_letters
        self._size = train.groups_per_update
        self._now = now = asyncio.get_running_loop().time
        self._state = state = leader.ledger.tasks_at_snapshot
        self._scheduler = Scheduler(rollout, train, seed, partitions[topics.ready], state, now())
        settled = state.demonstrations or ({ANY_FILE: forgotten} if forgotten else {})
        self._demonstrations = Demonstrations(data.demonstrations, train, seed, settled)
        self._assembler = Assembler()
        self._open = OpenGroups(train, rollout.max_staleness, now())
        self.validating: list[AssembledGroup] = []
        """The groups of the validation that is under way, until the ledger has its score."""
        self._own_tasks = Mixture(data.train, seed, state.data_sets)
        self._is_held_out = data.is_held_out
        self._inbox_partitions = partitions[topics.tasks]
        self._ready_ends = dict.fromkeys(range(partitions[topics.ready]), 0) | state.ready_until
        self._steps_offsets = dict.fromkeys(range(partitions[topics.steps]), 0) | state.steps_from
        self._admitting = asyncio.Lock()
        self._group_completed = asyncio.Event()
        self._has_seen_a_repeat = False

    async def restore(self) -> bool:
        """Rebuild the state from the log. Return False if steps that an open group needs have been deleted."""
        state, settled = self._state, set[str]()
        async for event in events_since_the_snapshot(self._log, self._ledger):
            settled.update(groups_settled_by(event))
            if isinstance(event, Updated):
                self._count(event)
        missing, needed, admitted = set(state.open), dict[int, int](), []
        start = self._ready_ends | state.ready_from
        async for record, group in read_events(self._log, self._topics.ready, READY, start, skip_deleted=True):
            is_new = record.offset >= state.ready_until.get(record.partition, 0)
            is_open = (is_new or group.id in missing) and group.id not in settled and self._ledger.may_await(group)
            missing.discard(group.id)
            self._scheduler.restore(Placement(record.partition, group), in_flight=is_open)
            self._ready_ends[record.partition] = max(self._ready_ends[record.partition], record.offset + 1)
            self._steps_offsets[record.partition] = max(self._steps_offsets[record.partition], group.steps_offset)
            if is_new and group.origin is not None:
                admitted.append((group.round.version, group.slot, self._scheduler.inbox.entry_of(group)))
                self._own_tasks.admitted(group.task_id)
            if is_open:
                self._expect(Placement(record.partition, group)).position = Position(record.partition, record.offset)
                needed[record.partition] = min(group.steps_offset, needed.get(record.partition, group.steps_offset))
        self._scheduler.inbox.remember(entry for *_, entry in sorted(admitted))
        self._demonstrations.go_on_after(one.group.task_id for one in self._open.all if one.group.is_imitated)
        self.validating.sort(key=lambda assembled: assembled.group.slot)
        if lost := missing - settled:
            logger.warning("%d admitted tasks were deleted from %s, and are lost.", len(lost), self._topics.ready)
        first = {number: held.start for number, held in (await self._log.held_offsets(self._topics.steps)).items()}
        self._steps_offsets = {p: max(first[p], at) for p, at in (self._steps_offsets | needed).items()}
        return all(first[partition] <= offset for partition, offset in needed.items())

    @contextlib.asynccontextmanager
    async def standing_still(self) -> AsyncIterator[TasksState]:
        """The state for a snapshot. Nothing is admitted until the block ends."""
        async with self._admitting:
            ready, steps = dict(self._ready_ends), dict(self._steps_offsets)
            for assembled in (still_open := [*self._open.all, *self.validating]):
                if (at := assembled.position) is None:
                    raise OutageError("An admission was not written.")
                ready[at.partition] = min(ready[at.partition], at.offset)
                steps[at.partition] = min(steps[at.partition], assembled.group.steps_offset)
            yield TasksState(
                open=[assembled.group.id for assembled in still_open],
                ready_from=ready,
                ready_until=dict(self._ready_ends),
                steps_from=steps,
                inbox_from=dict(self._scheduler.inbox_offsets),
                next_place=self._scheduler.next_place,
                recent_ids=self._scheduler.inbox.pack(leaving_out=self._scheduler.queued),
                data_sets=self._own_tasks.progress,
                demonstrations=dict(self._demonstrations.settled),
            )

    async def follow(self, on_change: Callable[[], None]) -> NoReturn:
        await run_beside(self._follow_inbox(on_change), self._follow_steps(on_change))

    def readiness(self, version: int) -> Readiness:
        """Another source's examples wait for the tasks that are there, and not for more to come."""
        if (batch := self._next_batch(version)) is None:
            return Readiness.BUSY
        is_worth_an_update = len(batch) >= self._size or (batch and self._scheduler.is_dry(self._now()))
        return Readiness.READY if is_worth_an_update else Readiness.WILLING

    def waits_for(self) -> str:
        groups = self._open.untaken
        if not all(assembled.complete for assembled in groups):
            return progress_of("sampling", groups, min(self._size, len(groups)))
        have = len(groups) + self._scheduler.queued
        return f"waiting for tasks on {self._topics.tasks} ({have} so far)" if have else ""

    async def take(self, version: int) -> Batch:
        groups = self._next_batch(version)
        assert groups is not None
        self._open.take(version, groups, self._now())
        self._scheduler.first_batch_is_gone = True
        return Batch([assembled.example() for assembled in groups])

    async def committed(self, update: Updated) -> None:
        self._count(update)
        await self._admit()

    async def admit_validation(self, version: int, tasks: Sequence[bytes], play: Play) -> None:
        held_out = [Task(f"val-{index}", task, None) for index, task in enumerate(tasks)]
        async with self._admitting:
            await self._send(self._scheduler.admit_validation(version, held_out, play, self._steps_offsets))

    async def finish_validation(self) -> list[Example]:
        while not all(assembled.complete for assembled in self.validating):
            self._group_completed.clear()
            await self._group_completed.wait()
        return [assembled.example() for assembled in self.validating]

    def readmissions(self, version: int) -> tuple[list[str], list[Message]]:
        """The open groups' ids, and their tasks as new groups at this version. Writing those outdates this source."""
        groups = [assembled.group for assembled in self._open.all]
        tasks = [Task(group.task_id, group.task, group.origin, group.is_imitated) for group in groups]
        placements = self._scheduler.admit_tasks(tasks, version, self._steps_offsets)
        return [group.id for group in groups], self._messages(placements)

    def _count(self, update: Updated) -> None:
        self._own_tasks.settled([outcome for outcome in update.examples if outcome.source == "tasks"])
        self._demonstrations.count(outcome.id for outcome in update.examples if outcome.source == "demonstrations")

    def _next_batch(self, version: int) -> list[AssembledGroup] | None:
        has_more = self._own_tasks.data_sets or self._scheduler.queued or self._demonstrations.left
        return self._open.next_batch(version, no_more_tasks=not has_more)

    async def _admit(self) -> None:
        """Admit as many tasks as there is room for at the ledger's version."""
        async with self._admitting:
            self._open.committed(version := self._ledger.version.number)
            room = self._open.room(version, self._now())
            await self._send(self._scheduler.admit(room, version, self._steps_offsets, self._demonstrations.take(room)))

    def _expect(self, placement: Placement) -> AssembledGroup:
        assembled = self._assembler.expect(placement.group)
        (self.validating.append if placement.group.round.validation else self._open.add)(assembled)
        return assembled

    def _messages(self, placements: list[Placement]) -> list[Message]:
        return [Message(self._topics.ready, READY.encode(g), g.id.encode(), partition) for partition, g in placements]

    async def _send(self, placements: list[Placement]) -> None:
        if not placements:
            return
        expected = [self._expect(placement) for placement in placements]
        offsets = await self._writer.write(self._messages(placements))
        for (partition, group), assembled, offset in zip(placements, expected, offsets, strict=True):
            assembled.position, self._ready_ends[partition] = Position(partition, offset), offset + 1
            self._own_tasks.admitted(group.task_id)

    async def _follow_inbox(self, on_change: Callable[[], None]) -> NoReturn:
        """The data set goes into the inbox only as needed, so other tasks and a changed data.train get their turn."""
        topic, scheduler = self._topics.tasks, self._scheduler
        remaining = self._own_tasks.remaining(
            skip=0 if self._state.data_sets else self._ledger.first_version * self._size
        )
        unseen = (Message(topic, task, key) for key, task in remaining if key.decode() not in scheduler.inbox)
        start = dict.fromkeys(range(self._inbox_partitions), 0) | scheduler.inbox_offsets
        if expired := sum(max(0, held.start - start[p]) for p, held in (await self._log.held_offsets(topic)).items()):
            logger.warning("Up to %d records were deleted from %s before they were admitted.", expired, topic)
        async with self._log.reader(topic, start, skip_deleted=True) as reader, self._log.writer() as producer:
            await self._read_inbox(reader)
            while True:
                if messages := list(itertools.islice(unseen, self._shortfall())):
                    await producer.write(messages)
                    await self._read_inbox(reader)
                await self._admit()
                on_change()  # time has passed, which may close a short batch
                if scheduler.has_room:
                    await self._offer(await reader.poll(_TICK))
                else:
                    await asyncio.sleep(_TICK)

    def _shortfall(self) -> int:
        """How many more tasks it takes to fill the present room, and that which the next update will make."""
        version = self._ledger.version.number
        wanted = self._open.room(version, self._now()) + self._size
        at_hand = self._scheduler.queued + self._demonstrations.left
        return int(max(0, min(wanted, self._open.room_in_the_run(version)) - at_hand))

    async def _read_inbox(self, reader: Reader) -> None:
        """Up to its present end, or until the scheduler has all it can use."""
        async for records in reader.drain():
            await self._offer(records)
            if not self._scheduler.has_room and not self._shortfall():
                return

    async def _offer(self, records: list[Record]) -> None:
        refused = []
        for record in records:
            try:
                if not self._scheduler.offer(record, self._now(), self._is_held_out) and not self._has_seen_a_repeat:
                    self._has_seen_a_repeat = True
                    logger.warning(
                        "Record %d:%d of %s repeats the key of an earlier task, so it is passed over, as all repeats "
                        "are. `stream-rl retry` publishes failed tasks again.",
                        *(record.partition, record.offset, self._topics.tasks),
                    )
            except TaskError as error:
                refused.append((record, str(error)))
        await self._dead_letters.write(self._topics.tasks, refused)

    async def _follow_steps(self, on_change: Callable[[], None]) -> NoReturn:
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
                    if completed := self._assembler.add(event):
                        self._scheduler.finished(record.partition)
                        self._open.completed(completed)
                        self._group_completed.set()
                        on_change()
                await self._dead_letters.write(self._topics.steps, refused)
                await asyncio.sleep(next_poll - self._now())
