"""A float32 matrix again in bfloat16, for a sampler's products.

A decoding pass reads every weight for little arithmetic, so its products take about as long as the weights have bytes.
All else in the pass stays in float32, which keeps the error below that of a model that is in bfloat16 throughout.
"""

import weakref

import torch
from torch import Tensor

from stream_rl.cpu import onednn

_ROWS = 16
"""oneDNN lays the matrix out for products with about this many rows, and the layout serves any number."""


class RoundedMatrix:
    def __init__(self, weight: Tensor) -> None:
        self._weight = weight.bfloat16()
        if onednn.TAKES_BFLOAT16:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _ROWS)

    def __call__(self, x: Tensor) -> Tensor:
        """`x Wᵀ`, with float32 in and out."""
        linear = onednn.linear if onednn.TAKES_BFLOAT16 else torch.nn.functional.linear
        return linear(x.bfloat16(), self._weight).float()


_OF_FROZEN = weakref.WeakValueDictionary[int, RoundedMatrix]()


def rounded_once(frozen: Tensor) -> RoundedMatrix:
    """Versions that differ only in their adapters share these. Keep the tensor for as long as the result."""
    return _OF_FROZEN.get(frozen.data_ptr()) or _OF_FROZEN.setdefault(frozen.data_ptr(), RoundedMatrix(frozen))
