"""A checksum proves the files; a probe proves that a sampler computes with them."""

import random
from collections.abc import Callable, Sequence

from stream_rl.stream.versions import Probe
from stream_rl.weights.store import BadWeightsError

# On the mean gap. Random tokens are used because their log-probabilities move most when weights do.
_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.25, "fp8": 1.0}
_LENGTH = 16


class ProbeError(BadWeightsError):
    def __init__(self, dtype: str, message: str) -> None:
        super().__init__(message)
        self.dtype = dtype
        """The one that the learner computed the probe in."""


def make_probe(score: Callable[[Sequence[int]], list[float]], vocabulary: int, dtype: str) -> Probe:
    tokens = random.Random(0).choices(range(vocabulary), k=_LENGTH)
    return Probe(tokens, score(tokens), dtype)


def check_probe(probe: Probe, logprobs: Sequence[float], rounded_to: str | None = None) -> None:
    """`rounded_to` is the precision that gave `logprobs`, if that is below the learner's."""
    gap = sum(abs(a - b) for a, b in zip(probe.logprobs, logprobs, strict=True)) / len(logprobs)
    if not gap <= _TOLERANCE[precision := rounded_to or probe.dtype]:
        raise ProbeError(
            probe.dtype,
            f"the probe failed: the sampler's log-probabilities are off by {gap:.3g}, "
            f"and {precision} allows {_TOLERANCE[precision]}",
        )
