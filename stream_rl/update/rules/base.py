"""What an advantage rule is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from stream_rl.config.learning import AlgorithmConfig
from stream_rl.stream.examples import Example, LoggedEpisode
from stream_rl.update.constraints import Masks
from stream_rl.update.samples import Sample, samples_of

Score = Callable[[Literal["start", "teacher"], list[Sample]], None]
"""Runs a model over samples, which gives them the column `<model>_logprobs` and, from a critic, `<model>_values`."""
Columns = Callable[[str], Tensor]
"""Gives a column for all the trained tokens of a row."""


class GradedEpisode(NamedTuple):
    samples: list[Sample]
    reward: float
    baseline: Hashable
    """The episodes that have the same one are compared with each other."""


GradedExample = list[GradedEpisode]


def graded_examples(examples: Sequence[Example], masks: Masks) -> list[GradedExample]:
    def graded(episode: LoggedEpisode, example: Example) -> GradedEpisode:
        given = episode, example.objective, episode.temperatures, episode.advantages
        samples = samples_of(*given, may_be_stale=example.may_be_stale, choices=masks.of(episode, example.objective))
        return GradedEpisode(samples, episode.ending.reward, (example.baseline, episode.role))

    return [[graded(episode, example) for episode in example.episodes] for example in examples]


def samples_in(*examples: GradedExample) -> list[Sample]:
    return [sample for example in examples for episode in example for sample in episode.samples]


class Rule(ABC):
    has_critic = False
    """Whether the policy needs a value head."""
    trains_every_sample = False
    """Whether a sample has a gradient although its `advantages` are all 0."""

    def __init__(self, algorithm: AlgorithmConfig) -> None:
        self.algorithm = algorithm

    @abstractmethod
    def credit(self, examples: list[GradedExample], score: Score) -> list[bool]:
        """Give every sample the column `advantages`, and return for each example whether it has any signal."""

    def advantages(self, given: Columns) -> Tensor:
        """What the loss uses. By now a row has its `start_logprobs`, which may have needed no pass of their own."""
        return given("advantages")
