"""What a worker knows about the groups on the partitions that it holds. It does no I/O.

A claim keeps two rules. It never lets the committed offset pass a group that is unfinished, so the next worker is given
every group that still needs work. And it knows how far it has seen the matching partition of `steps` without a gap, so
an attempt can first read what other workers wrote. It follows that no group is lost when a worker dies, and that no
episode which has ended is sampled again.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from stream_rl.episodes import TokenStep
from stream_rl.stream.events import (
    AttemptReleased,
    AttemptStarted,
    EpisodeEnded,
    GroupFailed,
    GroupRewarded,
    StepsEvent,
    StepTaken,
    Try,
)


@dataclass
class History:
    """What earlier attempts at a group left in the log."""

    unreleased: set[int] = field(default_factory=set)
    """The attempts whose workers died, of those that began since the group last got further.

    A task that kills its workers does so at the same point each time. Workers that are killed from outside do not.
    """
    finished: dict[int, tuple[int, EpisodeEnded]] = field(default_factory=dict)
    """For each episode that has ended, the first event that says so, with its offset."""
    is_closed: bool = False
    """Whether the group has failed, or has got its group reward."""
    retries: dict[int, int] = field(default_factory=dict)
    """For each episode, how many tries have failed."""
    _steps: dict[Try, list[TokenStep]] = field(default_factory=dict)
    _furthest: dict[int, int] = field(default_factory=dict)

    def add(self, offset: int, event: StepsEvent) -> None:
        match event:
            case AttemptStarted():
                self.unreleased.add(offset)
            case AttemptReleased():
                self.unreleased.discard(event.attempt)
            case StepTaken() if event.index == len(self._steps.setdefault(event.of, [])):
                self._steps[event.of].append(event.step)
                if event.index >= self._furthest.get(event.of.episode, 0):
                    self._furthest[event.of.episode] = event.index + 1
                    self.unreleased.clear()
            case EpisodeEnded(of=of):
                self._steps.pop(of, None)
                if event.final:
                    self.note_ending(offset, event)
                    self.unreleased.clear()
                else:
                    self.retries[of.episode] = max(self.retries.get(of.episode, 0), of.retry + 1)
            case GroupFailed() | GroupRewarded():
                self.is_closed = True
                self.finished.clear()  # their texts may be long

    def note_ending(self, offset: int, event: EpisodeEnded) -> None:
        """A worker knows of its own endings before it has read those that lie before them."""
        if not self.is_closed and offset <= self.finished.get(event.of.episode, (offset,))[0]:
            self.finished[event.of.episode] = offset, event

    @property
    def to_reward(self) -> list[EpisodeEnded]:
        """The graded episodes in their order, if any of them awaits its group's reward."""
        graded = [event for _, (_, event) in sorted(self.finished.items()) if event.ending.reason.graded]
        return graded if any(event.ending.awaits_its_group for event in graded) else []

    def logged_steps(self, episode: int, retry: int) -> list[TokenStep]:
        """The steps from which an episode can continue: those of its interrupted try that got furthest."""
        tries = (steps for of, steps in self._steps.items() if (of.episode, of.retry) == (episode, retry))
        return max([[], *tries], key=len).copy()


class Claim:
    """One partition of `tasks.ready`, for as long as this worker holds it."""

    def __init__(self, steps_offset: int) -> None:
        self.histories: defaultdict[str, History] = defaultdict(History)
        self.known = steps_offset
        """Each event below this offset of the matching `steps` partition was recalled, or is this worker's own."""
        self._unfinished: set[int] = set()
        self._next = 0
        self.committed = 0

    def recall(self, offset: int, event: StepsEvent) -> None:
        """Learn from an event of the `steps` partition."""
        if offset >= self.known:
            self.known = offset + 1
            self.histories[event.group].add(offset, event)

    def wrote(self, offset: int) -> None:
        """After a gap `known` stays behind: a worker that was taken for dead, or this one's stand-in, wrote there."""
        self.known += offset == self.known

    def begin(self, offset: int) -> bool:
        """Note that a group has arrived. Return False if it is only being delivered again, after a rebalance."""
        if offset < self._next:
            return False
        self._unfinished.add(offset)
        self._next = offset + 1
        return True

    def finish(self, offset: int, group: str) -> None:
        self._unfinished.remove(offset)
        self.histories.pop(group, None)

    @property
    def commit_point(self) -> int:
        """Groups finish out of order; everything below this offset is finished."""
        return min(self._unfinished, default=self._next)
