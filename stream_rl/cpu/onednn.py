"""Matrix products by oneDNN, which torch ships but leaves to MKL.

On AMD's processors MKL does not use AVX-512, and oneDNN does. The two round differently, so the ledger records which
of them computed an update.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor

IS_AVAILABLE = torch.backends.mkldnn.is_available()
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_PROCESSOR = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
IS_FASTER = IS_AVAILABLE and HAS_AVX512 and "AuthenticAMD" in _PROCESSOR
"""Whether it wins on large products too, and not only on those of a few rows."""
TAKES_BFLOAT16 = IS_AVAILABLE and torch.ops.mkldnn._is_mkldnn_bf16_supported()
IS_FASTER_IN_BFLOAT16 = TAKES_BFLOAT16 and "avx512_bf16" in _PROCESSOR
"""Other processors only emulate it."""


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x Wᵀ`, outside autograd. The weight may be a transposed view, and is not copied."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return output
