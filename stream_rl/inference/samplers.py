"""From `rollout.engine` to samplers."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stream_rl.config import Config
from stream_rl.config.schema import RolloutConfig
from stream_rl.inference.base import Sampler
from stream_rl.inference.local.sampler import TransformersSampler
from stream_rl.inference.vllm.sampler import VllmSampler
from stream_rl.inference.vllm.server import vllm_python
from stream_rl.model.machine import for_this_machine

logger = logging.getLogger(__name__)


def _pick_sampler(rollout: RolloutConfig, device: str) -> str:
    if rollout.engine != "auto":
        return rollout.engine
    if rollout.base_url or rollout.vllm_args or rollout.tensor_parallel > 1:
        return "vllm"
    if device != "cuda":
        return "transformers"
    if vllm_python() is None:
        logger.warning("There is a GPU but no vLLM, so transformers samples. Install stream-rl[vllm] for vLLM.")
        return "transformers"
    return "vllm"


def new_samplers(config: Config, folder: Path, tokenizer: Any, count: int) -> Sequence[Sampler]:
    """Each holds a version of its own, and together they take the cores or the GPUs of one. Start them in order."""
    config = replace(config, model=for_this_machine(config.model))
    if _pick_sampler(config.rollout, config.model.device) == "vllm":
        return VllmSampler.several(config, folder, tokenizer, count)
    return TransformersSampler.several(config, folder, tokenizer, count)
