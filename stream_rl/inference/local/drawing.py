"""From logits to a token."""

from typing import NamedTuple

import torch
from torch import Tensor

from stream_rl.episodes import Sampling
from stream_rl.inference.base import Alternatives, SamplerError


class Drawn(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    alternatives: list[Alternatives]


def draw(logits: Tensor, sampling: Sampling, rows: list[int], uniforms: list[float], alternatives: int = 0) -> Drawn:
    """One token for each of `rows` of the logits, with its log-probability as drawn.

    Each draw brings its own random number, so a seeded request gets the same reply in any batch.
    """
    distinct, index = torch.tensor(rows, device=logits.device).unique(return_inverse=True)
    if len(distinct) < len(logits):
        logits = logits[distinct]
    if sampling.temperature == 0:
        logprobs = logits.log_softmax(-1)
        tokens = logits.argmax(-1)[index]
    else:
        tempered = logits if sampling.temperature == 1 else logits / sampling.temperature
        logprobs = _truncated(tempered, sampling).log_softmax(-1)
        cumulative = logprobs.exp().cumsum_(-1).index_select(0, index)
        fractions = torch.tensor(uniforms, device=logits.device).clamp(max=1 - 2**-23)
        tokens = torch.searchsorted(cumulative, fractions[:, None] * cumulative[:, -1:], right=True)[:, 0]
        tokens = tokens.clamp(max=logits.shape[1] - 1)
    chosen = logprobs[index, tokens]
    if not bool(chosen.isfinite().all()):
        raise SamplerError("the model's logits are not finite")
    if not alternatives:
        return Drawn(tokens.tolist(), chosen.tolist(), [[] for _ in rows])
    values, ids = (part[index].tolist() for part in logprobs.topk(alternatives))
    pairs = (zip(*row, strict=True) for row in zip(ids, values, strict=True))
    return Drawn(tokens.tolist(), chosen.tolist(), [[one for one in row if one[1] > -torch.inf] for row in pairs])


def _truncated(logits: Tensor, sampling: Sampling) -> Tensor:
    if 0 < sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        beyond = probabilities.cumsum(-1) - probabilities >= sampling.top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    return logits
