"""How much each token of a live reply weighs in the loss, in the place of an importance weight."""

import torch
from torch import Tensor

_MOST_BOOST = 4.0


def feedback_weights(start: Tensor, sampler: Tensor, advantages: Tensor, starts: Tensor) -> Tensor:
    """Each is [tokens], and `starts` marks the first token of each reply."""
    replies = starts.cumsum(0) - 1

    def sums(values: Tensor) -> Tensor:
        return values.new_zeros(int(starts.sum())).index_add(0, replies, values)[replies]

    taper = sums(start - sampler).clamp(max=0).exp()
    boost = 1 / (1 - sums(start).exp()).clamp(min=1 / _MOST_BOOST)
    return torch.where(advantages < 0, taper * boost, 1.0)
