"""Decides which tasks form the next batch, when it is admitted, and to which partitions. It does no I/O.

Batch k is fixed when it is admitted, which is once the version reaches k - max_staleness. That version is
the oldest a worker may sample it with, and the update from version k waits for exactly these groups. So
no token can be too old, and nothing is dropped for its age.
"""

import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stream_rl.broker.log import Record
from stream_rl.config import Config
from stream_rl.episodes import Sampling
from stream_rl.stream.events import Group, Round
from stream_rl.stream.inbox import Inbox, Task

_LOOKAHEAD = 1000


class Placement(NamedTuple):
    partition: int
    group: Group


class Scheduler:
    def __init__(self, config: Config, partitions: int, first_batch: int = 0) -> None:
        self._config = config
        self.inbox = Inbox()
        self._queue: deque[Task] = deque()
        self._last_arrival = 0.0
        self._load = [0] * partitions
        self._turn = 0
        self.next_batch = first_batch
        self.inbox_offsets: dict[int, int] = {}
        """For each inbox partition, the offset after the last task that was admitted."""

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def has_room(self) -> bool:
        """A producer may publish millions of tasks; they wait in Kafka, not here."""
        return len(self._queue) < self._config.train.groups_per_update + _LOOKAHEAD

    def shortfall(self, version: int) -> int:
        """How many more tasks it takes to fill the batches that this version and the next one admit."""
        train = self._config.train
        batches = min(train.updates, version + self._config.rollout.max_staleness + 2) - self.next_batch
        return max(0, batches * train.groups_per_update - len(self._queue))

    def restore(self, placement: Placement, *, in_flight: bool) -> None:
        """Take note of a group that an earlier learner admitted."""
        group = placement.group
        self._load[placement.partition] += in_flight
        if group.origin is not None:
            self.inbox.remember(group.task_id, group.task)
            self.next_batch = max(self.next_batch, group.round.version + 1)
            partition, offset = group.origin.partition, group.origin.offset
            self.inbox_offsets[partition] = max(self.inbox_offsets.get(partition, 0), offset + 1)

    def offer(self, record: Record, now: float) -> None:
        """Queue an inbox record's task. Raise TaskError for one that cannot be used."""
        if task := self.inbox.accept(record):
            self._queue.append(task)
            self._last_arrival = now

    def finished(self, partition: int) -> None:
        self._load[partition] -= 1

    def admit(self, version: int, now: float, steps_offsets: Mapping[int, int]) -> list[Placement]:
        """The next batch, if it may start and is full or has waited long enough; else nothing."""
        rollout, train = self._config.rollout, self._config.train
        batch = self.next_batch
        if not self._queue or batch >= train.updates or batch - rollout.max_staleness > version:
            return []
        if len(self._queue) < train.groups_per_update and now - self._last_arrival < train.batch_timeout:
            return []
        tasks = [self._queue.popleft() for _ in range(min(len(self._queue), train.groups_per_update))]
        self.next_batch += 1
        sampling, oldest = Sampling(rollout.temperature), max(0, batch - rollout.max_staleness)
        return self._place(tasks, Round(batch), rollout.group_size, sampling, oldest, steps_offsets)

    def admit_validation(
        self, version: int, tasks: Sequence[Task], steps_offsets: Mapping[int, int]
    ) -> list[Placement]:
        samples, sampling = self._config.validation.samples, Sampling.for_validation(self._config)
        return self._place(tasks, Round(version, validation=True), samples, sampling, version, steps_offsets)

    def _place(
        self,
        tasks: Sequence[Task],
        round: Round,
        episodes: int,
        sampling: Sampling,
        min_version: int,
        steps_offsets: Mapping[int, int],
    ) -> list[Placement]:
        placements = []
        for slot, task in enumerate(tasks):
            partition = self._least_loaded()
            group_id = f"{'v' if round.validation else 'b'}{round.version}-{slot}"
            group = Group(
                id=group_id,
                task_id=task.id,
                task=task.body,
                origin=task.origin,
                round=round,
                round_size=len(tasks),
                slot=slot,
                episodes=episodes,
                sampling=sampling,
                seed=zlib.crc32(f"{self._config.run.seed}/{group_id}".encode()),
                min_version=min_version,
                steps_offset=steps_offsets.get(partition, 0),
            )
            placements.append(Placement(partition, group))
        return placements

    def _least_loaded(self) -> int:
        """Ties go round in turn, so that a small batch still spreads over the workers."""
        count = len(self._load)
        partition = min(range(count), key=lambda p: (self._load[p], (p - self._turn) % count))
        self._load[partition] += 1
        self._turn = partition + 1
        return partition
