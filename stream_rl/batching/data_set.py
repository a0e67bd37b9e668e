"""Which of the run's own tasks are still to be published, and in what order. It does no I/O.

A task's key is its source's digest, the epoch and the row. The epochs go into the inbox in order, so the newest epoch
and one bit for each of its rows tell all that has been admitted, however long the run is. Each source has epochs of
its own, and the sources take turns by their weights.
"""

import heapq
import itertools
import re
from collections.abc import Iterator, Sequence

from stream_rl.batching import curriculum
from stream_rl.data.sources import TrainingTasks
from stream_rl.stream import producer
from stream_rl.stream.examples import Outcome
from stream_rl.stream.source_states import DataSetProgress


class DataSet:
    """The tasks of one source."""

    def __init__(self, source: TrainingTasks, seed: int, saved: Sequence[DataSetProgress]) -> None:
        self.weight = source.weight
        self._tasks = tasks = source.tasks
        self._seed = seed
        self._digest = producer.digest_of(tasks)
        self._key = re.compile(rf"{self._digest}-([0-9]{{1,9}})-([0-9]{{1,12}})")
        new = DataSetProgress(self._digest, 0, bytes(len(tasks) // 8 + 1))
        progress = next((one for one in saved if one.digest == self._digest), new)
        self._epoch, self._admitted = progress.epoch, bytearray(progress.rows)
        self._turns = bytearray(progress.turns or [curriculum.NEW] * len(tasks)) if source.curriculum else None

    @property
    def progress(self) -> DataSetProgress:
        return DataSetProgress(self._digest, self._epoch, bytes(self._admitted), bytes(self._turns or b""))

    def admitted(self, task_id: str) -> None:
        if place := self._place_of(task_id):
            epoch, row = place
            if epoch > self._epoch:
                self._epoch, self._admitted = epoch, bytearray(len(self._admitted))
            if epoch == self._epoch:
                self._admitted[row // 8] |= 1 << row % 8

    def settled(self, outcome: Outcome) -> None:
        if self._turns and (place := self._place_of(outcome.id)):
            self._turns[place[1]] = curriculum.turns_after(outcome, self._turns[place[1]])

    def remaining(self) -> Iterator[tuple[bytes, bytes]]:
        """Keys and tasks, without end. Each is decided on only when it is asked for."""
        for key, task in producer.keyed(self._tasks, self._seed, self._epoch):
            epoch, row = map(int, key.split(b"-")[1:])
            is_new = epoch > self._epoch or (epoch == self._epoch and not self._admitted[row // 8] >> row % 8 & 1)
            if is_new and (not self._turns or curriculum.takes_part(row, epoch, self._turns[row])):
                yield key, task

    def _place_of(self, task_id: str) -> tuple[int, int] | None:
        key = self._key.fullmatch(task_id)
        return (int(key[1]), int(key[2])) if key and int(key[2]) < len(self._tasks) else None


class Mixture:
    """The tasks of all sources."""

    def __init__(self, sources: Sequence[TrainingTasks], seed: int, saved: Sequence[DataSetProgress]) -> None:
        self.data_sets = [DataSet(source, seed, saved) for source in sources]

    @property
    def progress(self) -> list[DataSetProgress]:
        return [data_set.progress for data_set in self.data_sets]

    def admitted(self, task_id: str) -> None:
        for data_set in self.data_sets:
            data_set.admitted(task_id)

    def settled(self, outcomes: Sequence[Outcome]) -> None:
        for data_set, outcome in itertools.product(self.data_sets, outcomes):
            data_set.settled(outcome)

    def remaining(self, skip: int = 0) -> Iterator[tuple[bytes, bytes]]:
        """Keys and tasks. `skip` stands in for the progress that an in-memory log has forgotten.

        A source's n-th task is due at (n + ½) / weight, so every stretch of the order has the weights' proportions.
        """
        streams = [data_set.remaining() for data_set in self.data_sets]
        turns = [
            zip(itertools.count(0.5 / data_set.weight, 1 / data_set.weight), itertools.repeat(index))
            for index, data_set in enumerate(self.data_sets)
        ]
        return itertools.islice((next(streams[index]) for _, index in heapq.merge(*turns)), skip, None)
