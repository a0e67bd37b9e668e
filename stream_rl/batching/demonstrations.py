"""Decides which demonstrations are admitted next. It does no I/O.

They go before any task that is not admitted yet, in an order that the seed fixes. So one count says how far a file has
come: those with an outcome, and those that are open. The count is kept by the file's digest, so a file that a resumed
run is given for the first time begins at its start.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from stream_rl.config.learning import TrainConfig
from stream_rl.stream import producer
from stream_rl.stream.inbox import Task
from stream_rl.stream.source_states import ANY_FILE


class Demonstrations:
    def __init__(
        self, conversations: Sequence[bytes], train: TrainConfig, seed: int, settled: Mapping[str, int]
    ) -> None:
        """`settled` is what the attribute of that name was at the last snapshot."""
        self._conversations = conversations
        self._seed = seed
        self._digest = producer.digest_of(conversations)
        size, wanted = train.groups_per_update, train.demonstration_updates
        self._total = size * (-(-len(conversations) // size) if wanted is None or not conversations else wanted)
        self.settled = {self._digest if key == ANY_FILE else key: n for key, n in settled.items()}
        """For each file that the run has had, how many of its demonstrations have an outcome."""
        self._admitted = self.settled.get(self._digest, 0)

    @property
    def left(self) -> int:
        return max(0, self._total - self._admitted)

    def take(self, most: int) -> list[Task]:
        if not (count := min(most, self.left)):
            return []
        epoch, first = divmod(self._admitted, len(self._conversations))
        self._admitted += count
        keyed = itertools.islice(producer.keyed(self._conversations, self._seed, epoch), first, first + count)
        return [Task(f"demonstration-{key.decode()}", body, None, is_imitated=True) for key, body in keyed]

    def count(self, settled_ids: Iterable[str]) -> None:
        for digest in map(_digest_in, settled_ids):
            self.settled[digest] = self.settled.get(digest, 0) + 1

    def go_on_after(self, open_ids: Iterable[str]) -> None:
        """Once `count` has had those since the snapshot, give it the demonstrations that are open."""
        self._admitted = self.settled.get(self._digest, 0) + sum(_digest_in(id) == self._digest for id in open_ids)


def _digest_in(id: str) -> str:
    return id.split("-")[1]
