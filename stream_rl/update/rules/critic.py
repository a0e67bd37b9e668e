"""PPO's rule: generalised advantage estimation from a critic."""

import itertools
from collections import defaultdict

from stream_rl.algorithms.advantages import generalized_advantages, grpo_advantages
from stream_rl.update.rules.base import GradedGroup, Rule, Score, samples_in
from stream_rl.update.samples import Sample, column, set_column


class Critic(Rule):
    """A group has signal if the critic was wrong anywhere in it. For one role, the others' replies take no time."""

    has_critic = True
    trains_every_sample = True

    def credit(self, groups: list[GradedGroup], score: Score) -> list[bool]:
        algorithm = self.algorithm
        score("start", samples_in(*groups))
        for episode in (episode.samples for group in groups for episode in group if episode.samples):
            rewards, values = column(episode, "rewards"), column(episode, "start_values")
            advantages, returns = generalized_advantages(rewards, values, algorithm.gamma, algorithm.gae_lambda)
            set_column(episode, "advantages", advantages)
            set_column(episode, "returns", returns)
        has_signal = [any(bool(s.columns["advantages"].any()) for s in samples_in(group)) for group in groups]
        if algorithm.normalize_std:  # role by role, or the one with the larger rewards would drown the others
            by_role = defaultdict[str, list[Sample]](list)
            for group in itertools.compress(groups, has_signal):
                by_role[group[0].role] += samples_in(group)
            for samples in by_role.values():
                set_column(samples, "advantages", grpo_advantages(column(samples, "advantages")))
        return has_signal
