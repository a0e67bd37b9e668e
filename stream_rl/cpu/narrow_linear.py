"""Linear layers for the few rows of a decoding pass, on a CPU.

With few rows, BLAS spends most of `x Wᵀ` on repacking the weights, and each of its threads repacks them all. As
`(W xᵀ)ᵀ`, the threads divide the weights. In oneDNN that form repacks only the rows, and the weights stream past them
as they lie. So there is no second copy of the weights to keep, or to renew for each version.
"""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear

from stream_rl.cpu import onednn

_LANES = 16 if onednn.HAS_AVX512 else 8
"""oneDNN compiles a kernel for each shape, and is fastest on whole vectors. So the rows are padded to a multiple."""
_FOR_ONEDNN = range(5, 97 if onednn.HAS_AVX512 else 41) if onednn.IS_AVAILABLE else range(0)
_ATTENTION = ("q_proj", "k_proj", "v_proj")
_GATED = ("gate_proj", "up_proj")
"""Only elementwise work follows these, so their outputs may stay transposed."""


def favour_few_rows(model: torch.nn.Module) -> None:
    alone = {module for module in model.modules() if _qualifies(module)}
    for module in model.modules():
        for names in (_ATTENTION, _GATED):
            if alone.issuperset(layers := [getattr(module, name, None) for name in names]):
                _Joined(layers, any_layout=names == _GATED)
                alone.difference_update(layers)
    for layer in alone:
        _Joined([layer])


def _qualifies(layer: object) -> bool:
    return type(layer) is Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32


class _Joined:
    """Layers that read the same input. The first to be called computes them all, in one product."""

    def __init__(self, layers: list[Any], *, any_layout: bool = False) -> None:
        self._any_layout = any_layout
        self._sizes = [layer.out_features for layer in layers]
        self._weight = _stacked([layer.weight.data for layer in layers])
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}
        for index, (layer, part) in enumerate(zip(layers, self._weight.split(self._sizes), strict=True)):
            layer.weight.data = part  # a new version is copied in place, and so reaches the joined matrix
            layer.forward = functools.partial(self._forward, index, layer.bias)

    def _forward(self, index: int, bias: Tensor | None, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._outputs:
            parts = _product(x.reshape(-1, x.shape[-1]), self._weight).split_with_sizes(self._sizes, 1)
            self._input, self._outputs = x, dict(enumerate(parts))
        output = self._outputs.pop(index)
        output = (output if self._any_layout else output.contiguous()).view(*x.shape[:-1], self._sizes[index])
        if not self._outputs:
            self._input = None
        return output if bias is None else output + bias


def _stacked(weights: list[Tensor]) -> Tensor:
    """Weights that another model shares are stacked already, and a second stack would double their memory."""
    first, *others = weights
    if not others:
        return first
    is_stacked = all(
        one.untyped_storage().data_ptr() == after.untyped_storage().data_ptr()
        and one.data_ptr() + one.nbytes == after.data_ptr()
        for one, after in itertools.pairwise(weights)
    )
    return (
        first.as_strided((sum(map(len, weights)), first.shape[1]), first.stride()) if is_stacked else torch.cat(weights)
    )


def _product(x: Tensor, weight: Tensor) -> Tensor:
    rows = x.shape[0]
    if rows in _FOR_ONEDNN or (onednn.IS_FASTER and rows):
        padded = torch.constant_pad_nd(x, (0, 0, 0, -rows % _LANES)) if rows % _LANES else x
        return (onednn.linear(weight, padded).T if rows < _FOR_ONEDNN.stop else onednn.linear(padded, weight))[:rows]
    return (weight @ x.T).T if rows < _LANES or torch.get_num_threads() > 1 else x @ weight.T
