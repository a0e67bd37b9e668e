"""What an advantage rule is given, and what it must do."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor

from stream_rl.config.learning import AlgorithmConfig
from stream_rl.episodes import Episode, Objective
from stream_rl.stream.examples import Example
from stream_rl.update.constraints import Masks
from stream_rl.update.samples import Sample, samples_of

Score = Callable[[Literal["start", "teacher"], list[Sample]], None]
"""Runs a model over samples, which gives them the column `<model>_logprobs` and, from a critic, `<model>_values`."""
Columns = Callable[[str], Tensor]
"""Gives a column for all the trained tokens of a row."""


class GradedEpisode(NamedTuple):
    """One role's part in an episode. Without roles, that is all of it."""

    samples: list[Sample]
    whole: Episode
    role: str
    objective: Objective
    baseline: str
    """The episodes that have the same one and the same role are compared with each other."""

    @property
    def reward(self) -> float:
        return self.whole.ending.reward_of(self.role) if self.whole.steps else self.whole.ending.reward


GradedGroup = list[GradedEpisode]
"""One role's part in an example. It lacks the episodes in which that role made no reply, and is never empty."""


def graded_groups(example: Example, masks: Masks) -> list[GradedGroup]:
    """One for each role."""
    groups = defaultdict[str, GradedGroup](list)
    for episode in example.episodes:
        given = episode, example.objective, episode.temperatures, episode.advantages
        choices = masks.of(episode, example.objective)
        for role in dict.fromkeys(step.role_name for step in episode.steps) or [""]:
            samples = samples_of(*given, role=role, may_be_stale=example.may_be_stale, choices=choices)
            groups[role].append(GradedEpisode(samples, episode, role, example.objective, example.baseline))
    return list(groups.values())


def samples_in(*groups: GradedGroup) -> list[Sample]:
    return [sample for group in groups for episode in group for sample in episode.samples]


class Rule(ABC):
    has_critic = False
    """Whether the policy needs a value head."""
    trains_every_sample = False
    """Whether a sample has a gradient although its `advantages` are all 0."""

    def __init__(self, algorithm: AlgorithmConfig) -> None:
        self.algorithm = algorithm

    @abstractmethod
    def credit(self, groups: list[GradedGroup], score: Score) -> list[bool]:
        """Give every sample the column `advantages`, and return for each group whether it has any signal."""

    def advantages(self, given: Columns) -> Tensor:
        """What the loss uses. By now a row has its `start_logprobs`, which may have needed no pass of their own."""
        return given("advantages")
