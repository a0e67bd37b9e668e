"""Whether the `transformers` sampler multiplies in fewer bits than the learner, and the check that it does so rightly.

It keeps the learner's float32 weights, so a version's probe is as strict as without rounding. The rounded copy is then
compared with those weights. The learner corrects for the difference as it does for staleness, by the logged
log-probabilities.
"""

import logging
from collections.abc import Sequence
from typing import Any

from stream_rl.config import Config
from stream_rl.cpu.models import gains_by_rounding
from stream_rl.cpu.narrow_linear import NarrowLinears
from stream_rl.model.language_model import LanguageModel
from stream_rl.runtime.errors import InputError
from stream_rl.stream.versions import Probe
from stream_rl.weights.probe import ProbeError, check_probe

logger = logging.getLogger(__name__)


def should_round(config: Config, model: Any) -> bool:
    """`config.model` has no `auto` left. A synchronous run is meant to be on-policy, so it rounds only if asked to."""
    precision, on_cpu = config.rollout.precision, config.model.device == "cpu"
    if precision == "fp8":
        raise InputError("rollout.precision=fp8 needs vLLM on a GPU, and transformers samples here.")
    if precision == "full" or config.model.dtype == "bfloat16":
        return False
    if precision == "auto":
        return on_cpu and config.rollout.max_staleness > 0 and gains_by_rounding(model)
    if not on_cpu:
        raise InputError(f"On {config.model.device}, transformers samples in model.dtype. Set that to bfloat16.")
    return True


def score_unrounded(model: LanguageModel, rounded: NarrowLinears, tokens: Sequence[int]) -> list[float]:
    """If the rounded weights do not give nearly the same, as when training has diverged, they are given up."""
    with rounded.unrounded():
        logprobs = model.score(tokens)
    try:
        check_probe(Probe(list(tokens), logprobs, "float32"), model.score(tokens), rounded_to="bfloat16")
    except ProbeError as error:
        logger.warning("This version is sampled in float32, because once it is rounded, %s.", error)
        rounded.stop_rounding()
    return logprobs
