"""Brings the weights in memory to the ledger's version when a learner starts, or takes the run back to a checkpoint.

The ledger is the truth. A learner loads the last checkpoint that it confirms, redoes the later updates from the log,
and publishes the result again under the same number. So neither the weight store nor the last run's dtype is needed.

A rollback is a step forward: the checkpoint's weights become the next version. The same transaction admits the tasks of
all open groups again, so nothing that the abandoned versions sampled is trained, and no task is lost.
A retraction (retraction.py) ends in the same step, with weights that it has trained on from the checkpoint.
"""

import asyncio
import functools
import logging
from collections.abc import Sequence

from msgspec.structs import replace

from stream_rl.batching.fetch import EncodeCorrection, read_versions
from stream_rl.batching.retraction.ancestry import Mending
from stream_rl.batching.retraction.blame import OutOfReachError, read_void
from stream_rl.batching.retraction.void import Void
from stream_rl.batching.tasks import TaskSource
from stream_rl.broker.log import OutageError, RecordsGoneError
from stream_rl.config.learning import AlgorithmConfig, TrainConfig
from stream_rl.learner.backend import Backend
from stream_rl.learner.reporting import Reporter
from stream_rl.learner.requests import RequestReader
from stream_rl.learner.retraction import Retractor
from stream_rl.learner.retraining import Retrainer
from stream_rl.stream.leadership import Leadership
from stream_rl.stream.ledger_events import RolledBack, RunState, Updated, Verdict
from stream_rl.stream.promotion import UPSTREAM_VERSION
from stream_rl.stream.requests import Retract, RollBack
from stream_rl.stream.retraction import is_among, numbers_in, spans_of
from stream_rl.stream.versions import Version
from stream_rl.update.checkpoints import DamagedCheckpointError
from stream_rl.update.hyperparameters import Hyperparameters

_FILES_EVERY = 10.0
logger = logging.getLogger(__name__)


