"""PPO's rule: generalised advantage estimation from a critic."""

import itertools

from stream_rl.algorithms.advantages import generalized_advantages, grpo_advantages
from stream_rl.update.rules.base import GradedExample, Rule, Score, samples_in
from stream_rl.update.samples import column, set_column


class Critic(Rule):
    """An example has signal if the critic was wrong anywhere in it."""

    has_critic = True
    trains_every_sample = True

    def credit(self, examples: list[GradedExample], score: Score) -> list[bool]:
        algorithm = self.algorithm
        score("start", samples_in(*examples))
        for episode in (episode.samples for example in examples for episode in example if episode.samples):
            rewards, values = column(episode, "rewards"), column(episode, "start_values")
            advantages, returns = generalized_advantages(rewards, values, algorithm.gamma, algorithm.gae_lambda)
            set_column(episode, "advantages", advantages)
            set_column(episode, "returns", returns)
        has_signal = [any(bool(s.columns["advantages"].any()) for s in samples_in(example)) for example in examples]
        useful = samples_in(*itertools.compress(examples, has_signal))
        if useful and algorithm.normalize_std:
            set_column(useful, "advantages", grpo_advantages(column(useful, "advantages")))
        return has_signal
