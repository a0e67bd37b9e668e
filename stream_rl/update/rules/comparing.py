"""The rules that compare an episode's reward with those of others: GRPO, RLOO and a user's own."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import Tensor

from stream_rl.algorithms.advantages import grpo_advantages, rloo_advantages
from stream_rl.config.learning import AlgorithmConfig
from stream_rl.config.references import resolve
from stream_rl.runtime.errors import InputError, describe
from stream_rl.update.rules.base import GradedEpisode, GradedExample, Rule, Score


class ComparingRule(Rule):
    """The episodes of one baseline are compared with each other, and have signal if any of them differs."""

    @abstractmethod
    def compare(self, rewards: Tensor) -> Tensor:
        """One advantage for each episode."""

    def credit(self, examples: list[GradedExample], score: Score) -> list[bool]:
        by_baseline = defaultdict[Hashable, list[GradedEpisode]](list)
        for episode in (episode for example in examples for episode in example):
            if not any(sample.has_feedback for sample in episode.samples):
                by_baseline[episode.baseline].append(episode)
        has_signal = {baseline: self._credit_together(episodes) for baseline, episodes in by_baseline.items()}
        return [any(has_signal.get(episode.baseline) for episode in example) for example in examples]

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
