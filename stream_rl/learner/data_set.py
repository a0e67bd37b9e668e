"""Which tasks of `data.train` are still to be published. It does no I/O.

A task's key is the data's digest, the epoch and the row. The epochs go into the inbox in order, so the newest epoch
and one bit for each of its rows tell all that has been admitted, however long the run is.
"""

import itertools
import re
from collections.abc import Iterator, Sequence

from stream_rl.stream import producer
from stream_rl.stream.ledger_events import DataSetProgress


class DataSet:
    def __init__(self, tasks: Sequence[bytes], seed: int, progress: DataSetProgress | None) -> None:
        self.tasks = tasks
        self._seed = seed
        self._digest = producer.digest_of(tasks)
        self._key = re.compile(rf"{self._digest}-([0-9]{{1,9}})-([0-9]{{1,12}})")
        self._epoch, self._admitted = 0, bytearray(len(tasks) // 8 + 1)
        if progress is not None and progress.digest == self._digest:
            self._epoch, self._admitted = progress.epoch, bytearray(progress.rows)

    @property
    def progress(self) -> DataSetProgress:
        return DataSetProgress(self._digest, self._epoch, bytes(self._admitted))

    def admitted(self, task_id: str) -> None:
        if key := self._key.fullmatch(task_id):
            epoch, row = map(int, key.groups())
            if epoch > self._epoch:
                self._epoch, self._admitted = epoch, bytearray(len(self._admitted))
            if epoch == self._epoch and row < len(self.tasks):
                self._admitted[row // 8] |= 1 << row % 8

    def remaining(self, skip: int = 0) -> Iterator[tuple[bytes, bytes]]:
        """Keys and tasks, without end. `skip` stands in for the progress that an in-memory log has forgotten."""
        if not self.tasks:
            return
        for key, task in itertools.islice(producer.keyed(self.tasks, self._seed, self._epoch), skip, None):
            epoch, row = map(int, key.split(b"-")[1:])
            if epoch > self._epoch or (epoch == self._epoch and not self._admitted[row // 8] >> row % 8 & 1):
                yield key, task
