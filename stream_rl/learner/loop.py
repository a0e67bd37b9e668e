"""The learner's loop: take a batch, compute an update, and hand it over to become the next version.

A session takes the run over (stream/leadership.py), brings the weights to the ledger's version (recovery.py), and then
runs these tasks side by side:

    task                    waits for                           is woken by
    _train                  a batch; then for the version       a source that has new examples; `Versions`, once that
                            before its own to be through        version is in the ledger and validated
    Batcher.follow          records of tasks, steps, replies    the broker
                            and feedback
    Versions.run            a computed update; then for a       `_train`; the last step of the validation's groups
                            validation, if one is due
    RequestReader.wait      a request that can be carried out   a record on `control`
    _until_a_gateway_comes  the first traffic of an open run    its own clock, twice a second
    until_files_are_lost    weight files that have gone         its own clock, every 10 s
    watch_for_a_successor   another learner in the ledger       its own clock, every 10 s

The session is over as soon as one of them returns. `_train` does so at the run's end. The others do so when the run
needs what only a recovery does, such as a rollback, and the next session begins with that. A broker that fails also
ends a session. All that involves tensors is in backend.py, off the event loop.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from stream_rl.batching.batcher import Batch, Batcher
from stream_rl.batching.dead_letters import DeadLetterWriter
from stream_rl.batching.fetch import EncodeCorrection
from stream_rl.batching.scheduler import Play
from stream_rl.batching.tasks import TaskSource
from stream_rl.batching.traffic import TrafficSettings, TrafficSource
from stream_rl.broker.log import Log
from stream_rl.config import Config
from stream_rl.config.checks import require_trainable
from stream_rl.config.run_folder import RunFolder
from stream_rl.data.sources import RunData, load_run_data
from stream_rl.episodes import Sampling
from stream_rl.learner.backend import Backend, load_chat
from stream_rl.learner.checkpointing import Checkpointer
from stream_rl.learner.figures import warn_of_failures
from stream_rl.learner.gate import Gate, digest_of
from stream_rl.learner.metrics import LEARNER_IDLE
from stream_rl.learner.promoter import Promoter
from stream_rl.learner.recovery import Recovery
from stream_rl.learner.reporting import Reporter
from stream_rl.learner.requests import RequestReader
from stream_rl.learner.stopping import check_that_it_learned, reason_to_end
from stream_rl.learner.validation import Validator
from stream_rl.learner.versions import ComputedUpdate, Versions
from stream_rl.rollout.demonstration import correction_tokens
from stream_rl.runtime.concurrency import cancel_all, in_thread, run_beside, run_both, run_until_one_ends
from stream_rl.runtime.errors import StreamRLError, describe
from stream_rl.runtime.processes import GRACE
from stream_rl.stream.connection import through_outages, watch_topics
from stream_rl.stream.leadership import Leadership, Terms
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import RunEnded
from stream_rl.stream.requests import Requests
from stream_rl.stream.resuming import check_resume
from stream_rl.stream.topics import Topics, ensure_topics
from stream_rl.telemetry.trackers import tracking
from stream_rl.update.hyperparameters import Hyperparameters

_CHORES_EVERY = 10.0
_POLL = 0.5
logger = logging.getLogger(__name__)


async def run_learner(config: Config, log: Log, *, grace: float = GRACE, only_requests: bool = False) -> None:
    """If it is cancelled, it takes up to `grace` seconds to save a checkpoint."""

    async def read_ledger() -> Ledger:
        await ensure_topics(log, config)
        return await Ledger.read(log, topics, history=False)

    folder, topics = RunFolder(config), Topics(config.run.name)
    require_trainable(config)
    folder.check()
    async with Backend.open(config) as backend, contextlib.AsyncExitStack() as stack:
        ledger = await through_outages(read_ledger)
        check_resume(ledger, config)  # before fencing, which would stop the rightful learner
        for line in folder.changed_keys():
            logger.info("Changed: %s", line)
        is_over = ledger.finished(config.train.updates)
        if is_over and not (await Requests.read(log, topics)).first_open(ledger.last_answer):
            logger.info("The run is over. A higher train.updates reopens it.")
            return
        data = await in_thread(load_run_data, config)
        chat = await in_thread(load_chat, config)
        await backend.load()
        run_id = folder.claim(in_memory=log.address == "memory").id
        stack.enter_context(folder.with_a_learner())
        reporter = Reporter(folder, chat, stack.enter_context(tracking(config.telemetry, config.run, run_id)))
        index = None if log.address == "memory" else folder.index  # it must not outlive the log that it copies
        learner = Learner(config, log, run_id, backend, data, reporter, partial(correction_tokens, chat), index, ledger)
        if only_requests or is_over:
            await learner.answer_requests()
        else:
            folder.save_config()
            await learner.run(grace)


class Learner:
    def __init__(
        self,
        config: Config,
        log: Log,
        run_id: str,
        backend: Backend,
        data: RunData,
        reporter: Reporter,
        encode_correction: EncodeCorrection,
        index: Path | None = None,
        ledger: Ledger | None = None,
    ) -> None:
        """`index` is the folder for the index of feedback. A `ledger` that has been read already is read on."""
        self._config = config
        self._log = log
        self._backend = backend
        self._data = data
        self._reporter = reporter
        topics = Topics(config.run.name)
        self._ledger = ledger or Ledger(topics.weights, history=False)
        serve, self._gate = config.serve, Gate.for_run(config, data.val)
        detectable = self._gate.detectable_fall if self._gate else None
        checks = serve.max_drop, detectable, serve.has_upstream
        terms = Terms(run_id, config.model.name, config.rollout.max_staleness, serve.reward_window, *checks)
        self._leader = Leadership(log, topics, self._ledger, terms)
        self._requests = RequestReader(self._leader, backend)
        self._recovery = Recovery(config.algorithm, config.train, self._leader, backend, reporter, encode_correction)
        sampling = Sampling(config.rollout.temperature)
        timeout, report = config.train.batch_timeout, RunFolder(config).report if index else None
        self._traffic = TrafficSettings(config.serve, timeout, sampling, encode_correction, index, report)
        self._updating = asyncio.Lock()
        """It is held from the start of an update until that has been handed over and any checkpoint is saved."""
        self._may_save = False
        self._checkpointer: Checkpointer
        self._versions: Versions

    async def run(self, grace: float = 0.0) -> None:
        helpers = watch_topics(self._log, self._config), self._reporter.publish_status()
        training = asyncio.create_task(run_beside(through_outages(self._sessions), *helpers))
        try:
            await asyncio.shield(training)
        except asyncio.CancelledError:
            if grace:
                await self._save_before_stopping(grace)
            raise
        finally:
            await cancel_all([training])
        check_that_it_learned(self._config.train, self._ledger)

    async def answer_requests(self) -> None:
        """Do only that, while the run is stopped. A run that had ended stays so, with the chosen model."""
        async with self._leader.held():
            ended = self._ledger.ended
            while await self._requests.next_possible():
                async with self._recovered(await ensure_topics(self._log, self._config)):
                    pass
            if ended is not None and self._ledger.ended is None:
                await self._backend.save_model(self._ledger.version.number)
                await self._leader.commit(ended)

    async def _sessions(self) -> None:
        while True:
            self._reporter.status = "connecting to the broker"
            partitions = await ensure_topics(self._log, self._config)
            async with self._leader.held():
                if not self._ledger.finished(self._config.train.updates):
                    async with self._recovered(partitions) as sources:
                        await self._session(*sources)
                if self._ledger.finished(self._config.train.updates):
                    return

    async def _session(self, tasks: TaskSource, traffic: TrafficSource) -> None:
        config, leader = self._config, self._leader
        batcher = Batcher([tasks, traffic])
        as_a_gateway_would = bool(leader.gate) and config.validation.temperature is None
        play = Play(config.validation.samples, Sampling.for_validation(config), as_a_gateway_would)
        validator = Validator(
            config.train, config.serve, config.sources, leader, tasks, self._reporter, self._data.val, play
        )
        promoter = Promoter(config.serve, leader, self._reporter, validator, self._gate)
        self._versions = Versions(
            config.train, config.sources, leader, batcher, promoter, self._backend, self._reporter
        )
        self._may_save = True
        try:
            await run_until_one_ends(
                self._train(batcher, validator, promoter),
                batcher.follow(),
                self._versions.run(),
                self._requests.wait(),
                self._until_a_gateway_comes(traffic),
                self._recovery.until_files_are_lost(),
                leader.watch_for_a_successor(),
            )
        finally:
            self._may_save = False

    @contextlib.asynccontextmanager
    async def _recovered(self, partitions: dict[str, int]) -> AsyncIterator[tuple[TaskSource, TrafficSource]]:
        """Give the sources, once they and the weights stand where the ledger does."""
        config, leader, ledger = self._config, self._leader, self._ledger

        def task_source() -> TaskSource:
            forgotten = self._reporter.demonstrations_until(ledger.first_version) if ledger.first_version else 0
            settings = config.rollout, config.train, config.run.seed
            return TaskSource(leader, letters, *settings, partitions, self._data, forgotten)

        if self._awaits_a_gate:
            has_served = config.serve.has_upstream or (await self._log.held_offsets(leader.topics.live))[0].stop > 0
            leader.gate = digest_of(self._data.val) if has_served or config.serve.port else ""
        await self._recovery.announce()
        letters = DeadLetterWriter(
            self._log, leader.writer, leader.topics.dead_letters, ledger.dead_letters_at_snapshot
        )
        await letters.restore()
        if rolled_back := await self._recovery.recover(tasks := task_source(), self._requests):
            await (tasks := task_source()).restore()
        async with TrafficSource.open(leader, letters, self._traffic) as traffic:
            self._checkpointer = Checkpointer(config.kafka.keep_updates, leader, tasks, traffic, letters, self._backend)
            # Under a gate this version may be promoted, and the run must then be able to come back to it.
            await (self._checkpointer.save() if rolled_back or ledger.gate else self._checkpointer.snapshot())
            yield tasks, traffic

    async def _train(self, batcher: Batcher, validator: Validator, promoter: Promoter) -> None:
        train, versions, number = self._config.train, self._versions, self._ledger.version.number
        while not (reason := reason_to_end(train, self._ledger)):
            number += 1
            batch = await self._next_batch(batcher, number)
            hyper = Hyperparameters(self._config.algorithm, train, fullness=batch.fullness)
            async with self._updating:
                self._reporter.status = "training"
                self._may_save = False  # if the session ends now, these weights never become a version
                result = await self._backend.update(batch.examples, hyper, number)
                draft = await self._backend.draft(number) if result.changed else None

                self._reporter.status = validator.waits_for
                await versions.hand_over(ComputedUpdate(number, batch, hyper, result, draft))
                del draft  # or its copy of the weights would stay in memory through the next update
                self._may_save = True
                if promoter.may_try_any_version:  # a candidate needs a checkpoint, in case it is promoted
                    await versions.validated.wait()
                is_needed = validator.is_wanted(number) or number in self._ledger.pinned
                checkpoint_is_due = is_needed or number % train.checkpoint_every == 0
                if checkpoint_is_due or not result.changed or number == train.updates:  # the last two may end the run
                    await versions.committed.wait()
                if checkpoint_is_due:
                    await self._checkpointer.save(wait=False)

        self._reporter.status = validator.waits_for
        await run_both(self._backend.save_model(number), versions.validated.wait())
        await self._checkpointer.save()
        await self._reporter.rebuild_metrics(self._log, self._ledger)  # a fenced learner may have added a row
        await self._leader.commit(RunEnded(train.updates or number, reason))

    async def _next_batch(self, batcher: Batcher, number: int) -> Batch:
        self._reporter.status = lambda: batcher.waits_for() or f"waiting for tasks on {self._leader.topics.tasks}"
        with LEARNER_IDLE.running():
            while (batch := await batcher.take(number - 1, timeout=_CHORES_EVERY)) is None:
                if self._checkpointer.is_overdue:
                    async with self._updating:
                        await self._versions.committed.wait()
                        await self._checkpointer.save()
        self._backend.screen(batch.examples)
        warn_of_failures(batch.examples)
        return batch

    @property
    def _awaits_a_gate(self) -> bool:
        """Versions need promoting only once the run has a gateway."""
        return self._config.serve.promote != "always" and not self._leader.gate

    async def _until_a_gateway_comes(self, traffic: TrafficSource) -> None:
        while not (self._awaits_a_gate and traffic.has_begun):
            await asyncio.sleep(_POLL)

    async def _save_before_stopping(self, grace: float) -> None:
        """An update that is under way is finished first, since only a committed version may have a checkpoint."""
        try:
            async with asyncio.timeout(grace), self._updating:
                if self._may_save:
                    await self._versions.committed.wait()
                if self._may_save:  # the session may have ended meanwhile
                    await self._checkpointer.save()
        except (TimeoutError, StreamRLError) as error:
            cause = describe(error) if isinstance(error, StreamRLError) else f"that took more than {grace:g} s"
            logger.warning("No checkpoint was saved (%s). The next start redoes the updates since the last one.", cause)
