"""Decides which tasks are admitted next, and to which partitions. It does no I/O.

Tasks are admitted in the order of the inbox, as many at a time as staleness.py has room for. Each becomes a group that
may be sampled with the ledger's present version or a later one, and that is due `max_staleness` versions from now. So
whichever update takes it by then trains no token that is too old.

Demonstrations go before tasks. Each is due in its own round, so those rounds are exactly the next batches.
"""

import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from stream_rl.broker.log import Record
from stream_rl.config.learning import TrainConfig
from stream_rl.config.schema import RolloutConfig
from stream_rl.episodes import Sampling
from stream_rl.stream.events import Group, Round
from stream_rl.stream.inbox import Inbox, Task
from stream_rl.stream.source_states import TasksState

_LOOKAHEAD = 1000


class Placement(NamedTuple):
    partition: int
    group: Group


class Play(NamedTuple):
    """How often each task is played, and how."""

    episodes: int
    sampling: Sampling
    samples_as_asked: bool = False
    repeat: int = 0


class Scheduler:
    def __init__(
        self,
        rollout: RolloutConfig,
        train: TrainConfig,
        seed: int,
        partitions: int,
        state: TasksState,
        now: float,
    ) -> None:
        self._rollout = rollout
        self._size = train.groups_per_update
        self._timeout = train.batch_timeout
        self._seed = seed
        self.inbox = Inbox(state.recent_ids)
        self._queue: deque[Task] = deque()
        self._last_arrival = now
        self._load = [0] * partitions
        self._turn = 0
        self.first_batch_is_gone = False
        """Whether an update has been begun. If its batch was short, a task that comes now has missed it."""
        self.next_place = state.next_place
        """The round and slot of the next group. They make its id, and need not be those that it is trained in."""
        self.inbox_offsets = dict(state.inbox_from)
        """For each inbox partition, the offset after the last task that was admitted."""

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def has_room(self) -> bool:
        """A producer may publish millions of tasks; they wait in Kafka, not here."""
        return len(self._queue) < self._size + _LOOKAHEAD

    def is_dry(self, now: float) -> bool:
        """Whether no task is left, and none has come for `train.batch_timeout`."""
        return not self._queue and now - self._last_arrival >= self._timeout

    def restore(self, placement: Placement, *, in_flight: bool) -> None:
        """Take note of a group that an earlier learner admitted."""
        group = placement.group
        self._load[placement.partition] += in_flight
        if not group.round.validation:
            self.next_place = max(self.next_place, (group.round.version, group.slot + 1))
        if group.origin is not None:
            self._passed(Task(group.task_id, group.task, group.origin))

    def offer(self, record: Record, now: float, is_held_out: Callable[[bytes], bool] | None = None) -> bool:
        """Queue an inbox record's task, or return False for a repeat. Raise TaskError for one that cannot be used."""
        if task := self.inbox.accept(record, is_held_out):
            self._queue.append(task)
            self._last_arrival = now
        return task is not None

    def finished(self, partition: int) -> None:
        self._load[partition] -= 1

    def admit(
        self, count: int, version: int, steps_offsets: Mapping[int, int], first: Sequence[Task] = ()
    ) -> list[Placement]:
        """Those to go `first`, and then queued tasks up to `count` in all."""
        tasks = list(first)
        while self._queue and len(tasks) < count:
            tasks.append(self._queue.popleft())
            self._passed(tasks[-1])
        return self.admit_tasks(tasks, version, steps_offsets)

    def admit_tasks(self, tasks: Sequence[Task], version: int, steps_offsets: Mapping[int, int]) -> list[Placement]:
        rollout, placements = self._rollout, []
        for task in tasks:
            batch, slot = self._place_at(version)
            self.next_place = batch, slot + 1
            # The first batch is the first tasks, not the quickest, so that it shows whether the run works at all.
            due = version + rollout.max_staleness if batch or self.first_batch_is_gone else 0
            play = Play(rollout.group_size, Sampling(rollout.temperature))
            partition, group = self._place(task, Round(batch), slot, self._size, play, version, steps_offsets)
            if task.is_imitated:  # a worker that reads only schema 1 would play it as a task
                group = replace(group, schema=2, is_imitated=True, episodes=1)
                due = min(due, max(batch, version + self.first_batch_is_gone))  # this version's update may have begun
            placements.append(Placement(partition, replace(group, due=due)))
        return placements

    def admit_validation(
        self, version: int, tasks: Sequence[Task], play: Play, steps_offsets: Mapping[int, int]
    ) -> list[Placement]:
        round, size = Round(version, validation=True), len(tasks)
        return [self._place(task, round, slot, size, play, version, steps_offsets) for slot, task in enumerate(tasks)]

    def _place_at(self, version: int) -> tuple[int, int]:
        """The round and slot of the next group."""
        batch, slot = self.next_place
        return max((batch + 1, 0) if slot >= self._size else (batch, slot), (version, 0))

    def _passed(self, task: Task) -> None:
        assert task.origin is not None
        partition, offset = task.origin.partition, task.origin.offset
        self.inbox_offsets[partition] = max(self.inbox_offsets.get(partition, 0), offset + 1)

    def _place(
        self, task: Task, round: Round, slot: int, size: int, play: Play, version: int, offsets: Mapping[int, int]
    ) -> Placement:
        partition = self._least_loaded()
        group_id = f"{'v' if round.validation else 'b'}{round.version}-{slot}" + f"-{play.repeat}" * bool(play.repeat)
        group = Group(
            id=group_id,
            task_id=task.id,
            task=task.body,
            origin=task.origin,
            round=round,
            round_size=size,
            slot=slot,
            episodes=play.episodes,
            sampling=play.sampling,
            seed=zlib.crc32(f"{self._seed}/{group_id}".encode()),
            min_version=version,
            steps_offset=offsets[partition],
            due=round.version,
            repeat=play.repeat,
            samples_as_asked=play.samples_as_asked,
        )
        return Placement(partition, group)

    def _least_loaded(self) -> int:
        """Ties go round in turn, so that a small batch still spreads over the workers."""
        count = len(self._load)
        partition = min(range(count), key=lambda p: (self._load[p], (p - self._turn) % count))
        self._load[partition] += 1
        self._turn = partition + 1
        return partition
