"""From `rollout.engine` to a sampler."""

import logging
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stream_rl.config import Config
from stream_rl.inference.base import Sampler
from stream_rl.inference.local.sampler import TransformersSampler
from stream_rl.inference.vllm.sampler import VllmSampler
from stream_rl.inference.vllm.server import vllm_python
from stream_rl.model.machine import for_this_machine

logger = logging.getLogger(__name__)


def _pick_sampler(config: Config) -> str:
    rollout = config.rollout
    if rollout.engine != "auto":
        return rollout.engine
    if rollout.base_url or rollout.vllm_args or rollout.tensor_parallel > 1:
        return "vllm"
    if config.model.device != "cuda":
        return "transformers"
    if vllm_python() is None:
        logger.warning("There is a GPU but no vLLM, so transformers samples. Install stream-rl[vllm] for vLLM.")
        return "transformers"
    return "vllm"


def new_sampler(config: Config, folder: Path, tokenizer: Any) -> Sampler:
    config = replace(config, model=for_this_machine(config.model))
    build = VllmSampler if _pick_sampler(config) == "vllm" else TransformersSampler.from_config
    return build(config, folder, tokenizer)
