"""Does logged updates again: after a crash, for a retraction, and in a replay."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, NamedTuple

from stream_rl.batching.fetch import EncodeCorrection, fetch_examples, read_versions
from stream_rl.batching.retraction.void import Void
from stream_rl.broker.log import Log
from stream_rl.learner.backend import Backend
from stream_rl.stream.examples import Example
from stream_rl.stream.ledger_events import Updated
from stream_rl.stream.topics import Topics
from stream_rl.update.hyperparameters import Hyperparameters
from stream_rl.update.updater import UpdateResult


class Redone(NamedTuple):
    update: Updated
    """It lacks what is void."""
    examples: list[Example]
    result: UpdateResult


class Retrainer:
    def __init__(
        self,
        log: Log,
        topics: Topics,
        backend: Backend,
        encode_correction: EncodeCorrection,
        hyperparameters: Callable[[dict[str, Any]], Hyperparameters],
    ) -> None:
        """`hyperparameters` makes them of an update's record."""
        self._log = log
        self._topics = topics
        self._backend = backend
        self._encode_correction = encode_correction
        self._hyperparameters = hyperparameters

    async def redo(self, numbers: Sequence[int], void: Void, as_version: int = 0) -> AsyncGenerator[Redone, None]:
        """Train the weights in memory on these updates, without what is void, and yield after each.

        The weights then count as the update's own version, or `as_version` if the updates lead to another.
        """
        events = await read_versions(self._log, self._topics, numbers)
        updates = [void.leave_out_of(event) for event in events if isinstance(event, Updated)]
        batches = fetch_examples(self._log, self._topics, updates, self._encode_correction)
        async with contextlib.aclosing(batches):
            async for update, examples in batches:
                hyper = self._hyperparameters(update.hyperparameters)
                result = await self._backend.update(examples, hyper, as_version or update.version.number, update)
                yield Redone(update, examples, result)
