"""How much each token of a live reply weighs in the loss, in the place of an importance weight.

A live reply may be weeks old, or greedy, and importance weights suit neither. So a good reply is simply imitated, which
is safe at any age. Pushing a bad one down has no natural end, so its weight is the product of three factors:

    taper   the reply's probability now over what it was, at most 1. A mistake that the model has dropped is left alone.
    boost   1 / (1 - that probability), within a bound. A mistake that the model is sure of has almost no gradient.
    blame   a token's surprise over the reply's mean, at most 1. It spares what any reply would have, such as its end.

Nobody knows how likely a reply from elsewhere was. Its taper is its probability now, which for a short reply makes the
loss -log(1 - that probability). A long reply's is always near 0, so there it is the geometric mean of its tokens'.
"""

import torch
from torch import Tensor

_MOST_BOOST = 10.0
_SHORT = 4
"""A longer reply's taper is softened, or the small changes of its many tokens would soon silence it."""


def feedback_weights(start: Tensor, sampler: Tensor | None, advantages: Tensor, starts: Tensor) -> Tensor:
    """Each is [tokens]. The first two are log-probabilities, and `starts` marks the first token of each reply."""
    replies = starts.cumsum(0) - 1

    def sums(values: Tensor) -> Tensor:
        return values.new_zeros(int(starts.sum())).index_add(0, replies, values)[replies]

    whole, length = sums(start), sums(torch.ones_like(start))
    if sampler is None:
        taper = (whole / (length - _SHORT + 1).clamp(min=1)).exp()
    else:
        taper = ((whole - sums(sampler)) / (length / _SHORT).sqrt().clamp(min=1)).clamp(max=0).exp()
    boost = 1 / (1 - whole.exp()).clamp(min=1 / _MOST_BOOST)
    blame = (start * length / whole.clamp(max=-1e-30)).clamp(max=1)
    return torch.where(advantages < 0, taper * boost * blame, 1.0)