class Recovery:
    def __init__(
        self,
        algorithm: AlgorithmConfig,
        train: TrainConfig,
        leader: Leadership,
        backend: Backend,
        reporter: Reporter,
        encode_correction: EncodeCorrection,
    ) -> None:
        self._checkpoint_every = train.checkpoint_every
        self._leader = leader
        self._ledger = leader.ledger
        self._backend = backend
        self._reporter = reporter
        recorded = functools.partial(Hyperparameters.from_ledger, now=algorithm)
        self._retrainer = Retrainer(leader.log, leader.topics, backend, encode_correction, recorded)
        self._retractor = Retractor(leader, backend, reporter, self._retrainer)
        self._has_published = False

    async def announce(self) -> None:
        version = self._ledger.latest
        if version is None:
            version = await self._backend.publish(await self._backend.draft(await self._backend.restore(None)))
            self._has_published = True
        await self._backend.take_over_the_store()
        await self._leader.announce(version)
        await self._reporter.rebuild_metrics(self._leader.log, self._ledger)

    async def recover(self, tasks: TaskSource, requests: RequestReader) -> bool:
        """Return whether it rolled back, in which case a new source of tasks must be restored."""
        has_all_steps = await tasks.restore()
        self._backend.pinned = self._ledger.pinned
        await self._retractor.drop_tainted_checkpoints()
        if await self._carry_out_requests(tasks, requests) or await self._roll_back_for_the_gate(tasks):
            return True
        restored = await self._backend.restore(self._ledger.version.number)
        try:
            if not has_all_steps:
                raise RecordsGoneError("The log no longer holds the steps of the groups that are open.")
            if lacking := await self._redo(restored):
                logger.warning("Episodes since the last checkpoint have been erased, so the weights get a new number.")
                await self._publish_next(tasks, lacking, "", is_served=self._ledger.gate is None)
                return True
        except (RecordsGoneError, DamagedCheckpointError) as error:  # the checkpoint is one that a rollback copied
            if isinstance(error, RecordsGoneError) and not restored and self._ledger.version.files is not None:
                raise
            if self._ledger.gate and not self._ledger.serves_upstream:  # the result is served, so it must have passed
                logger.warning("%s", error)
                await self._roll_back_to_the_promoted(tasks)
                return True
            logger.warning("%s The run goes on from its checkpoint of version %d.", error, restored)
            await self._roll_back(tasks, restored, request="")
            return True
        if not self._has_published or not await self._backend.is_in_store(self._ledger.version):
            await self._publish_again()
        served = self._ledger.served
        if served is not None and served != UPSTREAM_VERSION and not await self._can_be_served(served):
            logger.warning("The promoted version %d can no longer be served from its files.", served.number)
            await self._roll_back_to_the_promoted(tasks)
            return True
        if (canary := self._ledger.canary) and not await self._can_be_served(self._ledger.held[-1]):
            assert self._ledger.opened is not None
            reason = "it can no longer be served from its files"
            await self._reporter.record(
                self._leader, Verdict.on_canary(canary, "undecided", self._ledger.opened.max_drop, reason)
            )
        return False

    async def until_files_are_lost(self) -> None:
        """Without its files, workers cannot sample the newest version, and gateways cannot load the promoted one."""

        def needed() -> list[Version]:
            return [self._ledger.version, *self._ledger.held]

        while True:
            before = needed()
            await asyncio.sleep(_FILES_EVERY)
            for version in before:
                # It is asked twice, because a newer version may take the files' space meanwhile.
                if version in needed() and not await self._backend.is_in_store(version) and version in needed():
                    logger.warning("The files of version %d are gone, so it is published again.", version.number)
                    return

    async def _can_be_served(self, version: Version) -> bool:
        latest = self._ledger.version
        return version == latest or (
            version.probe.dtype == latest.probe.dtype and await self._backend.is_in_store(version)
        )

    async def _roll_back_for_the_gate(self, tasks: TaskSource) -> bool:
        if is_due := self._ledger.must_roll_back:
            await self._roll_back_to_the_promoted(tasks)
        return is_due

    async def _roll_back_to_the_promoted(self, tasks: TaskSource) -> None:
        gate, opened = self._ledger.gate, self._ledger.opened
        assert gate is not None and opened is not None
        logger.warning("The run goes back to the promoted version %d.", to := gate.promoted.number)
        try:
            await self._roll_back(tasks, to, request="")
        except DamagedCheckpointError as error:
            logger.warning("%s The learner goes back to an earlier checkpoint.", error)
            can_be_beaten = gate.best is not None or opened.detectable_fall is None
            stays = can_be_beaten and await self._can_be_served(gate.promoted)
            await self._roll_back(tasks, await self._checkpoint_before(to), request="", is_served=not stays)

    async def _checkpoint_before(self, number: int) -> int:
        """The newest whole one that the run has not abandoned. Those just before a rollback hold what it fled from."""
        await self._backend.restore(0)  # or the weights in memory, which may have no checkpoint, would count as one
        while (number := await self._backend.restore(number - 1)) and self._ledger.traffic.is_abandoned(number):
            pass
        return number

    async def _redo(self, restored: int) -> Mending | None:
        """Train again on the batches between the checkpoint and the ledger's version, publishing nothing.

        If those lack episodes that have been erased, the result is another version. Return what that is made of.
        """
        if restored == (newest := self._ledger.version.number):
            return None
        log, topics, last = self._leader.log, self._leader.topics, self._ledger.last_rollback
        copied = last if last is not None and last.version.number > restored else None
        mended = numbers_in(copied.retrained) if copied else []
        later = range((copied.version.number if copied else restored) + 1, newest + 1)
        void, erased = await read_void(log, topics, self._ledger), await read_void(log, topics, RunState())
        events = await read_versions(log, topics, [*mended, *later]) if erased != Void() else []
        if any(erased.touches(event) for event in events if isinstance(event, Updated)):
            await self._backend.roll_back(checkpoint := copied.to if copied else restored, newest + 1)
            await self._train_again([*mended, *later], void, as_version=newest + 1)
            return Mending(checkpoint, [*mended, *later])
        if copied:
            await self._backend.roll_back(copied.to, copied.version.number)
            await self._train_again(mended, void, as_version=copied.version.number)
            await self._backend.checkpoint(copied.version.number)
        await self._train_again(later, void)
        return None

    async def _train_again(self, updates: Sequence[int], void: Void, as_version: int = 0) -> None:
        async for redone in self._retrainer.redo(updates, void, as_version):
            logger.info("Redoing update %d from the log", number := redone.update.version.number)
            self._reporter.status = f"redoing update {number}"
            if not as_version and number % self._checkpoint_every == 0:
                await self._backend.checkpoint(number)

    async def _publish_again(self) -> None:
        before = self._ledger.version
        self._reporter.status = f"publishing version {before.number} again"
        await self._backend.prune(before, self._ledger.held)
        version = await self._backend.publish(await self._backend.draft(before.number if before.files else 0))
        await self._leader.announce(replace(version, number=before.number))
        self._has_published = True

    async def _carry_out_requests(self, tasks: TaskSource, requests: RequestReader) -> bool:
        """Up to the first rollback. Return whether there was one."""
        while asked := await requests.next_possible():
            try:
                if isinstance(asked.request, RollBack):
                    await self._roll_back(tasks, asked.version, asked.request.id)
                    return True
                if not isinstance(asked.request, Retract):
                    await self._promote(asked.version, asked.request.id)
                elif mending := await self._retractor.retract(asked.request):
                    await self._publish_mended(tasks, mending, asked.request.id)
                    return True
            except (DamagedCheckpointError, OutOfReachError) as error:  # before anything was given up
                if self._ledger.retracting:
                    raise OutageError(f"{error} The retraction begins again.") from error
                await requests.refuse(asked.request.id, error)
        return False

    async def _promote(self, number: int, request: str) -> None:
        self._reporter.status = f"promoting version {number}"
        # A gateway cannot go back to the weights of `model.name` without files.
        at_hand = [one for one in (*self._ledger.held, self._ledger.version) if one.files or one == self._ledger.served]
        version = next((one for one in (UPSTREAM_VERSION, *at_hand) if one.number == number), None)
        if version is None or not await self._backend.is_in_store(version):
            version = await self._backend.publish_checkpoint(number)
        await self._reporter.record(
            self._leader, Verdict(number, "promoted", by="hand", request=request, published=version)
        )
        self._backend.pinned = self._ledger.pinned

    async def _roll_back(self, tasks: TaskSource, to: int, request: str, *, is_served: bool = True) -> None:
        number = self._ledger.version.number + 1
        self._reporter.status = f"rolling back to version {to}"
        await self._backend.roll_back(to, number)
        await self._publish_next(tasks, Mending(to, []), request, is_served=is_served)

    async def _publish_mended(self, tasks: TaskSource, mending: Mending, request: str) -> None:
        gate, number = self._ledger.gate, self._ledger.version.number + 1
        if not mending.updates:
            await self._backend.roll_back(mending.checkpoint, number)
        is_served = gate is None or is_among(gate.promoted.number, self._ledger.tainted) or not mending.updates
        await self._publish_next(tasks, mending, request, is_served=is_served)

    async def _publish_next(self, tasks: TaskSource, made_of: Mending, request: str, *, is_served: bool) -> None:
        """The weights in memory become the next version. It does not take over from the upstream."""
        is_served = is_served and not self._ledger.serves_upstream
        await self._backend.prune(self._ledger.version, self._ledger.held)
        version = await self._backend.publish(await self._backend.draft(self._ledger.version.number + 1))
        withdrawn, readmissions = tasks.readmissions(version.number)
        event = RolledBack(version, made_of.checkpoint, withdrawn, request, is_served, spans_of(made_of.updates))
        await self._reporter.record(self._leader, event, readmissions)
        self._has_published = True
