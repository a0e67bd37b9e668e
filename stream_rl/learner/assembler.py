"""Assembles steps into episodes, episodes into groups, and groups into batches. It does no I/O.

An episode is the first try that ends as final, with exactly the steps of that try. A group is complete once each of its
episodes has ended, or once it has failed, and no later event changes it. All of a group's events lie in one partition,
so their order is the same for every reader. It follows that a restarted learner assembles the very same batches again,
however often events were repeated and however many workers raced for a group.
"""

from dataclasses import dataclass, field

from stream_rl.episodes import EndReason, Episode, TokenStep
from stream_rl.stream.events import AttemptStarted, EpisodeEnded, Group, GroupFailed, Round, StepsEvent, StepTaken, Try


@dataclass
class AssembledGroup:
    group: Group
    started: bool = False
    failure: str = ""
    episodes: dict[int, tuple[Try, Episode]] = field(default_factory=dict)
    _partial: dict[Try, dict[int, TokenStep]] = field(default_factory=dict)

    @property
    def complete(self) -> bool:
        return bool(self.failure) or len(self.episodes) == self.group.episodes

    @property
    def ended(self) -> list[tuple[Try, Episode]]:
        return [self.episodes[index] for index in sorted(self.episodes)]

    @property
    def graded(self) -> list[tuple[Try, Episode]]:
        """The episodes that count for loss and baseline."""
        # Some episodes may end before they find out that the task is bad, and their rewards mean nothing.
        if self.failure or any(e.ending.reason is EndReason.BAD_TASK for _, e in self.ended):
            return []
        return [(of, e) for of, e in self.ended if e.ending.reason.graded]

    @property
    def why_failed(self) -> str:
        """Why none of the group's episodes can be trained on. It is empty if one can."""
        return (
            ""
            if self.graded
            else self.failure or next(e.ending.error for _, e in self.ended if not e.ending.reason.graded)
        )

    def add(self, event: StepsEvent) -> None:
        match event:
            case AttemptStarted():
                self.started = True
            case StepTaken():
                self._partial.setdefault(event.of, {}).setdefault(event.index, event.step)
            case EpisodeEnded():
                self._end(event)
            case GroupFailed():
                self.failure = event.reason
        if self.complete:
            self._partial.clear()

    def _end(self, event: EpisodeEnded) -> None:
        steps = self._partial.pop(event.of, {})
        if not event.final or event.of.episode in self.episodes or not 0 <= event.of.episode < self.group.episodes:
            return  # the first try that ends stands
        if len(steps) != event.steps or any(index not in steps for index in range(event.steps)):
            self.failure = f"the log lacks steps of episode {event.of.episode}"
        elif any(step.version < self.group.min_version for step in steps.values()):
            self.failure = f"a worker sampled it with weights older than version {self.group.min_version}"
        else:
            episode = Episode([steps[index] for index in range(event.steps)], event.ending)
            self.episodes[event.of.episode] = (event.of, episode)


class Assembler:
    def __init__(self) -> None:
        self._groups: dict[str, AssembledGroup] = {}
        self._rounds: dict[Round, list[AssembledGroup]] = {}

    def expect(self, group: Group) -> None:
        self._groups[group.id] = assembled = AssembledGroup(group)
        self._rounds.setdefault(group.round, []).append(assembled)

    def add(self, event: StepsEvent) -> bool:
        """Whether the event completed its group. Events of a group that is already complete change nothing."""
        assembled = self._groups.get(event.group)
        if assembled is None:
            return False
        assembled.add(event)
        if assembled.complete:
            del self._groups[event.group]
        return assembled.complete

    def groups(self, round: Round) -> list[AssembledGroup]:
        """A round's groups as they stand; none if it has not been admitted."""
        return self._rounds.get(round, [])

    def take(self, round: Round) -> list[AssembledGroup] | None:
        """A round's groups in admission order, once all are complete."""
        groups = self.groups(round)
        if not groups or len(groups) < groups[0].group.round_size or not all(g.complete for g in groups):
            return None
        return sorted(self._rounds.pop(round), key=lambda assembled: assembled.group.slot)
