"""Linear layers for the few rows of a decoding pass, on a CPU.

With few rows, BLAS spends most of `x Wᵀ` on repacking the weights, and each of its threads repacks them all. As
`(W xᵀ)ᵀ`, the threads divide the weights. In oneDNN that form repacks only the rows, and the weights stream past them
as they lie, so float32 needs no second copy of them.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear

from stream_rl.cpu import onednn
from stream_rl.cpu.rounded_matrix import RoundedMatrix, rounded_once

_LANES = 16 if onednn.HAS_AVX512 else 8
"""oneDNN compiles a kernel for each shape, and is fastest on whole vectors. So the rows are padded to a multiple."""
_FOR_ONEDNN = range(5, 97 if onednn.HAS_AVX512 else 41) if onednn.IS_AVAILABLE else range(0)
_ATTENTION = ("q_proj", "k_proj", "v_proj")
_GATED = ("gate_proj", "up_proj")
"""Only elementwise work follows these, so their outputs may stay transposed."""


class NarrowLinears:
    """It takes over a model's linear layers. They compute in float32 until `round` is called."""

    def __init__(self, model: torch.nn.Module) -> None:
        alone = {module: name for name, module in model.named_modules() if _qualifies(module)}
        self._large: list[_Joined] = []
        for module in model.modules():
            for names in (_ATTENTION, _GATED):
                if alone.keys() >= set(layers := [getattr(module, name, None) for name in names]):
                    self._large.append(_Joined(layers, any_layout=names == _GATED))
                    alone = {layer: name for layer, name in alone.items() if layer not in layers}
        for layer, name in alone.items():
            joined = _Joined([layer])
            if ".lora_" not in name:  # an adapter is too small to gain by rounding
                self._large.append(joined)

    def round(self) -> None:
        """Multiply by the weights as they are now, in bfloat16. Call it again whenever they have changed."""
        for joined in self._large:
            joined.round()

    def stop_rounding(self) -> None:
        for joined in self._large:
            joined.rounded = None

    @contextlib.contextmanager
    def unrounded(self) -> Iterator[None]:
        rounded = [joined.rounded for joined in self._large]
        self.stop_rounding()
        try:
            yield
        finally:
            for joined, matrix in zip(self._large, rounded, strict=True):
                joined.rounded = matrix


def _qualifies(layer: object) -> bool:
    return type(layer) is Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32


class _Joined:
    """Layers that read the same input. The first to be called computes them all, in one product."""

    def __init__(self, layers: list[Any], *, any_layout: bool = False) -> None:
        self._any_layout = any_layout
        self._sizes = [layer.out_features for layer in layers]
        self._weight = _stacked([layer.weight.data for layer in layers])
        self._is_frozen = not any(layer.weight.requires_grad for layer in layers)
        self.rounded: RoundedMatrix | None = None
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}
        for index, (layer, part) in enumerate(zip(layers, self._weight.split(self._sizes), strict=True)):
            layer.weight.data = part  # a new version is copied in place, and so reaches the joined matrix
            layer.forward = functools.partial(self._forward, index, layer.bias)

    def round(self) -> None:
        self.rounded = rounded_once(self._weight) if self._is_frozen else RoundedMatrix(self._weight)

    def _forward(self, index: int, bias: Tensor | None, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._outputs:
            parts = self._product(x.reshape(-1, x.shape[-1])).split_with_sizes(self._sizes, 1)
            self._input, self._outputs = x, dict(enumerate(parts))
        output = self._outputs.pop(index)
        output = (output if self._any_layout else output.contiguous()).view(*x.shape[:-1], self._sizes[index])
        if not self._outputs:
            self._input = None
        return output if bias is None else output + bias

    def _product(self, x: Tensor) -> Tensor:
        rows, weight = x.shape[0], self._weight
        if self.rounded and rows:
            return self.rounded(_padded(x))[:rows]
        if rows in _FOR_ONEDNN or (onednn.IS_FASTER and rows):
            x = _padded(x)
            return (onednn.linear(weight, x).T if rows < _FOR_ONEDNN.stop else onednn.linear(x, weight))[:rows]
        return (weight @ x.T).T if rows < _LANES or torch.get_num_threads() > 1 else x @ weight.T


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


def _padded(x: Tensor) -> Tensor:
    return torch.constant_pad_nd(x, (0, 0, 0, -len(x) % _LANES)) if len(x) % _LANES else x
