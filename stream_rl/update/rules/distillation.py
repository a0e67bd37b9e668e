"""On-policy distillation: a teacher grades each token that the student drew."""

from torch import Tensor

from stream_rl.config.learning import AlgorithmConfig
from stream_rl.update.rules.base import Columns, GradedGroup, Rule, Score, samples_in


class Distillation(Rule):
    """It adds to the advantages of another rule. Every token has signal, whatever the rewards."""

    trains_every_sample = True

    def __init__(self, algorithm: AlgorithmConfig, from_rewards: Rule) -> None:
        super().__init__(algorithm)
        self._from_rewards = from_rewards
        self.has_critic = from_rewards.has_critic

    def credit(self, groups: list[GradedGroup], score: Score) -> list[bool]:
        self._from_rewards.credit(groups, score)
        score("teacher", samples_in(*groups))
        return [bool(samples_in(group)) for group in groups]

    def advantages(self, given: Columns) -> Tensor:
        lead = given("teacher_logprobs") - given("start_logprobs")
        return self._from_rewards.advantages(given) + self.algorithm.teacher_coef * lead
