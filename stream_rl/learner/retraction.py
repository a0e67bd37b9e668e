"""Carries out a retraction, in this order. A learner that dies at any step is followed by one that begins again.

1. The blame says which versions are tainted, and from which checkpoint the run can be mended.
2. A `Retracting` record voids the feedback, and sends the gateways back to a clean version.
3. The tainted checkpoints are deleted, so none is the best version or a rollback's target again.
4. The updates since the clean checkpoint are done again without that feedback.

The recovery then publishes the result as the next version, as it does for a rollback.
"""

import asyncio
import logging

from msgspec.structs import replace

from stream_rl.batching.retraction.ancestry import Mending
from stream_rl.batching.retraction.blame import Blame, OutOfReachError, blame, read_void
from stream_rl.episodes import UPSTREAM
from stream_rl.learner.backend import Backend
from stream_rl.learner.reporting import Reporter
from stream_rl.learner.retraining import Retrainer
from stream_rl.stream.leadership import Leadership
from stream_rl.stream.ledger_events import Retracting
from stream_rl.stream.promotion import UPSTREAM_VERSION
from stream_rl.stream.requests import Retract
from stream_rl.stream.retraction import is_among, spans_of
from stream_rl.update.checkpoints import DamagedCheckpointError

_PROGRESS_EVERY = 5.0
logger = logging.getLogger(__name__)


class Retractor:
    def __init__(self, leader: Leadership, backend: Backend, reporter: Reporter, retrainer: Retrainer) -> None:
        self._leader = leader
        self._ledger = leader.ledger
        self._backend = backend
        self._reporter = reporter
        self._retrainer = retrainer

    async def retract(self, request: Retract) -> Mending | None:
        """Leave the mended weights in memory, and say what they are made of. It is None if the newest are clean.

        Raise OutOfReachError, before anything has changed, if the run cannot be mended.
        """
        self._reporter.status = "finding the versions that learned from retracted feedback"
        try:
            found = await self._blame(request)
        except OutOfReachError as error:
            if not self._ledger.retracting:
                raise
            logger.warning("%s Since the retraction has begun, the run goes back without training again.", error)
            await self.drop_tainted_checkpoints()
            await self._backend.restore(0)  # or the weights in memory would count as a checkpoint
            return Mending(await self._backend.restore(self._ledger.version.number), [])
        if not self._ledger.retracting:
            await self._begin(request, found)
        await self.drop_tainted_checkpoints()
        if found.mending is not None:
            await self._retrain(found.mending)
        return found.mending

    async def drop_tainted_checkpoints(self) -> None:
        await self._backend.drop([one for one in self._backend.checkpoints if is_among(one, self._ledger.tainted)])

    async def _blame(self, request: Retract) -> Blame:
        """It passes over the checkpoints that turn out to be damaged."""
        checkpoints = set(self._backend.checkpoints)
        while True:
            found = await blame(self._leader.log, self._leader.topics, self._ledger, request, checkpoints)
            needed = checkpoints & {found.clean, found.mending and found.mending.checkpoint}
            if not (damaged := {version for version in needed if not await self._is_whole(version)}):
                return found
            checkpoints -= damaged

    async def _is_whole(self, version: int) -> bool:
        try:
            await self._backend.verified_version(str(version))
        except DamagedCheckpointError as error:
            logger.warning("%s The retraction goes further back.", error)
            return False
        return True

    async def _begin(self, request: Retract, found: Blame) -> None:
        served = UPSTREAM_VERSION if found.clean == UPSTREAM else None
        if found.clean is not None and served is None:
            served = await self._backend.publish_checkpoint(found.clean)
        updates = len(found.mending.updates) if found.mending else 0
        counts = found.feedback, dict(found.outcomes)
        at, tainted = self._ledger.version.number, spans_of(found.tainted)
        event = Retracting(request.id, at, request.rule, *counts, tainted, served, updates)
        await self._reporter.record(self._leader, event)
        self._backend.pinned = self._ledger.pinned

    async def _retrain(self, mending: Mending) -> None:
        begun = self._ledger.retracting
        assert begun is not None
        now, done, total = asyncio.get_running_loop().time, 0, len(mending.updates)
        void, told_at = await read_void(self._leader.log, self._leader.topics, self._ledger), now()
        await self._backend.roll_back(mending.checkpoint, self._ledger.version.number + 1)
        async for _ in self._retrainer.redo(mending.updates, void, as_version=self._ledger.version.number + 1):
            done += 1
            self._reporter.status = f"training again without retracted feedback: {done} of {total} updates"
            if done < total and now() - told_at >= _PROGRESS_EVERY:
                await self._leader.commit(replace(begun, updates=total, done=done))
                told_at = now()
