"""PPO's rule: generalised advantage estimation from a critic."""

from stream_rl.algorithms.advantages import generalized_advantages, grpo_advantages
from stream_rl.update.rules.base import GradedGroup, Rule, Score
from stream_rl.update.samples import column, set_column


class Critic(Rule):
    """A group has signal if the critic was wrong anywhere in it."""

    has_critic = True
    trains_every_sample = True

    def credit(self, groups: list[GradedGroup], score: Score) -> list[bool]:
        algorithm = self.algorithm
        score("start", [sample for group in groups for sample in group.samples])
        for episode in (episode for group in groups for episode in group.episodes):
            rewards, values = column(episode, "rewards"), column(episode, "start_values")
            advantages, returns = generalized_advantages(rewards, values, algorithm.gamma, algorithm.gae_lambda)
            set_column(episode, "advantages", advantages)
            set_column(episode, "returns", returns)
        has_signal = [any(bool(s.columns["advantages"].any()) for s in group.samples) for group in groups]
        useful = [s for group, signal in zip(groups, has_signal, strict=True) if signal for s in group.samples]
        if useful and algorithm.normalize_std:
            set_column(useful, "advantages", grpo_advantages(column(useful, "advantages")))
        return has_signal
