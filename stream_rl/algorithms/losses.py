"""Per-token losses. docs/algorithms.md has the formulae."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from stream_rl.config.learning import AlgorithmConfig


class LossInput(NamedTuple):
    """Each is [tokens]."""

    logprobs: Tensor
    """Under the weights being trained."""
    start_logprobs: Tensor
    """Under the weights at the start of the update."""
    sampler_logprobs: Tensor
    """As logged when the token was drawn."""
    importance_weights: Tensor
    """Start over sampler probability, truncated. It corrects for stale samples."""
    advantages: Tensor
    sequences: Tensor
    """Numbers the sequences from 0. All of a sequence's tokens come in one call."""


class LossOutput(NamedTuple):
    """Per token, or per group from a loss that sees one. The updater takes the means, in one place."""

    loss: Tensor
    statistics: Mapping[str, Tensor] = MappingProxyType({})


Loss = Callable[[LossInput, AlgorithmConfig], LossOutput]


def ppo_loss(tokens: LossInput, config: AlgorithmConfig) -> LossOutput:
    """Decoupled PPO: the clipped ratio bounds the step, and the importance weight corrects for staleness."""
    return _pessimistic((tokens.logprobs - tokens.start_logprobs).exp(), tokens, config)


def gspo_loss(tokens: LossInput, config: AlgorithmConfig) -> LossOutput:
    """As PPO, but every token carries its sequence's ratio: the geometric mean of the tokens' own."""
    moved = (tokens.logprobs - tokens.start_logprobs).detach()
    counts = tokens.sequences.bincount()
    means = moved.new_zeros(len(counts)).index_add(0, tokens.sequences, moved) / counts
    return _pessimistic((means[tokens.sequences] + tokens.logprobs - tokens.logprobs.detach()).exp(), tokens, config)


def cispo_loss(tokens: LossInput, config: AlgorithmConfig) -> LossOutput:
    """The ratio is clipped as a constant weight, so that no token loses its gradient."""
    ratio = (tokens.logprobs - tokens.start_logprobs).detach().exp()
    clipped = _clipped(ratio, config)
    loss = -tokens.importance_weights * clipped * tokens.advantages * tokens.logprobs
    return LossOutput(loss, {"clip_share": clipped != ratio})


LOSSES: Mapping[str, Loss] = {"ppo": ppo_loss, "gspo": gspo_loss, "cispo": cispo_loss}


def has_drifted(start: Tensor, sampler: Tensor, advantages: Tensor, sequences: Tensor, limit: float) -> Tensor:
    """The tokens with a negative advantage, in sequences that have already become far less likely than they were.

    The policy has given up whatever made such a sequence bad. Pushing further would only hit its other tokens.
    """
    counts = sequences.bincount()
    drift = start.new_zeros(len(counts)).index_add(0, sequences, sampler - start) / counts
    return (drift[sequences] > limit) & (advantages < 0)


def value_loss(values: Tensor, start_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = start_values + (values - start_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())


def reference_kl(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Schulman's k3 estimate, which is never negative. The clamp keeps one wild token from overflowing it."""
    gap = (reference_logprobs - logprobs).clamp(max=20)
    return gap.exp() - gap - 1


def _pessimistic(ratio: Tensor, tokens: LossInput, config: AlgorithmConfig) -> LossOutput:
    unclipped, clipped = ratio * tokens.advantages, _clipped(ratio, config) * tokens.advantages
    return LossOutput(
        -tokens.importance_weights * torch.minimum(unclipped, clipped), {"clip_share": clipped < unclipped}
    )


def _clipped(ratio: Tensor, config: AlgorithmConfig) -> Tensor:
    return ratio.clamp(1 - config.clip, 1 + (config.clip_high or config.clip))
