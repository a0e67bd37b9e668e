"""Online DPO as a loss of your own: within a group, each episode is preferred to every one with a lower reward.

From the repository's root:

    stream-rl train examples/calculator.yaml algorithm.loss=examples/dpo.py:dpo
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from stream_rl.algorithms import LossInput, LossOutput

BETA = 0.1


def dpo(tokens: LossInput, config: object, episodes: Tensor, rewards: Tensor, reference_logprobs: Tensor) -> LossOutput:
    # How much likelier each episode has become than it was under the untrained model.
    gains = torch.zeros_like(rewards).index_add(0, episodes, tokens.logprobs - reference_logprobs)
    chosen, rejected = torch.where(rewards[:, None] > rewards[None, :])
    margins = BETA * (gains[chosen] - gains[rejected])
    pairs = max(1, len(margins))  # a live episode comes alone, and so has no pair
    return LossOutput(-logsigmoid(margins).sum() / pairs, {"margin": margins.sum() / pairs})
