"""Tells the console of `train` what becomes of feedback. It reads the log, since wasted feedback makes no update."""

import asyncio
import math
import time
from typing import NoReturn

from stream_rl.broker.log import Log, OutageError
from stream_rl.config import Config
from stream_rl.inspection.feedback_advice import feedback_status
from stream_rl.inspection.feedback_counts import in_words, read_tail
from stream_rl.launcher.progress import ProgressView
from stream_rl.runtime.errors import describe
from stream_rl.stream.ledger import Ledger
from stream_rl.stream.topics import Topics

_INTERVAL = 10.0
_TOTALS_EVERY = 60.0
_DEADLINE = 20.0


class FeedbackWatch:
    """It shows each problem when it arises, and the totals now and then while they change."""

    def __init__(self, config: Config, log: Log, view: ProgressView) -> None:
        self._serve, self._topics = config.serve, Topics(config.run.name)
        self._log = log
        self._view = view
        self._ledger = Ledger(self._topics.weights, history=False)
        self._causes: set[str] = set()
        self._totals, self._totals_at = "", -math.inf
        self._failure = ""

    async def follow(self) -> NoReturn:
        while True:
            await asyncio.sleep(_INTERVAL)
            await self.look()

    async def look(self, *, is_last: bool = False) -> None:
        try:
            async with asyncio.timeout(_DEADLINE):
                await self._show(is_last)
        except Exception as error:  # training must not end for the sake of a line on the console
            is_reported = isinstance(error, TimeoutError | OutageError) and not is_last  # by the broker's own watch
            if not is_reported and self._failure != describe(error):
                self._failure = describe(error)
                self._view.say(f"Feedback cannot be counted: {self._failure}", "yellow")

    async def _show(self, is_last: bool) -> None:
        log, topics = self._log, self._topics
        if not any([(await log.held_offsets(topic))[0].stop for topic in (topics.live, topics.rewards)]):
            return
        await self._ledger.read_on(log)
        status = feedback_status(self._serve, self._ledger, await read_tail(log, topics, self._ledger.traffic))
        if status is None:
            return
        totals, now = in_words(status.outcomes), time.monotonic()
        new = [problem for problem in status.problems if is_last or problem.cause not in self._causes]
        is_due = totals != self._totals and (bool(new) or now - self._totals_at >= _TOTALS_EVERY)
        if totals and (is_due or is_last):
            self._view.say(f"feedback {'in all' if is_last else 'so far'}: {totals}")
            self._totals, self._totals_at = totals, now
        for problem in new:
            self._view.say(f"{problem.what} {problem.advice}", "yellow")
        self._causes = {problem.cause for problem in status.problems}
