"""Assembles steps into episodes, and episodes into groups. It does no I/O.

An episode is the first try that ends as final, with exactly the steps of that try. A group is complete once each of its
episodes has ended, or once it has failed, and no later event changes it. All of a group's events lie in one partition,
so their order is the same for every reader. It follows that a restarted learner assembles the very same groups again,
however often events were repeated and however many workers raced for a group.
"""

import itertools
from dataclasses import dataclass, field

from stream_rl.episodes import EndReason, Episode, TokenStep
from stream_rl.stream.events import (
    AttemptStarted,
    EpisodeEnded,
    Group,
    GroupFailed,
    Position,
    StepsEvent,
    StepTaken,
    Try,
)

_DAY = 86_400.0


@dataclass
class AssembledGroup:
    group: Group
    started: bool = False
    failure: str = ""
    cut_short: str = ""
    """Why it will get no further episodes, if those that it has count all the same."""
    waited: float = 0.0
    """The longest that one of its episodes spent outside the sampler, in seconds."""
    last_error: str = ""
    """Why a try failed that is being repeated."""
    set_aside: dict[Try, str] = field(default_factory=dict)
    """The episodes that cannot be trained on, each with the reason."""
    position: Position | None = None
    """Where it lies in `tasks.ready`."""
    is_live: bool = False
    """Whether it stands for one episode that a gateway served, and not for a task."""
    latencies: list[float] = field(default_factory=list)
    """How many seconds each of such an episode's replies took."""
    episodes: dict[int, tuple[Try, Episode]] = field(default_factory=dict)
    _partial: dict[Try, dict[int, TokenStep]] = field(default_factory=dict)

    @property
    def complete(self) -> bool:
        return bool(self.failure or self.cut_short) or len(self.episodes) == self.group.episodes

    @property
    def ended(self) -> list[tuple[Try, Episode]]:
        return [self.episodes[index] for index in sorted(self.episodes)]

    @property
    def graded(self) -> list[tuple[Try, Episode]]:
        """The episodes that count for loss and baseline."""
        # Some episodes may end before they find out that the task is bad, and their rewards mean nothing.
        if self.failure or any(e.ending.reason is EndReason.BAD_TASK for _, e in self.ended):
            return []
        return [(of, e) for of, e in self.ended if e.ending.reason.graded and of not in self.set_aside]

    @property
    def why_failed(self) -> str:
        """Why none of the group's episodes can be trained on. It is empty if one can."""
        return "" if self.graded else self.failure or self.why_incomplete

    @property
    def why_incomplete(self) -> str:
        """Why one of its episodes is not trained on. It is empty if all are."""
        errors = (episode.ending.error for _, episode in self.ended if not episode.ending.reason.graded)
        return next(itertools.chain(errors, self.set_aside.values()), self.cut_short)

    def add(self, event: StepsEvent) -> None:
        match event:
            case AttemptStarted():
                self.started = True
            case StepTaken():
                self._partial.setdefault(event.of, {}).setdefault(event.index, event.step)
            case EpisodeEnded():
                self._end(event)
            case GroupFailed(keeps_episodes=True):
                self.cut_short = event.reason
            case GroupFailed():
                self.failure = event.reason
        if self.complete:
            self._partial.clear()

    def _end(self, event: EpisodeEnded) -> None:
        steps = self._partial.pop(event.of, {})
        self.last_error = "" if event.final else event.ending.error
        if not event.final or event.of.episode in self.episodes or not 0 <= event.of.episode < self.group.episodes:
            return  # the first try that ends stands
        if len(steps) != event.steps or any(index not in steps for index in range(event.steps)):
            self.failure = f"the log lacks steps of episode {event.of.episode}"
        elif any(step.version < self.group.min_version for step in steps.values()):
            self.failure = f"a worker sampled it with weights older than version {self.group.min_version}"
        else:
            episode = Episode([steps[index] for index in range(event.steps)], event.ending)
            self.episodes[event.of.episode] = (event.of, episode)
            self.waited = max(self.waited, min(event.waited, _DAY))


class Assembler:
    def __init__(self) -> None:
        self._incomplete: dict[str, AssembledGroup] = {}

    def expect(self, group: Group) -> AssembledGroup:
        """The group as it will fill up."""
        self._incomplete[group.id] = AssembledGroup(group)
        return self._incomplete[group.id]

    def add(self, event: StepsEvent) -> AssembledGroup | None:
        """The group, if this event completed it. Events of a group that is already complete change nothing."""
        if (assembled := self._incomplete.get(event.group)) is None:
            return None
        assembled.add(event)
        return self._incomplete.pop(event.group) if assembled.complete else None
