"""Turns computed updates into versions, while the learner's loop goes on to compute the next one.

Each update goes through three stages, in this order. Its weight files are written. Its record goes into the ledger,
which commits it and lets the next batch in. Its version is validated, if that is due. The next update is not taken
before all three are done, so workers never see a newer version during a validation, and a score belongs to one version.
"""

import asyncio
import logging
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from msgspec.structs import replace

from stream_rl.config import Config
from stream_rl.errors import StreamRLError
from stream_rl.learner import reporting
from stream_rl.learner.assembler import AssembledGroup
from stream_rl.learner.backend import Backend, Draft
from stream_rl.learner.feed import Feed
from stream_rl.learner.tenure import Tenure
from stream_rl.stream.events import Round, Updated, Validated
from stream_rl.stream.ledger import Ledger
from stream_rl.update.hyperparameters import Hyperparameters
from stream_rl.update.updater import UpdateResult

logger = logging.getLogger(__name__)


class ComputedUpdate(NamedTuple):
    """An update whose gradient has been applied, but whose version is not yet in the ledger."""

    number: int
    batch: list[AssembledGroup]
    hyperparameters: Hyperparameters
    result: UpdateResult
    draft: Draft | None
    """None if the weights did not change."""


def reason_to_end(config: Config, ledger: Ledger) -> str:
    """Why the ledger's newest version is the run's last. It is empty if the run goes on."""
    train = config.train
    if ledger.version.number >= train.updates:
        return f"it reached train.updates ({train.updates})"
    if ledger.idle_updates >= train.patience:
        return f"{train.patience} updates in a row had no gradient (train.patience)"
    return ""


class Releaser:
    def __init__(
        self,
        config: Config,
        tenure: Tenure,
        feed: Feed,
        backend: Backend,
        reporter: reporting.Reporter,
        held_out: Sequence[bytes],
    ) -> None:
        self._config = config
        self._tenure = tenure
        self._ledger = tenure.ledger
        self._feed = feed
        self._backend = backend
        self._reporter = reporter
        self._held_out = held_out
        self._pace = reporting.Pace()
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

    async def run(self) -> NoReturn:
        while True:
            self.committed.set()
            await self._validate_if_due()
            self.validated.set()
            await self._commit(await self._handed_over.get())

    async def _commit(self, update: ComputedUpdate) -> None:
        if update.result.metrics["refused_steps"]:
            logger.warning("Update %d had a gradient that was not finite. That step was refused.", update.number)
        if update.draft:
            await self._backend.prune(self._ledger.version)  # first, so that the new files take the old ones' space
            version = await self._backend.publish(update.draft)
        else:
            version = replace(self._ledger.version, number=update.number)
        outcomes = reporting.outcomes_of(update.batch, update.result)
        metrics = reporting.batch_metrics(update.batch, outcomes)
        metrics |= self._pace.lap(metrics["sampled_tokens"])
        metrics |= {name: value for name, value in update.result.metrics.items() if name not in metrics}
        await self._record(
            Updated(version, outcomes, update.hyperparameters.for_ledger(), metrics, update.result.threads)
        )
        if update.number == 1 and (reason := reporting.common_failure(update.batch, self._config)):
            raise StreamRLError(
                f"Every task failed in the first batch, and all alike, so the run stops: {reason}. "
                "Mend the cause, then start again with a new run.dir, or resume with the same command."
            )
        await self._feed.admit()

    async def _validate_if_due(self) -> None:
        number = self._ledger.version.number
        round = Round(number, validation=True)
        if not self._feed.is_admitted(round):  # else an earlier learner began it, and it must be finished
            if not self._is_due(number):
                return
            await self._feed.admit_validation(number, self._held_out)
        groups = await self._feed.take(round)
        reporting.warn_of_failures(groups)
        await self._reporter.save_episodes(number, groups)
        await self._record(Validated(number, reporting.validation_metrics(groups)))

    def _is_due(self, number: int) -> bool:
        every = self._config.train.val_every
        wanted = number == 0 or (every and number % every == 0) or reason_to_end(self._config, self._ledger)
        if not wanted or not self._held_out:
            return False
        return number not in self._ledger.validations and not self._reporter.has_score(number)

    async def _record(self, event: Updated | Validated) -> None:
        await self._tenure.commit(event)
        self._reporter.append_metrics(event)
