import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stream_rl.model.language_model import LanguageModel
from stream_rl.model.masks import masked
from stream_rl.update.packing import Row

_LOGITS_PER_CHUNK = 2**25
_OUTSIDE_THE_MASK = -1e30
"""Minus infinity would make the entropy NaN."""
_BYTES_PER_LOGIT = 16
"""Four float32 copies of a chunk's logits are alive at once."""


class PolicyOutput(NamedTuple):
    """Each is [trained tokens]."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor | None
    """The critic's estimate just before each token."""


class Policy(torch.nn.Module):
    """The model as the learner calls it: a row in, figures for its trained tokens out."""

    def __init__(self, model: LanguageModel, *, critic: bool = False) -> None:
        super().__init__()
        self.model = model
        self.value_head = None
        if critic:
            # It starts at zero, so that the first advantages are the rewards and not noise.
            self.value_head = torch.nn.Linear(model.model.get_output_embeddings().in_features, 1, device=model.device)
            for parameter in self.value_head.parameters():
                torch.nn.init.zeros_(parameter)

    def forward(self, row: Row, temperature: float, *, entropy_gradient: bool = False) -> PolicyOutput:
        def tensor(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array, device=self.model.device)

        def head(hidden: Tensor, rows: Tensor, targets: Tensor, under: np.ndarray) -> tuple[Tensor, Tensor]:
            logits = self.model.logits(hidden)
            logits = logits if temperature == 1 else logits / temperature
            if under.any():
                logits = masked(logits, [masks[index] for index in under], _OUTSIDE_THE_MASK)
            logprobs = logits.log_softmax(-1)
            terms = (
                logprobs.exp() * logprobs if entropy_gradient else logits.detach().softmax(-1).mul_(logprobs.detach())
            )
            return logprobs[rows, targets], -terms.sum(-1)[rows]

        # Samples that share a node may have drawn from it under different masks, and it then counts once for each.
        masks, mask_of_token = row.distinct_masks()
        pairs, node_of_token = np.unique(row.parents * len(masks) + mask_of_token, return_inverse=True)
        nodes, mask_of_node = np.divmod(pairs, len(masks))
        hidden = self.model.tree_hidden(row.tree)[tensor(nodes)]
        size = max(1, _logits_per_chunk(self.model.device) // self.model.vocabulary)
        outputs, order = [], []
        # Only the last chunk's logits are kept for the backward pass, so that one is made a full one.
        bounds = [0, *range(len(nodes), 0, -size)[::-1]]
        chunks = hidden.split(np.diff(bounds).tolist())
        for (start, end), chunk in zip(itertools.pairwise(bounds), chunks, strict=True):
            members = np.flatnonzero((start <= node_of_token) & (node_of_token < end))
            rows, targets = tensor(node_of_token[members] - start), tensor(row.targets[members])
            arguments = (chunk, rows, targets, mask_of_node[start:end])
            outputs.append(head(*arguments) if end == len(nodes) else checkpoint(head, *arguments, use_reentrant=False))
            order.append(members)
        restore = tensor(np.argsort(np.concatenate(order)))
        logprobs, entropy = (torch.cat(parts)[restore] for parts in zip(*outputs, strict=True))
        values = None if self.value_head is None else self.value_head(hidden).float()[tensor(node_of_token), 0]
        return PolicyOutput(logprobs, entropy, values)


def _logits_per_chunk(device: torch.device) -> int:
    """Each chunk reads the whole head and writes its whole gradient, so a GPU gives one a tenth of its memory."""
    if device.type != "cuda":
        return _LOGITS_PER_CHUNK
    return int(torch.cuda.get_device_properties(device).total_memory) // 10 // _BYTES_PER_LOGIT
