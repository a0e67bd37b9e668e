"""`stream-rl erase`: it writes the request to the log, and carries it out itself if the run has no learner.

Where the run's folder is, that shows in the folder. Elsewhere it shows in that no eraser takes the request up.
"""

import asyncio
import contextlib
import logging
import shutil
import time
from typing import NamedTuple

from stream_rl.broker.archive import archive_of
from stream_rl.broker.archived import plain_of
from stream_rl.broker.embedded.leftovers import has_leftovers
from stream_rl.broker.log import FencedError, Log, Message, OutageError
from stream_rl.config import Config
from stream_rl.config.run_folder import RunFolder
from stream_rl.config.schema import LOCAL_BROKERS
from stream_rl.erasing.eraser import Eraser
from stream_rl.gateway.abandoned import AbandonedSpools
from stream_rl.gateway.delivery import delivering
from stream_rl.gateway.spool import SpoolFolder
from stream_rl.launcher.requests import ask, holding_if_stopped
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.retrying import Reminder
from stream_rl.stream.connection import visit_run
from stream_rl.stream.erasures import ERASURES, Erase, Erasure, Erasures
from stream_rl.stream.ledger_events import Answer
from stream_rl.stream.requests import Retract
from stream_rl.stream.topics import Topics, ensure_topics

_POLL = 0.5
UNATTENDED_AFTER = 15.0
logger = logging.getLogger(__name__)


class Result(NamedTuple):
    erasure: Erasure | None
    """None if the request has only been logged."""
    has_skipped_the_folder: bool = False
    """Whether it was carried out away from the run's folder, where the index still has copies."""
    retraction: Answer | None = None


async def erase(config: Config, request: Erase, *, wait: bool) -> Result:
    result = await _until_erased(config, erasing := _Erasing(config, request), wait=wait)
    if not (wait and request.retrain):
        return result
    try:
        answer = await ask(config, Retract(request.id, erasure=True), ledger_from=erasing.ledger_end)
    except InputError as error:
        raise InputError(f"The records have been erased, but what they taught remains. {error}") from None
    return result._replace(retraction=answer)


async def _until_erased(config: Config, erasing: "_Erasing", *, wait: bool) -> Result:
    folder = RunFolder(config)
    away = Reminder(logger, "Connecting again. %s")
    while True:
        try:
            with holding_if_stopped(folder) as is_stopped:
                async with visit_run(config) as log:
                    await erasing.send(log)
                    if not (wait or is_stopped):
                        return Result(None)
                    if result := await erasing.look(log, is_stopped=is_stopped):
                        return result
        except OutageError as error:
            if erasing.sent_at is None and folder.identity() is None:  # else the address is right
                raise
            away(error)
        await asyncio.sleep(_POLL)


class _Erasing:
    def __init__(self, config: Config, request: Erase) -> None:
        self._config = config
        self._request = request
        self._folder, self._topics = RunFolder(config), Topics(config.run.name)
        self._erasures = Erasures(self._topics)
        self._waiting = Reminder(logger, "%s The request stays in the log if you stop this command.")
        self._shown = ""
        self._has_skipped_the_folder = False
        self.sent_at: float | None = None
        self.ledger_end = 0

    async def send(self, log: Log) -> None:
        """It does nothing once it has succeeded. A write that seemed to fail may be there twice, and counts once."""
        if self.sent_at is not None:
            return
        await ensure_topics(log, self._config)
        if self._folder.identity() and any(self._folder.spool.glob("*/*.sqlite")):
            async with delivering(log, self._topics, time.time) as delivery:
                await AbandonedSpools(SpoolFolder(self._folder.spool)).drain(delivery)
        self.ledger_end = self.ledger_end or await log.stable_end(self._topics.weights)
        await self._erasures.read_on(log)
        self._erasures.activity = ""  # that may be the last word of an eraser that has died
        async with log.writer() as writer:
            await writer.write([Message(self._topics.erasures, ERASURES.encode(self._request), partition=0)])
        self.sent_at = time.monotonic()
        self._delete_the_report()

    async def look(self, log: Log, *, is_stopped: bool) -> Result | None:
        """None while it is not done."""
        assert self.sent_at is not None
        await (erasures := self._erasures).read_on(log)
        is_here, waited = self._folder.identity() is not None, time.monotonic() - self.sent_at
        is_unattended = not is_here and not erasures.activity and waited >= UNATTENDED_AFTER
        if not self._done and (is_stopped or is_unattended):
            with contextlib.suppress(FencedError):  # a learner has taken it up after all
                await Eraser(log, self._topics, self._forget).run_once()
                self._has_skipped_the_folder = not is_here
            await erasures.read_on(log)
        if (erasure := self._done) is None:
            if erasures.activity.startswith("waiting") and erasures.activity != self._shown:
                logger.warning("The eraser is %s.", (shown := erasures.activity).removesuffix("."))
                self._shown = shown
            elif not erasures.activity and waited >= UNATTENDED_AFTER:
                self._waiting("Waiting for the run's learner.")
            return None
        self._delete_the_report()
        while self._config.broker in LOCAL_BROKERS and await self._has_leftovers(plain_of(log)):
            await asyncio.sleep(_POLL)
        return Result(erasure, self._has_skipped_the_folder)

    @property
    def _done(self) -> Erasure | None:
        erasure = self._erasures.requests.get(self._request.id)
        return erasure if erasure and erasure.done else None

    async def _forget(self, _: Erasures) -> None:
        """The index is only a cache, and the next learner builds it again."""
        if self._folder.identity() and self._folder.index.exists():
            shutil.rmtree(self._folder.index)

    def _delete_the_report(self) -> None:
        if self._folder.identity():
            self._folder.report.unlink(missing_ok=True)

    async def _has_leftovers(self, log: Log) -> bool:
        existing = await log.partition_counts()
        for inbox in (self._topics.live, self._topics.rewards, self._topics.dead_letters):
            for topic in {inbox, archive_of(inbox)} & existing.keys():
                if has_leftovers(self._folder.kafka, topic, (await log.held_offsets(topic))[0].start):
                    return True
        return False
