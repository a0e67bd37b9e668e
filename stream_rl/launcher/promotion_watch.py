"""Tells the console of `train` how versions are checked, and when a canary starts. Neither has a row of metrics."""

import asyncio
import shlex
from typing import NoReturn

from stream_rl.broker.log import Log, OutageError
from stream_rl.config import Config
from stream_rl.episodes import version_in_words
from stream_rl.inspection.promotion import checks_in_words
from stream_rl.launcher.progress import ProgressView
from stream_rl.runtime.errors import describe
from stream_rl.runtime.retrying import retry
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.ledger_events import CanaryStarted, LedgerEvent, RunOpened

_INTERVAL = 1.0
_LONGEST_WAIT = _DEADLINE = 20.0


class PromotionWatch:
    def __init__(self, config: Config, log: Log, ledger: Ledger, view: ProgressView) -> None:
        """It reads `ledger` on, and tells of nothing that is in it already."""
        self._config = config
        self._log = log
        self._ledger = ledger
        self._view = view
        self._has_told_the_checks = False
        self._failure = ""

    async def follow(self) -> NoReturn:
        async def read() -> NoReturn:
            async with self._ledger.following(self._log) as follower:
                while True:
                    await follower.catch_up(self._tell)
                    await asyncio.sleep(_INTERVAL)

        # Any error is tried again, because training must not end for the sake of a line on the console.
        await retry(read, Exception, longest_wait=_LONGEST_WAIT, on_failure=self._complain)

    async def conclude(self) -> None:
        """Say how to serve the run's last weights, if gateways do not."""
        try:
            async with asyncio.timeout(_DEADLINE), self._ledger.following(self._log) as follower:
                await follower.catch_up(self._tell)
        except (TimeoutError, OutageError) as error:
            self._view.say(f"The promoted version cannot be read: {describe(error)}", "yellow")
            return
        newest, served, run = self._ledger.latest, self._ledger.served, shlex.quote(str(self._config.run.dir))
        if newest and served and newest.weights != served.weights:
            self._view.say(
                f"Gateways serve {version_in_words(served.number)}, and not the newest, which the run's model/ holds.\n"
                f"  To serve that one all the same: stream-rl promote {run} --version {newest.number}"
                + f"\n  To write the served one out:    stream-rl export {run} --version promoted"
                * (not self._ledger.serves_upstream),
                "yellow",
            )

    def _tell(self, event: LedgerEvent) -> None:
        if isinstance(event, RunOpened) and event.gate and not self._has_told_the_checks:
            self._view.say(checks_in_words(self._config.serve, event, serves_upstream=self._ledger.serves_upstream))
            self._has_told_the_checks = True
        elif isinstance(event, CanaryStarted):
            self._view.refresh()  # the update and the verdicts that led to it come first
            self._view.say(f"version {event.version} is the candidate, with {event.share:.0%} of the episodes", "bold")

    def _complain(self, error: BaseException) -> None:
        if not isinstance(error, OutageError) and self._failure != describe(error):  # the broker has its own watch
            self._failure = describe(error)
            self._view.say(f"Canaries cannot be shown: {self._failure}", "yellow")
