"""What the ledger says was decided about each live episode and each piece of feedback, from a snapshot on."""

import bisect
from collections import Counter
from operator import itemgetter

import msgspec

from stream_rl.stream.canary import Vote
from stream_rl.stream.examples import LivePointer, Result
from stream_rl.stream.ledger_events import LedgerEvent, Retracting, RunOpened, RunSnapshot, Skipped, Updated
from stream_rl.stream.traffic_state import TrafficProgress, TrafficState, results_in


class Take(msgspec.Struct, frozen=True, gc=False):
    """A live episode in one of an update's examples."""

    update: int
    pointer: LivePointer
    result: Result
    progress: TrafficProgress
    was_used: bool = True
    """It was not if it was set aside."""


class TrafficHistory:
    """Give it the ledger's events after `start`, in order. `window` is used until a learner has opened the run."""

    def __init__(self, start: RunSnapshot | None, window: float) -> None:
        self.before = before = start.state.traffic if start else TrafficState()
        waiting = start.feedback.offsets.tolist() if start else []
        self.was_waiting = {offset for offset in waiting if offset < before.feedback_until}
        """The snapshot's totals cover all other feedback before its `feedback_until`."""
        self.feedback_until, self.waiting = before.feedback_until, before.waiting
        self.silence_from, self.closed_until = before.silence_from, before.closed_until
        self.takes: list[Take] = []
        self.votes: dict[int, list[Vote]] = {}
        """Those of each update that has any."""
        self.decided: dict[int, str] = {}
        """For each piece of feedback, its example's result or the reason that it was passed over for."""
        self.decided_twice: set[int] = set()
        self.closed_untaken = Counter[str]()
        """The results of the closed episodes that no update took. The ledger does not say which those were."""
        self.retractions, self.taken_back = list(before.retractions), Counter(before.taken_back)
        self._last_retraction = start.state.last_retraction if start else None
        self._windows = list(before.windows)
        self._window = start.state.opened.reward_window if start and start.state.opened else window

    def add(self, event: LedgerEvent) -> None:
        if isinstance(event, RunOpened):
            self._window = event.reward_window
        if isinstance(event, Retracting):
            if event.rule and not (self._last_retraction and self._last_retraction.request == event.request):
                self.retractions.append(event.rule)
                self.taken_back.update(event.outcomes)
            self._last_retraction = event
        if not isinstance(event, Updated | Skipped) or (progress := event.traffic) is None:
            return
        self.feedback_until, self.waiting = progress.feedback_until, progress.waiting
        self.silence_from = progress.silence_from
        if self._windows and self._windows[-1][1] == progress.window:
            self._windows.pop()
        self._windows.append((progress.until, progress.window))
        if progress.closes:
            self.closed_until = progress.until
            self.closed_untaken.update(progress.skipped)
        decided: list[tuple[int, str]] = [(at, why) for why, offsets in progress.passed.items() for at in offsets]
        if isinstance(event, Updated):
            decided += results_in(event.examples)[1].items()
            self.votes |= {event.version.number: progress.votes} if progress.votes else {}
            self.takes += (
                Take(event.version.number, pointer, outcome.result, progress, pointer in outcome.episodes)
                for outcome in event.examples
                for pointer in (*outcome.episodes, *outcome.left_out)
                if isinstance(pointer, LivePointer)
            )
        for offset, decision in decided:
            if offset in self.decided or self.is_counted(offset):
                self.decided_twice.add(offset)
            else:
                self.decided[offset] = decision

    def is_counted(self, offset: int) -> bool:
        """Whether this feedback had its outcome before the snapshot, which does not say what that was."""
        return offset < self.before.feedback_until and offset not in self.was_waiting

    def window_at(self, offset: int) -> float:
        era = bisect.bisect_right(self._windows, offset, key=itemgetter(0))
        return self._windows[era][1] if era < len(self._windows) else self._window
