"""The monitor's arithmetic: it adds events to their group's tally, and tallies to the figures. It does no I/O.

A tally is the only thing stored, and adding an event to it twice changes nothing. So however often the log is
delivered, and wherever a monitor died, the figures are those of one pass over it.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from stream_rl.episodes import Ending
from stream_rl.stream.events import (
    AttemptStarted,
    Codec,
    EpisodeEnded,
    Event,
    GroupFailed,
    GroupRewarded,
    StepsEvent,
    StepTaken,
    TaskLabel,
    Try,
)
from stream_rl.stream.stats import UNKNOWN_SOURCE, TaskStats, WindowStats

_LISTED_TASKS = 100


class Sums(msgspec.Struct, array_like=True):
    episodes: int = 0
    correct: int = 0
    reward: float = 0.0
    steps: int = 0
    tokens: int = 0
    tool_errors: int = 0

    def add(self, other: "Sums") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class TryTally(msgspec.Struct, array_like=True):
    version: int
    sums: Sums


class GroupTally(Event, frozen=True):
    """A row of the monitor's table."""

    task: TaskLabel
    running: dict[int, dict[str, TryTally]] = msgspec.field(default_factory=dict)
    """For each episode that has not ended, its tries."""
    ended: dict[int, TryTally | None] = msgspec.field(default_factory=dict)
    """None for an episode that was not graded."""
    partition: int = 0
    awaiting: dict[int, tuple[Try, TryTally]] = msgspec.field(default_factory=dict)
    """The episodes that have ended, and lack their group's reward."""
    is_closed: bool = False
    """Whether the group has failed or has got its group reward, so that no later one counts."""

    @classmethod
    def starting_with(cls, event: StepsEvent, partition: int = 0) -> "GroupTally":
        label = event.task if isinstance(event, AttemptStarted) else None
        return cls(
            label or TaskLabel(event.group, event.group, UNKNOWN_SOURCE, event.group.startswith("v")),
            partition=partition,
        )

    def add(self, event: StepsEvent) -> bool:
        """Whether the event told anything new."""
        if isinstance(event, GroupFailed | GroupRewarded):
            return self._close(event)
        if not isinstance(event, StepTaken | EpisodeEnded) or event.of.episode in {*self.ended, *self.awaiting}:
            return False
        episode, name = event.of.episode, f"{event.of.attempt}/{event.of.retry}"
        tally = self.running.get(episode, {}).get(name)
        if isinstance(event, StepTaken):
            tally = tally or TryTally(event.step.version, Sums())
            if event.index != tally.sums.steps:  # a try's steps are written in order, so this is a repeat
                return False
            tally.sums.add(Sums(steps=1, tokens=event.step.sampled, tool_errors=event.step.tool_errors))
            self.running.setdefault(episode, {})[name] = tally
            return True
        if event.final:
            self.running.pop(episode, None)
            if tally is None or tally.sums.steps != event.steps or (event.ending.awaits_its_group and self.is_closed):
                self.ended[episode] = None
            elif event.ending.awaits_its_group:
                self.awaiting[episode] = event.of, tally
            else:
                self._end(episode, tally, event.ending)
        return event.final

    def _close(self, event: GroupFailed | GroupRewarded) -> bool:
        if self.is_closed:
            return False
        msgspec.structs.force_setattr(self, "is_closed", True)
        for episode, (of, tally) in self.awaiting.items():
            self._end(episode, tally, event.ending_of(of))
        self.awaiting.clear()
        return True

    def _end(self, episode: int, tally: TryTally, ending: Ending) -> None:
        tally.sums.add(Sums(episodes=1, correct=ending.correct, reward=ending.reward))
        self.ended[episode] = tally if ending.reason.graded and not self.task.is_imitated else None


TALLIES: Codec[GroupTally] = Codec(GroupTally, msgspec.json)


class Window(NamedTuple):
    source: str
    version: int
    validation: bool


class Totals:
    """The sums over all groups."""

    def __init__(self, tallies: Iterable[GroupTally] = ()) -> None:
        self.windows: defaultdict[Window, Sums] = defaultdict(Sums)
        self._tasks: defaultdict[str, Sums] = defaultdict(Sums)
        self._task_ids: dict[str, str] = {}
        for tally in tallies:
            for episode in tally.ended:
                self.count(tally, episode)

    def count(self, tally: GroupTally, episode: int) -> None:
        """Call it once for each episode that has ended."""
        if (ended := tally.ended[episode]) is None:
            return
        task = tally.task
        self.windows[Window(task.source, ended.version, task.validation)].add(ended.sums)
        if not task.validation:
            self._tasks[task.digest].add(ended.sums)
            self._task_ids[task.digest] = min(task.id, self._task_ids.get(task.digest, task.id))

    def forget(self, tally: GroupTally) -> None:
        """Take a group that leaves the table out of its task's figures. Those of its versions stay as they are."""
        if (sums := self._tasks.get(tally.task.digest)) is not None and not tally.task.validation:
            for ended in filter(None, tally.ended.values()):
                sums.episodes, sums.correct = sums.episodes - 1, sums.correct - ended.sums.correct
            if not sums.episodes:
                del self._tasks[tally.task.digest], self._task_ids[tally.task.digest]

    def forget_versions_below(self, version: int) -> None:
        for window in [window for window in self.windows if window.version < version]:
            del self.windows[window]

    def window_stats(self) -> list[WindowStats]:
        return [means(window, sums) for window, sums in self.windows.items()]

    def task_stats(self) -> TaskStats:
        tried = [(sums, self._task_ids[digest]) for digest, sums in self._tasks.items() if sums.episodes > 1]
        always = sorted((-sums.episodes, id) for sums, id in tried if sums.correct == sums.episodes)
        never = sorted((-sums.episodes, id) for sums, id in tried if sums.correct == 0)
        listed = ([id for _, id in tasks[:_LISTED_TASKS]] for tasks in (always, never))
        return TaskStats(len(always), len(tried) - len(always) - len(never), len(never), *listed)


def means(window: Window, sums: Sums) -> WindowStats:
    count = sums.episodes
    return WindowStats(
        *window, count, sums.reward / count, sums.correct / count, sums.tokens / count, sums.tool_errors / sums.steps
    )
