"""The settings of a vLLM server under which training would be biased, or could not swap weights."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from stream_rl.config.schema import Config, LoraConfig
from stream_rl.runtime.errors import InputError

HIGHEST_TEMPERATURE = 2
FP8 = "fp8_per_tensor"
"""vLLM's name for rounding the weights as it loads them, which it does again at each reload."""
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class Precision(NamedTuple):
    """What a server computes in."""

    dtype: str
    in_fp8: bool = False

    @classmethod
    def of(cls, config: Config) -> "Precision":
        """`config.model` has no `auto` left."""
        precision, model = config.rollout.precision, config.model
        if precision == "fp8" and model.device != "cuda" and not config.rollout.base_url:
            raise InputError("rollout.precision=fp8 needs a CUDA GPU, and the model runs on another device here.")
        if precision in ("bfloat16", "fp8") and model.dtype != "bfloat16":
            raise InputError(
                f"With vLLM, rollout.precision={precision} needs model.dtype=bfloat16. vLLM would round float32 "
                "weights to the nearest bfloat16, which undoes small updates."
            )
        return cls(model.dtype, precision == "fp8")


def max_lora_rank(lora: LoraConfig) -> int:
    """vLLM takes only some values."""
    return next((rank for rank in _LORA_RANKS if rank >= lora.rank), lora.rank)


def require_temperatures(config: Config) -> None:
    for name, section in (("rollout", config.rollout), ("validation", config.validation)):
        if (section.temperature or 0) > HIGHEST_TEMPERATURE:
            raise InputError(
                f"{name}.temperature is {section.temperature:g}, and vLLM takes at most {HIGHEST_TEMPERATURE}. "
                "Lower it, or use rollout.engine=transformers."
            )


def objections(info: Mapping[str, Any], precision: Precision, lora: LoraConfig) -> Iterator[str]:
    """Each says what is wrong with the server that gave this /server_info, and the way out."""
    server, dtype = info["vllm_config"], precision.dtype
    model = server["model_config"]
    if model["logprobs_mode"] != "processed_logprobs":
        yield "its log-probabilities ignore the temperature: use --logprobs-mode processed_logprobs"
    if model["dtype"].removeprefix("torch.") != dtype:
        yield f"it computes in {model['dtype']} and the run in {dtype}: use --dtype {dtype}, or set model.dtype"
    if model.get("quantization") and not precision.in_fp8:
        yield f"it quantises the weights: leave out --quantization, or give it {FP8} and set rollout.precision=fp8"
    if precision.in_fp8 and not str(model.get("quantization")).startswith("fp8"):
        yield f"rollout.precision is fp8, and its weights are not: use --quantization {FP8}"
    if server["cache_config"]["cache_dtype"] not in ("auto", dtype):
        yield "it quantises its KV cache: leave out --kv-cache-dtype"
    if model.get("logits_processors"):
        yield "it changes the logits: leave out --logits-processors"
    grammars = server["structured_outputs_config"]
    if grammars["backend"] not in ("auto", "guidance"):
        yield "its masks would differ from the learner's: use --structured-outputs-config.backend guidance"
    if grammars["reasoning_parser"] and not grammars["enable_in_reasoning"]:
        yield "it would apply a grammar only after the reasoning: leave out --reasoning-parser"
    if server.get("watermark_config"):
        yield "it watermarks its samples: leave out --watermark-config"
    if server.get("speculative_config"):
        yield "its draft model would not follow the weights: leave out --speculative-config"
    if lora.rank and (server.get("lora_config") or {}).get("max_lora_rank", 0) < lora.rank:
        yield f"it takes no adapter of rank {lora.rank}: use --enable-lora --max-lora-rank {max_lora_rank(lora)}"
    if (adapters := server.get("lora_config")) and "lm_head" in (adapters.get("target_modules") or ["lm_head"]):
        yield (
            "with adapters allowed on its output head, scoring a probe among other requests crashes it: "
            "name the other layers, as in --lora-target-modules q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"
        )
    if lora.rank and not info["vllm_env"].get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
        yield "it takes no new adapters: set VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
