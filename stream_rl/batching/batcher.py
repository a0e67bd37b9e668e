"""Mixes the examples of a run's sources into batches.

An update begins once one source has enough for it, and no source needs it to wait. It then takes what each source has.
So live episodes ride along with a batch of tasks, and form batches of their own while there are no tasks. Neither
waits for more of the other to come.
"""

import asyncio
import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, Protocol

from stream_rl.runtime.concurrency import run_all
from stream_rl.stream.examples import Example
from stream_rl.stream.ledger_events import Updated
from stream_rl.stream.traffic_state import TrafficProgress


class Readiness(enum.Enum):
    """Where a source stands towards the next update."""

    READY = enum.auto()
    """It has enough for an update of its own."""
    WILLING = enum.auto()
    """It would give what it has, if anything, to an update that another source is ready for."""
    BUSY = enum.auto()
    """The update must wait for examples that are under way."""


class Batch(NamedTuple):
    """What an update takes, or one source's part of that."""

    examples: list[Example]
    traffic: TrafficProgress | None = None
    """How far it goes through the live traffic. The ledger records that with the examples' outcomes."""
    fullness: float = 1.0
    """Below 1, it has only this share of the live episodes that an update should have, and nothing else."""


class Source(Protocol):
    """Turns some of the log's topics into examples. `version` is always the one that the next update starts from."""

    async def follow(self, on_change: Callable[[], None]) -> NoReturn:
        """Keep reading the log, also while the learner trains, and say whenever its readiness may have changed."""

    def readiness(self, version: int) -> Readiness: ...

    def waits_for(self) -> str:
        """Why it is not ready, in words for the learner's status line. It is empty if nothing is expected of it."""

    async def take(self, version: int) -> Batch:
        """Its part of a batch. It never gives these examples again, unless the learner restarts before their update."""

    async def committed(self, update: Updated) -> None:
        """The ledger has this update."""


class Batcher:
    def __init__(self, sources: Sequence[Source]) -> None:
        """The order is that of a batch's examples. A source that can be busy comes first, or it might be so again."""
        self._sources = sources
        self._changed = asyncio.Event()

    async def follow(self) -> None:
        await run_all([source.follow(self._changed.set) for source in self._sources])

    async def take(self, version: int, timeout: float) -> Batch | None:
        """The batch for the update from this version. It is None if there is none in time."""
        now = asyncio.get_running_loop().time
        give_up_at = now() + timeout
        while not self._is_ready(version):
            if now() >= give_up_at:
                return None
            self._changed.clear()
            await self._changed.wait()
        parts = [await source.take(version) for source in self._sources]
        examples = [example for part in parts for example in part.examples]
        fullness = max((part.fullness for part in parts if part.examples), default=1.0)
        return Batch(examples, next((part.traffic for part in parts if part.traffic), None), fullness)

    async def committed(self, update: Updated) -> None:
        for source in self._sources:
            await source.committed(update)

    def waits_for(self) -> str:
        return next(filter(None, (source.waits_for() for source in self._sources)), "")

    def _is_ready(self, version: int) -> bool:
        states = {source.readiness(version) for source in self._sources}
        return Readiness.READY in states and Readiness.BUSY not in states
