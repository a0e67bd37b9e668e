"""Writes a request to the log, and waits for a learner's answer in the ledger: for `rollback`, `promote` and `retract`.

If the run is stopped and its folder is here, this process is its learner for a moment.
"""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Callable, Iterator
from typing import NoReturn

from stream_rl.broker.log import Log, Message, OutageError
from stream_rl.config import Config
from stream_rl.config.run_folder import FolderInUseError, RunFolder
from stream_rl.episodes import UPSTREAM
from stream_rl.runtime.concurrency import run_beside
from stream_rl.runtime.errors import InputError
from stream_rl.runtime.retrying import Reminder
from stream_rl.stream.connection import visit_run
from stream_rl.stream.events import read_events
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import LEDGER, Answer, Refused, Retracting, RolledBack, RunSnapshot, Verdict
from stream_rl.stream.requests import CONTROL, Promote, Retract, RollBack, refuse_if_tainted
from stream_rl.stream.requests import Request as Asked
from stream_rl.stream.topics import Topics, ensure_topics

_POLL = 0.5
_QUIET_POLLS = 10
logger = logging.getLogger(__name__)


async def roll_back(config: Config, to: str) -> RolledBack:
    if not (to.lower() in ("best", "promoted") or (to.isdecimal() and len(to) < 20)):
        raise InputError(f"--to takes a version's number, best or promoted, not '{to}'.")
    answer = await ask(config, RollBack(uuid.uuid4().hex, to))
    assert isinstance(answer, RolledBack)
    return answer


async def promote(config: Config, version: str) -> Verdict:
    if not (version == "upstream" or (version.isdecimal() and len(version) < 19)):
        raise InputError(f"--version takes a version's number or upstream, not '{version}'.")
    answer = await ask(config, Promote(uuid.uuid4().hex, UPSTREAM if version == "upstream" else int(version)))
    assert isinstance(answer, Verdict)
    return answer


async def ask(
    config: Config, record: Asked, on_progress: Callable[[Retracting], None] = lambda _: None, ledger_from: int = 0
) -> Answer:
    """A refusal is raised. For a request that is in the log already, `ledger_from` lies before its answer."""
    folder, request, polls = RunFolder(config), Request(config, record, on_progress), 0
    request.ledger_from = ledger_from
    waiting = Reminder(logger, "Waiting for a learner of %s. The request stays in the log if you stop this command.")
    away = Reminder(logger, "Connecting again. %s")
    while True:
        try:
            with holding_if_stopped(folder) as is_stopped:
                async with visit_run(config) as log:
                    await request.send(log, folder if is_stopped else None)
                    if is_stopped and not await request.answer(log):
                        from stream_rl.learner.loop import run_learner

                        await run_beside(run_learner(config, log, only_requests=True), request.watch(log))
                    if answer := await request.answer(log):
                        return answer
        except OutageError as error:
            if not request.is_sent and folder.identity() is None:  # else the address is right, and it rides this out
                raise
            away(error)
        await asyncio.sleep(_POLL)
        if request.is_sent and not request.is_begun and (polls := polls + 1) > _QUIET_POLLS:
            waiting(config.run.name)


class Request:
    def __init__(
        self, config: Config, record: Asked, on_progress: Callable[[Retracting], None] = lambda _: None
    ) -> None:
        self._on_progress = on_progress
        self._config = config
        self._topics = Topics(config.run.name)
        self._record = record
        self.ledger_from = 0
        self.is_sent = self.is_begun = False

    async def send(self, log: Log, stopped: RunFolder | None = None) -> None:
        """It does nothing once it has succeeded. A write that seemed to fail may be there twice, and counts once.

        A version that the folder of a `stopped` run lacks is refused here, which spares loading the model for that.
        """
        if self.is_sent:
            return
        ledger = await Ledger.read(log, self._topics, history=False)
        if ledger.latest is None:
            verb = {RollBack: "roll back", Promote: "promote", Retract: "retract"}[type(self._record)]
            raise InputError(f"The run has not started, so there is nothing to {verb}.")
        if not isinstance(record := self._record, Retract):
            refuse_if_tainted(record, ledger.tainted)
        at_hand = {UPSTREAM, ledger.latest.number, *ledger.pinned}
        if stopped and isinstance(record, RollBack):
            stopped.version_named(record.to)
        elif stopped and isinstance(record, Promote) and record.version not in at_hand:
            stopped.version_named(str(record.version))
        self.ledger_from = self.ledger_from or ledger.next_offset
        await ensure_topics(log, self._config)
        async with log.writer() as writer:
            await writer.write([Message(self._topics.control, CONTROL.encode(self._record), partition=0)])
        self.is_sent = True

    async def watch(self, log: Log) -> NoReturn:
        """Pass the progress on. The answer stays for whoever asks next."""
        while True:
            await asyncio.sleep(_QUIET_POLLS * _POLL)
            with contextlib.suppress(InputError):
                await self.answer(log)

    async def answer(self, log: Log) -> Answer | None:
        """None while there is none. A refusal is raised."""
        events = read_events(log, self._topics.weights, LEDGER, {0: self.ledger_from}, skip_deleted=True)
        async with contextlib.aclosing(events):
            async for record, event in events:
                answer = event.state.last_answer if isinstance(event, RunSnapshot) else event
                if isinstance(answer, Answer) and answer.request == self._record.id:
                    if isinstance(answer, Refused):
                        raise InputError(answer.reason)
                    if isinstance(answer, Retracting):
                        self.is_begun = True
                        self._on_progress(answer)
                    if not (isinstance(answer, Retracting) and answer.updates):
                        return answer
                self.ledger_from = record.offset + 1
        return None


@contextlib.contextmanager
def holding_if_stopped(folder: RunFolder) -> Iterator[bool]:
    """Whether the run's folder is here with no learner in it. No `train` can then start one until the block ends."""
    with contextlib.ExitStack() as held:
        try:
            if is_stopped := folder.check() is not None and not folder.has_a_learner():
                held.enter_context(folder.exclusive())
        except FolderInUseError:
            is_stopped = False
        yield is_stopped
