"""Keeps what a restart needs, and lets go of the rest.

A checkpoint holds the weights at a version, and the snapshot that follows it holds the state of the log. Records are
deleted only before a snapshot that is at least as old as every checkpoint that a restart may fall back on. So the log
always holds the batches that lead from such a checkpoint to the ledger's version.
"""

import asyncio
import logging

from stream_rl.batching.dead_letters import DeadLetterWriter
from stream_rl.batching.tasks import TaskSource
from stream_rl.batching.traffic import TrafficSource
from stream_rl.broker.log import OutageError
from stream_rl.learner.backend import Backend
from stream_rl.runtime.errors import StreamRLError
from stream_rl.stream.leadership import Leadership
from stream_rl.stream.ledger_events import RunSnapshot
from stream_rl.stream.snapshots import trim

_REFRESH_EVERY = 3600.0
logger = logging.getLogger(__name__)


class Checkpointer:
    def __init__(
        self,
        keep_updates: int | None,
        leader: Leadership,
        tasks: TaskSource,
        traffic: TrafficSource,
        letters: DeadLetterWriter,
        backend: Backend,
    ) -> None:
        self._keep_updates = keep_updates
        self._leader = leader
        self._tasks = tasks
        self._traffic = traffic
        self._letters = letters
        self._backend = backend
        self._now = asyncio.get_running_loop().time
        self._saved_at = self._now()

    @property
    def is_overdue(self) -> bool:
        """An idle run saves now and then, so that its last snapshot stays within a topic's retention."""
        return self._now() - self._saved_at > _REFRESH_EVERY

    async def save(self, *, wait: bool = True) -> None:
        """Call it only while the weights in memory are those of the ledger's version."""
        version = self._leader.ledger.version.number
        self._backend.pinned = self._leader.ledger.pinned
        fallback = await self._backend.checkpoint(version, wait=wait) if version else 0
        await self.snapshot()
        self._saved_at = self._now()
        if (keep := self._keep_updates) is not None:
            try:
                needed = self._traffic.first_needed()
                await trim(self._leader.log, self._leader.topics, min(version - keep, fallback), needed)
                await self._traffic.forget_old_records()
            except StreamRLError as error:  # it costs only space, and the next checkpoint tries again
                level = logging.INFO if isinstance(error, OutageError) else logging.WARNING
                logger.log(level, "Old records were not deleted (kafka.keep_updates): %s", error)

    async def snapshot(self) -> None:
        ledger = self._leader.ledger
        async with self._tasks.standing_still() as tasks:
            feedback = self._traffic.state_for_a_snapshot()
            parts = ledger.state(), tasks, self._letters.state, ledger.next_offset, feedback
            await self._leader.commit(RunSnapshot(*parts, self._backend.checkpoints))
