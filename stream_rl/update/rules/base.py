"""What an advantage rule is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor

from stream_rl.config.learning import AlgorithmConfig
from stream_rl.update.samples import Sample

Score = Callable[[Literal["start", "teacher"], list[Sample]], None]
"""Runs a model over samples, which gives them the column `<model>_logprobs` and, from a critic, `<model>_values`."""
Columns = Callable[[str], Tensor]
"""Gives a column for all the trained tokens of a row."""


class GradedGroup(NamedTuple):
    episodes: list[list[Sample]]
    """Each episode as its samples."""
    rewards: list[float]
    is_live: bool = False
    """A live group has one episode at most."""

    @property
    def samples(self) -> list[Sample]:
        return [sample for episode in self.episodes for sample in episode]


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
