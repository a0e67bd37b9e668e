"""Linear layers for the few rows of a decoding pass, on a CPU."""

import functools

import torch
from torch import Tensor

_ROWS = range(6, 49)


def favour_few_rows(model: torch.nn.Module) -> None:
    """With few rows, BLAS spends most of `x Wᵀ` on repacking the weights. `(W xᵀ)ᵀ` is up to a third faster."""
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32:
            module.forward = functools.partial(_forward, module)  # type: ignore[method-assign]


def _forward(layer: torch.nn.Linear, x: Tensor) -> Tensor:
    if x.numel() // layer.in_features not in _ROWS:
        return torch.nn.functional.linear(x, layer.weight, layer.bias)
    output = (layer.weight @ x.reshape(-1, layer.in_features).T).T.contiguous().view(*x.shape[:-1], -1)
    return output if layer.bias is None else output + layer.bias
