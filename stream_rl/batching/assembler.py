"""Assembles steps into episodes, and episodes into groups. It does no I/O.

An episode is the first try that ends as final, with exactly the steps of that try. A group is complete once each of its
episodes has ended and has its reward, or once it has failed, and no later event changes it. All of a group's events lie
in one partition, so their order is the same for every reader. It follows that a restarted learner assembles the very
same groups again, however often events were repeated and however many workers raced for a group.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from stream_rl.episodes import EndReason, TokenStep
from stream_rl.stream.events import (
    AttemptStarted,
    EpisodeEnded,
    Group,
    GroupFailed,
    GroupRewarded,
    Position,
    StepsEvent,
    StepTaken,
    Try,
)
from stream_rl.stream.examples import Example, LoggedEpisode, StepsPointer

_DAY = 86_400.0


@dataclass
class AssembledGroup:
    group: Group
    started: bool = False
    failure: str = ""
    cut_short: str = ""
    """Why it will get no further episodes, if those that it has count all the same."""
    waited: float = 0.0
    """The most seconds that one of its episodes spent outside the sampler, and those that its group reward took."""
    last_error: str = ""
    """Why a try failed that is being repeated."""
    position: Position | None = None
    """Where it lies in `tasks.ready`."""
    episodes: dict[int, LoggedEpisode] = field(default_factory=dict)
    _awaiting: dict[Try, LoggedEpisode] = field(default_factory=dict)
    """Those that have ended, and lack their group's reward. No reader sees them before they have it."""
    _partial: dict[Try, dict[int, TokenStep]] = field(default_factory=dict)

    @property
    def complete(self) -> bool:
        return bool(self.failure or self.cut_short) or len(self.episodes) == self.group.episodes

    @property
    def awaits_only_its_reward(self) -> bool:
        return not self.complete and len(self.episodes) + len(self._awaiting) == self.group.episodes

    def example(self) -> Example:
        """The group as an update takes it."""
        group, ended = self.group, [self.episodes[index] for index in sorted(self.episodes)]
        # Some episodes may end before they find out that the task is bad, and their rewards mean nothing.
        is_void = self.failure or any(episode.ending.reason is EndReason.BAD_TASK for episode in ended)
        errors = (episode.ending.error for episode in ended if not episode.ending.reason.graded)
        return Example(
            id=group.task_id,
            source="demonstrations" if group.is_imitated else "tasks",
            objective="imitate" if group.is_imitated else "reinforce",
            baseline=group.id,
            ended=ended,
            episodes=[] if is_void else [episode for episode in ended if episode.ending.reason.graded],
            problem=self.failure or next(errors, self.cut_short),
            group=group,
            is_cut_short=bool(self.cut_short),
        )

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
                self._settle(event)
            case GroupFailed():
                self.failure = event.reason
                self._settle(event)
            case GroupRewarded():
                self.waited = min(self.waited + max(0.0, event.waited), _DAY)
                self._settle(event)
                if not self.complete:
                    self.cut_short = event.cut_short or "it was rewarded before all its episodes had ended"
        if self.complete:
            self._partial.clear()

    def _settle(self, event: GroupFailed | GroupRewarded) -> None:
        """The group's reward takes the place of the steps' own too, or a critic would learn those in its place."""
        for of, episode in self._awaiting.items():
            steps = [replace(step, reward=0.0) for step in episode.steps]
            self.episodes[of.episode] = replace(episode, steps=steps, ending=event.ending_of(of))
        self._awaiting.clear()

    def _end(self, event: EpisodeEnded) -> None:
        steps = self._partial.pop(event.of, {})
        self.last_error = "" if event.final else event.ending.error
        number = event.of.episode
        has_ended = number in self.episodes or any(of.episode == number for of in self._awaiting)
        if not event.final or has_ended or not 0 <= number < self.group.episodes:
            return  # the first try that ends stands
        if len(steps) != event.steps or any(index not in steps for index in range(event.steps)):
            self.failure = f"the log lacks steps of episode {number}"
        elif any(step.version < self.group.min_version for step in steps.values()):
            self.failure = f"a worker sampled it with weights older than version {self.group.min_version}"
        else:
            in_order, pointer = [steps[index] for index in range(event.steps)], StepsPointer(event.of)
            episode = LoggedEpisode(in_order, event.ending, pointer, self.group.sampling)
            if event.ending.awaits_its_group:
                self._awaiting[event.of] = episode
            else:
                self.episodes[number] = episode
            self.waited = max(self.waited, min(event.waited, _DAY))


def progress_of(activity: str, groups: list[AssembledGroup], needed: int) -> str:
    """How far these groups have come, in words for the learner's status line."""
    running = [assembled for assembled in groups if assembled.started and not assembled.complete]
    if not running:
        return "waiting for a worker"
    if all(assembled.awaits_only_its_reward for assembled in running):
        return "waiting for agent.group_reward_fn"
    if all(assembled.last_error for assembled in running):
        return f"waiting for episodes that are tried again, because {running[0].last_error}"
    done = min(len(groups) - sum(not assembled.complete for assembled in groups), needed - 1)
    return f"{activity}: {done} of {needed} groups done"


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
