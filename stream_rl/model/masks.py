"""Applies a grammar's masks to logits, in the same way for the sampler and the learner."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_CLEAR_BITS = torch.from_numpy(1 - np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little")).view(torch.int64)
"""For each value of a byte, eight booleans. So masks go to the device packed."""


def masked(logits: Tensor, masks: Sequence[bytes | None], fill: float) -> Tensor:
    """Each row has a mask, or None to allow everything. Tokens that the tokenizer lacks are outside any mask."""
    size = -(-logits.shape[1] // 8)
    rows = bytearray().join(b"\xff" * size if mask is None else mask[:size].ljust(size, b"\0") for mask in masks)
    packed = torch.frombuffer(rows, dtype=torch.uint8).to(logits.device)
    refused = _CLEAR_BITS.to(logits.device).index_select(0, packed.int()).view(torch.bool).view(len(masks), -1)
    return logits.masked_fill(refused[:, : logits.shape[1]], fill)
