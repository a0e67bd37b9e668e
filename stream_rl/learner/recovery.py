"""Brings the weights in memory to the ledger's version when a learner starts, or takes the run back to a checkpoint.

The ledger is the truth. A learner loads the last checkpoint that it confirms, redoes the later updates from the log,
and publishes the result again under the same number. So neither the weight store nor the last run's dtype is needed.

A rollback is a step forward: the checkpoint's weights become the next version. The same transaction admits the tasks of
all open groups again, so nothing that the abandoned versions sampled is trained, and no task is lost.
"""

import logging

from msgspec.structs import replace

from stream_rl.broker.log import Log, RecordsGoneError
from stream_rl.config import Config
from stream_rl.learner.backend import Backend
from stream_rl.learner.feed import Feed
from stream_rl.learner.gate import must_roll_back
from stream_rl.learner.logged_batches import logged_batches
from stream_rl.learner.reporting import Reporter
from stream_rl.learner.tenure import Tenure
from stream_rl.stream.ledger_events import RolledBack, Version
from stream_rl.stream.topics import Topics
from stream_rl.update.checkpoints import DamagedCheckpointError
from stream_rl.update.hyperparameters import Hyperparameters

logger = logging.getLogger(__name__)


class Recovery:
    def __init__(self, config: Config, log: Log, tenure: Tenure, backend: Backend, reporter: Reporter) -> None:
        self._config = config
        self._log = log
        self._tenure = tenure
        self._ledger = tenure.ledger
        self._backend = backend
        self._reporter = reporter
        self._has_published = False

    async def announce(self) -> None:
        version = self._ledger.latest
        if version is None:
            version = await self._backend.publish(await self._backend.draft(await self._backend.restore(None)))
            self._has_published = True
        await self._tenure.announce(version)
        await self._reporter.rebuild_metrics(self._log, self._ledger)

    async def recover(self, feed: Feed) -> bool:
        """Return whether it rolled back, in which case the feed must be restored anew."""
        feed_is_whole = await feed.restore()
        self._backend.pinned = self._ledger.pinned
        if await self._roll_back_if_asked(feed) or await self._roll_back_for_the_gate(feed):
            return True
        restored = await self._backend.restore(self._ledger.version.number)
        try:
            if not feed_is_whole:
                raise RecordsGoneError("The log no longer holds the steps of the groups that are open.")
            await self._redo(restored)
        except RecordsGoneError as error:
            if not restored and self._ledger.version.files is not None:
                raise
            if self._ledger.gate is not None:  # a rollback's version is served, so it must be one that has passed
                logger.warning("%s", error)
                await self._roll_back_to_the_promoted(feed)
                return True
            logger.warning("%s The run goes on from its checkpoint of version %d.", error, restored)
            await self._roll_back(feed, restored, request="")
            return True
        if not self._has_published or not await self._backend.is_in_store(self._ledger.version):
            await self._publish_again()
        if (served := self._ledger.served) is not None and not await self._can_be_served(served):
            logger.warning("The promoted version %d can no longer be served from its files.", served.number)
            await self._roll_back_to_the_promoted(feed)
            return True
        return False

    async def _can_be_served(self, version: Version) -> bool:
        latest = self._ledger.version
        return version == latest or (
            version.probe.dtype == latest.probe.dtype and await self._backend.is_in_store(version)
        )

    async def _roll_back_for_the_gate(self, feed: Feed) -> bool:
        if is_due := must_roll_back(self._ledger.gate):
            await self._roll_back_to_the_promoted(feed)
        return is_due

    async def _roll_back_to_the_promoted(self, feed: Feed) -> None:
        assert self._ledger.gate is not None
        to = self._ledger.gate.promoted.number
        logger.warning("The run goes back to the promoted version %d.", to)
        try:
            await self._roll_back(feed, to, request="")
        except DamagedCheckpointError as error:
            logger.warning("%s The run goes back to the checkpoint before it.", error)
            await self._roll_back(feed, await self._backend.restore(to), request="")

    async def _redo(self, restored: int) -> None:
        """Train again on the batches between the checkpoint and the ledger's version, publishing nothing."""
        if (last := self._ledger.last_rollback) is not None and last.version.number > restored:
            await self._backend.roll_back(last.to, restored := last.version.number)
            await self._backend.checkpoint(restored)
        versions = range(restored + 1, self._ledger.version.number + 1)
        async for update, batch in logged_batches(self._log, Topics(self._config.run.name), versions):
            assert not isinstance(update, RolledBack)
            number = update.version.number
            logger.info("Redoing update %d from the log", number)
            self._reporter.status = f"redoing update {number}"
            hyper = Hyperparameters.from_ledger(update.hyperparameters, self._config)
            await self._backend.update(batch, hyper, number, update)
            if number % self._config.train.checkpoint_every == 0:
                await self._backend.checkpoint(number)

    async def _publish_again(self) -> None:
        before = self._ledger.version
        self._reporter.status = f"publishing version {before.number} again"
        await self._backend.prune(before, self._ledger.served)
        version = await self._backend.publish(await self._backend.draft(before.number if before.files else 0))
        await self._tenure.announce(replace(version, number=before.number))
        self._has_published = True

    async def _roll_back_if_asked(self, feed: Feed) -> bool:
        if (request := self._backend.rollback_request()) is None:
            return False
        is_new = self._ledger.last_rollback is None or self._ledger.last_rollback.request != request.id
        try:
            if is_new:
                await self._roll_back(feed, request.to, request.id)
        except DamagedCheckpointError as error:
            logger.warning("The run cannot roll back to version %d: %s", request.to, error)
            is_new = False
        self._backend.close_rollback_request(request)
        return is_new

    async def _roll_back(self, feed: Feed, to: int, request: str) -> None:
        number = self._ledger.version.number + 1
        self._reporter.status = f"rolling back to version {to}"
        await self._backend.roll_back(to, number)
        await self._backend.prune(self._ledger.version, self._ledger.served)
        version = await self._backend.publish(await self._backend.draft(number))
        event = RolledBack(version, to, [assembled.group.id for assembled in feed.batcher.open], request)
        await self._tenure.commit(event, feed.readmissions(number))
        self._has_published = True
        self._reporter.append_metrics(event)
