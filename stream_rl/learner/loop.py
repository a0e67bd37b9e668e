"""The learner's loop: take a batch, compute an update, and hand it over to become the next version.

feed.py admits tasks and assembles their steps into batches. releaser.py publishes and validates versions. tenure.py
keeps other learners out. backend.py does all that involves tensors.
"""

import itertools
import logging
from collections.abc import Iterator

from stream_rl.broker.log import Log
from stream_rl.concurrency import in_thread, run_beside, run_both
from stream_rl.config import Config
from stream_rl.config.checks import require_trainable
from stream_rl.data.sources import RunData, load_run_data
from stream_rl.errors import StreamRLError
from stream_rl.learner.assembler import AssembledGroup
from stream_rl.learner.backend import Backend
from stream_rl.learner.feed import Feed
from stream_rl.learner.logged_batches import logged_batches
from stream_rl.learner.metrics import LEARNER_IDLE
from stream_rl.learner.releaser import ComputedUpdate, Releaser, reason_to_end
from stream_rl.learner.reporting import Reporter, warn_of_failures
from stream_rl.learner.tenure import Tenure
from stream_rl.model.hub import fetch_model
from stream_rl.model.loading import load_tokenizer
from stream_rl.rollout.chat_format import ChatFormat
from stream_rl.run_folder import RunFolder
from stream_rl.stream import producer
from stream_rl.stream.connection import through_outages, watch_topics
from stream_rl.stream.events import Round, RunEnded
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.topics import Topics, ensure_topics
from stream_rl.telemetry.trackers import tracking
from stream_rl.update.hyperparameters import Hyperparameters

logger = logging.getLogger(__name__)


async def run_learner(config: Config, log: Log) -> None:
    async def read_ledger() -> Ledger:
        await ensure_topics(log, config)
        return await Ledger.read(log, Topics(config.run.name), history=False)

    folder = RunFolder(config)
    require_trainable(config)
    folder.check()
    async with Backend.open(config) as backend:
        ledger = await through_outages(read_ledger)
        ledger.check_resume(config)  # before fencing, which would stop the rightful learner
        for line in folder.changed_keys():
            logger.info("Changed: %s", line)
        if ledger.finished(config.train.updates):
            logger.info("The run is over. A higher train.updates reopens it.")
            return
        data = await in_thread(load_run_data, config)
        chat = await in_thread(lambda: ChatFormat(load_tokenizer(fetch_model(config.model.name))))
        await backend.load()
        run_id = folder.claim(in_memory=log.address == "memory").id
        folder.save_config()
        with tracking(config, run_id) as track:
            await Learner(config, log, run_id, backend, data, Reporter(folder, chat, track), ledger).run()


class Learner:
    def __init__(
        self,
        config: Config,
        log: Log,
        run_id: str,
        backend: Backend,
        data: RunData,
        reporter: Reporter,
        ledger: Ledger | None = None,
    ) -> None:
        """A `ledger` that the caller has read already is read on from there."""
        self._config = config
        self._log = log
        self._backend = backend
        self._data = data
        self._reporter = reporter
        self._topics = Topics(config.run.name)
        self._ledger = ledger or Ledger(self._topics.weights, history=False)
        self._tenure = Tenure(config, log, self._ledger, run_id)
        self._feed: Feed

    async def run(self) -> None:
        helpers = watch_topics(self._log, self._config), self._reporter.publish_status()
        await run_beside(through_outages(self._session), *helpers)
        self._check_that_it_learned()

    async def _session(self) -> None:
        """Train through one set of Kafka clients, until the run is over or the broker fails them."""
        self._reporter.status = "connecting to the broker"
        partitions = await ensure_topics(self._log, self._config)
        async with self._tenure.held():
            if not self._ledger.finished(self._config.train.updates):
                restored = await self._open()
                self._feed = Feed(self._config, self._log, self._tenure.writer, self._ledger, partitions)
                await self._feed.restore()
                await run_beside(self._resume_from(restored), self._feed.follow(self._dataset()))

    async def _resume_from(self, restored: int) -> None:
        await self._redo(range(restored + 1, self._ledger.version.number + 1))
        releaser = Releaser(self._config, self._tenure, self._feed, self._backend, self._reporter, self._data.val)
        await run_beside(self._train(releaser), releaser.run())

    async def _train(self, releaser: Releaser) -> None:
        train, hyper = self._config.train, Hyperparameters(self._config.algorithm, self._config.train)
        number = self._ledger.version.number
        while not (reason := reason_to_end(self._config, self._ledger)):
            number += 1
            batch = await self._next_batch(number)

            self._reporter.status = "training"
            result = await self._backend.update(batch, hyper)
            draft = await self._backend.draft(number) if result.changed else None

            self._show_progress_of(Round(number - 1, validation=True))
            await releaser.hand_over(ComputedUpdate(number, batch, hyper, result, draft))
            checkpoint_is_due = number % train.checkpoint_every == 0
            if checkpoint_is_due or draft is None or number == train.updates:  # the last two may end the run
                await releaser.committed.wait()
            if checkpoint_is_due:
                await self._backend.checkpoint(number)

        self._show_progress_of(Round(number, validation=True))
        await run_both(self._backend.save_model(number), releaser.validated.wait())
        await self._reporter.rebuild_metrics(self._log, self._ledger)  # a fenced learner may have added a row
        await self._tenure.commit(RunEnded(train.updates, reason))

    async def _next_batch(self, number: int) -> list[AssembledGroup]:
        self._show_progress_of(Round(number - 1))
        with LEARNER_IDLE.running():
            batch = await self._feed.take(Round(number - 1))
        warn_of_failures(batch)
        return batch

    async def _open(self) -> int:
        """Announce this learner, load the last checkpoint that the ledger confirms, and return that one's version."""
        version = self._ledger.latest
        if version is None:
            version = await self._backend.publish(await self._backend.draft(await self._backend.restore(None)))
        await self._tenure.announce(version)
        await self._reporter.rebuild_metrics(self._log, self._ledger)
        return await self._backend.restore(version.number)

    async def _redo(self, versions: range) -> None:
        """Train again on the batches between the checkpoint and the ledger's version, publishing nothing."""
        async for update, batch in logged_batches(self._log, self._topics, versions):
            number = update.version.number
            logger.info("Redoing update %d from the log", number)
            self._reporter.status = f"redoing update {number}"
            hyper = Hyperparameters.from_ledger(update.hyperparameters, self._config)
            await self._backend.update(batch, hyper, update.threads)
            if number % self._config.train.checkpoint_every == 0:
                await self._backend.checkpoint(number)

    def _dataset(self) -> Iterator[tuple[bytes, bytes]]:
        if not self._data.train:
            return iter(())
        used = self._ledger.first_version * self._config.train.groups_per_update  # what an in-memory log forgot
        return itertools.islice(producer.keyed(self._data.train, self._config.run.seed), used, None)

    def _show_progress_of(self, round: Round) -> None:
        self._reporter.status = lambda: self._feed.progress(round)

    def _check_that_it_learned(self) -> None:
        if self._ledger.only_failure:
            raise StreamRLError(f"Every task failed, so nothing was trained. The last: {self._ledger.only_failure}.")
        if self._ledger.version.files is None:
            logger.warning(
                "No signal: every group had equal rewards, so the weights did not change. "
                "Try easier tasks, a larger rollout.group_size or a reward with partial credit."
            )
        assert self._ledger.ended is not None
        level = logging.INFO if self._ledger.version.number >= self._config.train.updates else logging.WARNING
        logger.log(level, "The run ended because %s.", self._ledger.ended.reason)
