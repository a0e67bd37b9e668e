"""The learner: a batch comes in from `steps`, an update runs, a version goes out on `weights`."""

import asyncio
import itertools
import logging
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from stream_rl.broker.log import FencedError, Log, Message, OutageError, Writer
from stream_rl.broker.ordered import OrderedWriter
from stream_rl.concurrency import in_thread, run_beside, run_both
from stream_rl.config import Config
from stream_rl.config.checks import require_trainable
from stream_rl.data.sources import RunData, load_run_data
from stream_rl.errors import StreamRLError
from stream_rl.learner import reporting
from stream_rl.learner.assembler import AssembledGroup
from stream_rl.learner.backend import Backend, Draft
from stream_rl.learner.feed import Feed
from stream_rl.learner.logged_batches import logged_batches
from stream_rl.learner.metrics import LEARNER_IDLE
from stream_rl.model.hub import fetch_model
from stream_rl.model.loading import load_tokenizer
from stream_rl.rollout.chat_format import ChatFormat
from stream_rl.run_folder import RunFolder
from stream_rl.stream import producer
from stream_rl.stream.connection import through_outages, watch_topics
from stream_rl.stream.events import LEDGER, LedgerEvent, Round, RunEnded, RunOpened, Updated, Validated, Version
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.topics import Topics, ensure_topics
from stream_rl.telemetry.trackers import tracking
from stream_rl.update.hyperparameters import Hyperparameters
from stream_rl.update.updater import UpdateResult

_SUCCESSOR_GRACE = 3.0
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
        ledger.check_owner(folder)  # before fencing, which would stop the rightful learner
        if ledger.finished(config.train.updates):
            logger.info("The run is over. A higher train.updates reopens it.")
            return
        data = await in_thread(load_run_data, config)
        chat = await in_thread(lambda: ChatFormat(load_tokenizer(fetch_model(config.model.name))))
        await backend.load()
        run_id = folder.claim(in_memory=log.address == "memory").id
        folder.save_config()
        with tracking(config, run_id) as track:
            await Learner(config, log, run_id, backend, data, reporting.Reporter(folder, chat, track)).run()


class _Update(NamedTuple):
    """One that is computed and not yet committed."""

    number: int
    batch: list[AssembledGroup]
    result: UpdateResult
    draft: Draft | None
    """None if the weights did not change."""


