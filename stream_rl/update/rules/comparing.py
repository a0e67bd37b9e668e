"""The rules that compare an episode's reward with those of others: GRPO, RLOO and a user's own."""

from abc import abstractmethod
from collections import defaultdict

import torch
from torch import Tensor

from stream_rl.algorithms.advantages import grpo_advantages, rloo_advantages
from stream_rl.config.learning import AlgorithmConfig
from stream_rl.config.references import resolve
from stream_rl.runtime.errors import InputError, describe
from stream_rl.update.rules.base import GradedEpisode, GradedGroup, Rule, Score


class ComparingRule(Rule):
    """The episodes of one baseline and role are compared with each other, and have signal if any of them differs."""

    @abstractmethod
    def compare(self, rewards: Tensor) -> Tensor:
        """One advantage for each episode."""

    def credit(self, groups: list[GradedGroup], score: Score) -> list[bool]:
        peers = defaultdict[tuple[str, str], list[GradedEpisode]](list)
        for episode in (episode for group in groups for episode in group):
            if not any(sample.has_feedback for sample in episode.samples):
                peers[episode.baseline, episode.role].append(episode)
        has_signal = {key: self._credit_together(episodes) for key, episodes in peers.items()}
        return [has_signal.get((group[0].baseline, group[0].role), False) for group in groups]

    def _credit_together(self, episodes: list[GradedEpisode]) -> bool:
        advantages = self.compare(torch.tensor([episode.reward for episode in episodes], dtype=torch.float64)).float()
        for episode, advantage in zip(episodes, advantages, strict=True):
            for sample in episode.samples:
                sample.columns["advantages"] = advantage.expand(len(sample.trained))
        return bool(advantages.any())


class Grpo(ComparingRule):
    def compare(self, rewards: Tensor) -> Tensor:
        return grpo_advantages(rewards, normalize_std=self.algorithm.normalize_std)


class Rloo(ComparingRule):
    def compare(self, rewards: Tensor) -> Tensor:
        return rloo_advantages(rewards)


class OwnRule(ComparingRule):
    """The function that `algorithm.advantage` names."""

    def __init__(self, algorithm: AlgorithmConfig) -> None:
        super().__init__(algorithm)
        self._function = resolve(algorithm.advantage or "")

    def compare(self, rewards: Tensor) -> Tensor:
        name = f"algorithm.advantage {self.algorithm.advantage}"
        try:
            advantages = torch.as_tensor(self._function(rewards))
        except Exception as error:
            raise InputError(f"{name} raised {describe(error)}") from error
        if advantages.shape != rewards.shape:
            raise InputError(f"{name} must give one number an episode, not {tuple(advantages.shape)}.")
        return advantages
