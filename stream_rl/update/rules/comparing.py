"""The rules that compare an episode's reward with those of others: GRPO and RLOO. own.py has a user's."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from stream_rl.algorithms.advantages import grpo_advantages, rloo_advantages
from stream_rl.update.rules.base import GradedEpisode, GradedGroup, Rule, Score
from stream_rl.update.samples import set_column


class ComparingRule(Rule):
    """The episodes of one baseline and role are compared with each other, and have signal if any of them differs."""

    @abstractmethod
    def compare(self, rewards: Tensor, episodes: list[GradedEpisode]) -> Iterable[Tensor]:
        """For each episode one advantage, or one for each of its trained tokens."""

    def credit(self, groups: list[GradedGroup], score: Score) -> list[bool]:
        peers = defaultdict[tuple[str, str], list[GradedEpisode]](list)
        for episode in (episode for group in groups for episode in group):
            if not any(sample.has_feedback for sample in episode.samples):
                peers[episode.baseline, episode.role].append(episode)
        has_signal = {key: self._credit_together(episodes) for key, episodes in peers.items()}
        return [has_signal.get((group[0].baseline, group[0].role), False) for group in groups]

    def _credit_together(self, episodes: list[GradedEpisode]) -> bool:
        rewards = torch.tensor([episode.reward for episode in episodes], dtype=torch.float64)
        advantages = [one.float() for one in self.compare(rewards, episodes)]
        for episode, own in zip(episodes, advantages, strict=True):
            if tokens := sum(len(sample.trained) for sample in episode.samples):
                set_column(episode.samples, "advantages", own.expand(tokens))
        return any(bool(one.any()) for one in advantages)


class Grpo(ComparingRule):
    def compare(self, rewards: Tensor, episodes: list[GradedEpisode]) -> Tensor:
        return grpo_advantages(rewards, normalize_std=self.algorithm.normalize_std)


class Rloo(ComparingRule):
    def compare(self, rewards: Tensor, episodes: list[GradedEpisode]) -> Tensor:
        return rloo_advantages(rewards)
