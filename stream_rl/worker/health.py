"""Tells an outage of a judge or a tool from a fault in one task, so that an outage costs time and not tasks.

A failed try counts against its episode unless there is a reason to think that the fault lies elsewhere. One reason is
the error itself, such as a refused connection. The other is that most of the recent tasks have failed alike. The worker
is then paused: it starts no new group, and repeats one episode at a time until one succeeds. Either reason excuses an
episode for five minutes, and both together do for as long as they last. So a task that can never work does fail in the
end, and a judge that is away for a day loses no task.
"""

import asyncio
import contextlib
import logging
import math
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable

from stream_rl.episodes import MAX_TRIES, Ending, EndReason
from stream_rl.rollout.guards import HELD_UP
from stream_rl.runtime.errors import kind_of
from stream_rl.worker.metrics import WORKER

BENEFIT_OF_THE_DOUBT = 300.0
FIRST_WAIT = 1.0
_LONGEST_WAIT = 5.0
logger = logging.getLogger(__name__)


class Health:
    def __init__(self, batch_size: int) -> None:
        self._window = min(max(batch_size, 4), 16)
        self._recent: OrderedDict[str, str] = OrderedDict()
        """For each of the last groups, the kind of error that its last try ended with, or nothing if it was graded."""
        self._has_worked = False
        self._probing = asyncio.Lock()
        self.problem = ""
        """Why the worker is paused. It is empty while it is not."""
        self.has_graded = False
        """Whether an episode has succeeded in this very process."""
        self.is_draining = False
        """Whether the worker starts no further group, because it is about to restart."""
        self.on_resume: Callable[[], None] = lambda: None

    def record(self, group: str, ending: Ending, *, run_has_worked: bool) -> None:
        """In a run in which nothing has worked yet, an error is more likely a mistake, and pauses nothing."""
        if not ending.reason.graded and ending.reason not in (EndReason.ENV_ERROR, EndReason.ENV_TIMEOUT):
            return
        if ending.error == HELD_UP:
            return
        self.has_graded |= ending.reason.graded
        self._has_worked |= run_has_worked or (ending.reason.graded and not ending.awaits_its_group)
        self._recent.pop(group, None)
        self._recent[group] = "" if ending.reason.graded else kind_of(ending.error)
        if len(self._recent) > self._window:
            self._recent.popitem(last=False)
        if ending.reason.graded and self.problem:
            logger.warning("An episode has succeeded, so this worker takes tasks again.")
            self._recent = OrderedDict.fromkeys(self._recent, "")
            self.problem = WORKER.paused = ""
            self.on_resume()
        elif not ending.reason.graded and self._has_worked and not self.problem:
            alike = Counter(self._recent.values())[self._recent[group]]
            if alike > max(1, len(self._recent) / 2):
                self.problem = WORKER.paused = ending.error
                logger.warning(
                    "Most episodes fail alike, so this worker takes no tasks until one succeeds: %s.", ending.error
                )

    def excuses(self, ending: Ending, failing_for: float) -> bool:
        """Whether this failed try is not to count, given how many seconds ago its episode first failed."""
        if ending.reason is EndReason.SAMPLER_ERROR:
            return False
        if ending.error == HELD_UP:
            return True
        reasons = ending.outage + bool(self.problem)
        return reasons == 2 or (reasons == 1 and failing_for < BENEFIT_OF_THE_DOUBT)

    @contextlib.asynccontextmanager
    async def next_try(self, failures: int, *, excused: bool) -> AsyncIterator[None]:
        """Wait before an episode is tried again. While the worker is paused, excused episodes take turns."""
        await asyncio.sleep(min(FIRST_WAIT * 2 ** min(failures - 1, 10), _LONGEST_WAIT))
        if excused and self.problem:
            async with self._probing:
                if self.problem:
                    await asyncio.sleep(FIRST_WAIT)
                    yield
                    return
        yield


class Tries:
    """The tries at one episode, or at one group's reward."""

    def __init__(self, health: Health, group: str, *, run_has_worked: bool) -> None:
        self._health = health
        self._group = group
        self._run_has_worked = run_has_worked
        self._made = self._counted = 0
        self._failing_since = math.inf
        self.is_excused = False
        """Whether the last failure does not count."""

    def next(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._health.next_try(self._made, excused=self.is_excused) if self._made else contextlib.nullcontext()

    def record(self, ending: Ending) -> None:
        """Call it within `next`, so that whoever has the next turn knows whether the worker is still paused."""
        self._made += 1
        self._health.record(self._group, ending, run_has_worked=self._run_has_worked)

    def was_the_last(self, ending: Ending) -> bool:
        """Count a try. It is the last unless it failed, and then if it is the third to do so without an excuse."""
        now = asyncio.get_running_loop().time()
        self._failing_since = min(self._failing_since, now)
        self.is_excused = self._health.excuses(ending, now - self._failing_since)
        self._counted += not self.is_excused
        return not ending.reason.worth_retrying or self._counted == MAX_TRIES
