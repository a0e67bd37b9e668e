"""Gives each trained token its advantage: from its group, or from the critic."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from stream_rl.algorithms.advantages import generalized_advantages, grpo_advantages, rloo_advantages
from stream_rl.config.learning import AlgorithmConfig
from stream_rl.config.references import resolve
from stream_rl.errors import InputError, describe
from stream_rl.update.samples import Sample, column, set_column

GroupSamples = list[list[Sample]]
"""A group's episodes, each as its samples."""


def group_rule(algorithm: AlgorithmConfig) -> Callable[[Tensor], Tensor]:
    if algorithm.advantage:
        return functools.partial(_checked, resolve(algorithm.advantage), algorithm.advantage)
    if algorithm.name == "rloo":
        return rloo_advantages
    return functools.partial(grpo_advantages, normalize_std=algorithm.normalize_std)


def credit_from_group(group: GroupSamples, rewards: list[float], algorithm: AlgorithmConfig) -> bool:
    """Return whether any episode has an advantage."""
    if not group:
        return False
    advantages = group_rule(algorithm)(torch.tensor(rewards, dtype=torch.float64)).float()
    for episode, advantage in zip(group, advantages, strict=True):
        for sample in episode:
            sample.columns["advantages"] = advantage.expand(len(sample.trained))
    return bool(advantages.any())


def credit_from_critic(groups: list[GroupSamples], algorithm: AlgorithmConfig) -> list[bool]:
    """GAE from the samples' `start_values`. Return for each group whether the critic was wrong anywhere."""
    for episode in (episode for group in groups for episode in group):
        rewards, values = column(episode, "rewards"), column(episode, "start_values")
        advantages, returns = generalized_advantages(rewards, values, algorithm.gamma, algorithm.gae_lambda)
        set_column(episode, "advantages", advantages)
        set_column(episode, "returns", returns)
    has_signal = [any(bool(column(episode, "advantages").any()) for episode in group) for group in groups]
    useful = [
        s for group, signal in zip(groups, has_signal, strict=True) if signal for episode in group for s in episode
    ]
    if useful and algorithm.normalize_std:
        set_column(useful, "advantages", grpo_advantages(column(useful, "advantages")))
    return has_signal


def _checked(rule: Callable[[Tensor], Tensor], name: str, rewards: Tensor) -> Tensor:
    try:
        advantages = torch.as_tensor(rule(rewards))
    except Exception as error:
        raise InputError(f"algorithm.advantage {name} raised {describe(error)}") from error
    if advantages.shape != rewards.shape:
        raise InputError(f"algorithm.advantage {name} must give one number an episode, not {tuple(advantages.shape)}.")
    return advantages