class Learner:
    def __init__(
        self, config: Config, log: Log, run_id: str, backend: Backend, data: RunData, reporter: reporting.Reporter
    ) -> None:
        self._config = config
        self._log = log
        self._run_id = run_id
        self._backend = backend
        self._data = data
        self._reporter = reporter
        self._topics = Topics(config.run.name)
        self._hyper = Hyperparameters(config.algorithm, config.train)
        self._id = uuid.uuid4().hex
        self._has_opened = False
        self._pace = reporting.Pace()
        self._writer: Writer
        self._ledger: Ledger
        self._feed: Feed

    @property
    def _version(self) -> Version:
        assert self._ledger.latest is not None
        return self._ledger.latest

    async def run(self) -> None:
        helpers = watch_topics(self._log, self._config), self._reporter.publish_status()
        await run_beside(through_outages(self._session), *helpers)
        self._check_that_it_learned()

    async def _session(self) -> None:
        self._say("connecting to the broker")
        partitions = await ensure_topics(self._log, self._config)
        if self._has_opened:
            await self._read_ledger()  # so as not to fence a successor
        try:
            async with self._log.writer(self._topics.learner_id) as writer:
                self._writer = OrderedWriter(writer)
                await self._read_ledger()  # the learner that was just fenced may have added to it
                if not self._ledger.finished(self._config.train.updates):
                    trained = await self._open()
                    self._feed = Feed(self._config, self._log, self._writer, self._ledger, partitions)
                    await self._feed.restore()
                    await run_beside(self._train(trained), self._feed.follow(self._dataset()))
        except FencedError:
            if not self._has_opened:
                raise
            # Kafka also fences a writer whose transaction timed out. The ledger tells that from a successor.
            await asyncio.sleep(_SUCCESSOR_GRACE)
            await self._read_ledger()
            raise OutageError("Kafka has fenced this learner's writer.") from None

    async def _train(self, trained: int) -> None:
        await self._redo(trained)
        self._pace = reporting.Pace()
        pending: _Update | None = None
        while not (reason := self._reason_to_end()):
            # While an update runs, the one before is published and validated. Its own version waits for that.
            number = (pending or self._version).number + 1
            pending, _ = await run_both(self._compute(number), self._release_and_validate(pending))
            checkpoint_is_due = number % self._config.train.checkpoint_every == 0
            if checkpoint_is_due or pending.draft is None or number == self._config.train.updates:
                await self._release(pending)
                pending = None
            if checkpoint_is_due:  # only of a committed version, so before the weights move on
                await self._backend.checkpoint(number)
        self._watch(Round(self._version.number, validation=True))
        await run_both(self._backend.save_model(self._version.number), self._validate(last=True))
        await self._reporter.rebuild_metrics(self._log, self._ledger)  # a fenced learner may have added a row
        await self._commit(RunEnded(self._config.train.updates, reason))

    async def _read_ledger(self) -> None:
        self._ledger = await Ledger.read(self._log, self._topics, history=False)
        if (opened := self._ledger.opened) is None:
            return
        if opened.run_id != self._run_id or (self._has_opened and opened.learner != self._id):
            raise FencedError

    async def _open(self) -> int:
        """Announce this learner, load the last checkpoint that the ledger confirms, and return that one's version."""
        config, version = self._config, self._ledger.latest
        if version is None:
            version = await self._backend.publish(await self._backend.draft(await self._backend.restore(None)))
        await self._commit(RunOpened(self._run_id, config.model.name, config.rollout.max_staleness, version, self._id))
        self._has_opened = True
        await self._reporter.rebuild_metrics(self._log, self._ledger)
        return await self._backend.restore(version.number)

    async def _redo(self, trained: int) -> None:
        """Train again on the batches between the checkpoint and the ledger's version, publishing nothing."""
        async for update, batch in logged_batches(
            self._log, self._topics, range(trained + 1, self._version.number + 1)
        ):
            number = update.version.number
            logger.info("Redoing update %d from the log", number)
            self._say(f"redoing update {number}")
            hyper = Hyperparameters.from_ledger(update.hyperparameters, self._config)
            await self._backend.update(batch, hyper, update.threads)
            if number % self._config.train.checkpoint_every == 0:
                await self._backend.checkpoint(number)

    async def _compute(self, number: int) -> _Update:
        self._watch(Round(number - 1))
        with LEARNER_IDLE.running():
            batch = await self._feed.take(Round(number - 1))
        reporting.warn_of_failures(batch)
        self._say("training")
        result = await self._backend.update(batch, self._hyper)
        if result.metrics["refused_steps"]:
            logger.warning("Update %d had a gradient that was not finite. That step was refused.", number)
        draft = await self._backend.draft(number) if result.changed else None
        self._watch(Round(number - 1, validation=True))
        return _Update(number, batch, result, draft)

    async def _release_and_validate(self, update: _Update | None) -> None:
        if update is not None:
            await self._release(update)
        await self._validate(last=False)

    async def _release(self, update: _Update) -> None:
        """The files, then the ledger record, which is the only commit point, then admission."""
        if update.draft:
            await self._backend.prune(self._version)  # first, so that the new files take the old ones' space
            version = await self._backend.publish(update.draft)
        else:
            version = replace(self._version, number=update.number)
        outcomes = reporting.outcomes_of(update.batch, update.result)
        metrics = reporting.batch_metrics(update.batch, outcomes)
        metrics |= self._pace.lap(metrics["sampled_tokens"])
        metrics |= {name: value for name, value in update.result.metrics.items() if name not in metrics}
        await self._commit(Updated(version, outcomes, self._hyper.for_ledger(), metrics, update.result.threads))
        await self._feed.admit()

    async def _validate(self, *, last: bool) -> None:
        number, every = self._version.number, self._config.train.val_every
        round = Round(number, validation=True)
        if not self._feed.is_admitted(round):
            due = last or number == 0 or (every and number % every == 0)
            if not due or not self._data.val or number in self._ledger.validations or self._reporter.has_score(number):
                return
            await self._feed.admit_validation(number, self._data.val)
        groups = await self._feed.take(round)
        reporting.warn_of_failures(groups)
        await self._reporter.save_episodes(number, groups)
        await self._commit(Validated(number, reporting.validation_metrics(groups)))

    async def _commit(self, event: LedgerEvent) -> None:
        await self._writer.write([Message(self._topics.weights, LEDGER.encode(event))])
        self._ledger.apply(event)
        if isinstance(event, Updated | Validated):
            self._reporter.append_metrics(event)

    def _dataset(self) -> Iterator[tuple[bytes, bytes]]:
        if not self._data.train:
            return iter(())
        used = self._ledger.first_version * self._config.train.groups_per_update  # what an in-memory log forgot
        return itertools.islice(producer.keyed(self._data.train, self._config.run.seed), used, None)

    def _say(self, status: str) -> None:
        self._reporter.status = lambda: status

    def _watch(self, round: Round) -> None:
        self._reporter.status = lambda: self._feed.progress(round)

    def _reason_to_end(self) -> str:
        train = self._config.train
        if self._version.number >= train.updates:
            return f"it reached train.updates ({train.updates})"
        if self._ledger.idle_updates >= train.patience:
            return f"{train.patience} updates in a row had no gradient (train.patience)"
        return ""

    def _check_that_it_learned(self) -> None:
        if self._ledger.only_failure:
            raise StreamRLError(f"Every task failed, so nothing was trained. The last: {self._ledger.only_failure}.")
        if self._version.files is None:
            logger.warning(
                "No signal: every group had equal rewards, so the weights did not change. "
                "Try easier tasks, a larger rollout.group_size or a reward with partial credit."
            )
        assert self._ledger.ended is not None
        level = logging.INFO if self._version.number >= self._config.train.updates else logging.WARNING
        logger.log(level, "The run ended because %s.", self._ledger.ended.reason)
