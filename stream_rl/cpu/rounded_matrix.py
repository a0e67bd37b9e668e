"""A float32 matrix again in bfloat16, for a sampler's products.

A decoding pass reads every weight for little arithmetic, so its products take about as long as the weights have bytes.
All else in the pass stays in float32, which keeps the error below that of a model that is in bfloat16 throughout.

Most models are stored in bfloat16, and an update moves a weight by far less than the step to the next such value.
Rounding to the nearest would therefore undo the training. So each weight is rounded up or down by chance, with the
odds that keep its mean. The random numbers are fixed, so a version is rounded alike everywhere.
"""

import functools
import weakref

import torch
from torch import Tensor

from stream_rl.cpu import onednn

_ROWS = 16
"""oneDNN lays the matrix out for products with about this many rows, and the layout serves any number."""


class RoundedMatrix:
    def __init__(self, weight: Tensor) -> None:
        self._weight = rounded_by_chance(weight)
        if onednn.TAKES_BFLOAT16:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _ROWS)

    def __call__(self, x: Tensor) -> Tensor:
        """`x Wᵀ`, with float32 in and out."""
        linear = onednn.linear if onednn.TAKES_BFLOAT16 else torch.nn.functional.linear
        return linear(x.bfloat16(), self._weight).float()


def rounded_by_chance(weight: Tensor) -> Tensor:
    """A bfloat16 is the upper half of a float32, and adding to the lower half carries over with the right odds."""
    rounded, dither = torch.empty(weight.shape, dtype=torch.int16), _dither()
    bits, places = weight.reshape(-1).view(torch.int32), rounded.view(-1)
    for part, place in zip(bits.split(len(dither)), places.split(len(dither)), strict=True):
        place.copy_(part.add(dither[: len(part)]).bitwise_right_shift_(16))
    return rounded.view(torch.bfloat16)


@functools.cache
def _dither() -> Tensor:
    """It fits the cache, and its length is prime, so that no two rows of a matrix get the same part of it."""
    return torch.randint(2**16, (65_521,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))


_OF_FROZEN = weakref.WeakValueDictionary[int, RoundedMatrix]()


def rounded_once(frozen: Tensor) -> RoundedMatrix:
    """Versions that differ only in their adapters share these. Keep the tensor for as long as the result."""
    return _OF_FROZEN.get(frozen.data_ptr()) or _OF_FROZEN.setdefault(frozen.data_ptr(), RoundedMatrix(frozen))
