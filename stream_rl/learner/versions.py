"""Turns computed updates into versions, while the learner's loop goes on to compute the next one.

Each update goes through three stages, in this order. Its weight files are written. Its record goes into the ledger,
which commits it and lets the next batch in. Its version is validated, if that is due. The next update is not taken
before all three are done, so workers never see a newer version during a validation, and a score belongs to one version.
"""

import asyncio
import logging
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from stream_rl.batching.batcher import Batch, Batcher
from stream_rl.config.learning import TrainConfig
from stream_rl.learner import figures
from stream_rl.learner.backend import Backend, Draft
from stream_rl.learner.promoter import Promoter
from stream_rl.learner.reporting import Reporter
from stream_rl.learner.stopping import reason_to_end, stop_if_hopeless
from stream_rl.stream.leadership import Leadership
from stream_rl.stream.ledger_events import Updated
from stream_rl.update.hyperparameters import Hyperparameters
from stream_rl.update.updater import UpdateResult

logger = logging.getLogger(__name__)


class ComputedUpdate(NamedTuple):
    """An update whose gradient has been applied, but whose version is not yet in the ledger."""

    number: int
    batch: Batch
    hyperparameters: Hyperparameters
    result: UpdateResult
    draft: Draft | None
    """None if the weights did not change."""


class Versions:
    def __init__(
        self,
        train: TrainConfig,
        source_names: Collection[str],
        leader: Leadership,
        batcher: Batcher,
        promoter: Promoter,
        backend: Backend,
        reporter: Reporter,
    ) -> None:
        self._train = train
        self._source_names = source_names
        self._leader = leader
        self._ledger = leader.ledger
        self._batcher = batcher
        self._promoter = promoter
        self._backend = backend
        self._reporter = reporter
        self._pace = figures.Pace()
        self._handed_over: asyncio.Queue[ComputedUpdate] = asyncio.Queue(1)
        self.committed = asyncio.Event()
        """It is set while every update that was handed over is in the ledger."""
        self.validated = asyncio.Event()
        """It is set while, beyond that, no validation is due."""

    async def hand_over(self, update: ComputedUpdate) -> None:
        """Wait until the update before it is through, and no longer."""
        await self.validated.wait()
        self.committed.clear()
        self.validated.clear()
        self._handed_over.put_nowait(update)

    async def run(self) -> None:
        """It returns when the gate or the canary wants a rollback, and takes no update after that."""
        while True:
            self.committed.set()
            await self._promoter.consider_newest(is_last=bool(reason_to_end(self._train, self._ledger)))
            if self._ledger.must_roll_back:
                return
            self.validated.set()
            await self._commit(await self._handed_over.get())

    async def _commit(self, update: ComputedUpdate) -> None:
        number, batch, result = update.number, update.batch, update.result
        if result.metrics["refused_steps"]:
            logger.warning("Update %d had a gradient that was not finite. That step was refused.", number)
        if update.draft:  # pruning comes first, so that the new files take the old ones' space
            await self._backend.prune(self._ledger.version, self._ledger.held)
            version = await self._backend.publish(update.draft)
        else:
            version = replace(self._ledger.version, number=number)
        outcomes = figures.outcomes_of(batch.examples, result)
        metrics = figures.batch_metrics(batch, outcomes, number, self._source_names)
        metrics |= self._pace.lap(metrics["sampled_tokens"]) | result.metrics
        settings = update.hyperparameters.for_ledger()
        event = Updated(
            version, outcomes, settings, metrics, result.threads, result.onednn, batch.traffic, result.rounded_gradients
        )
        await self._reporter.record(self._leader, event)
        stop_if_hopeless(self._train, self._ledger, batch.examples)
        await self._batcher.committed(event)
