"""LoRA adapters through peft, and which of a model's weights a run trains and publishes."""

import copy
import math
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from torch import Tensor

from stream_rl.config.schema import LoraConfig
from stream_rl.model.adapters import ADAPTER_CONFIG_FILE, ADAPTER_FILE
from stream_rl.model.loading import WEIGHTS_FILE
from stream_rl.runtime.errors import InputError, describe


def add_adapters(model: Any, lora: LoraConfig, seed: int) -> Any:
    """Freeze the model and give it adapters that change nothing yet. With a rank of 0, leave it as it is."""
    if not lora.rank:
        return model
    import peft

    settings = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=_targets(model, lora))
    try:
        peft.inject_adapter_in_model(settings, model)
    except ValueError as error:
        raise InputError(f"peft cannot add adapters to this model: {describe(error)}") from None
    generator = torch.Generator().manual_seed(seed)  # a learner that starts again must start from the same place
    for name, parameter in model.named_parameters():
        if ".lora_A." in name:
            torch.nn.init.kaiming_uniform_(parameter, a=math.sqrt(5), generator=generator)
    return model.eval()


def target_names(folder: Path, lora: LoraConfig) -> list[str]:
    """The layers that get adapters, found without loading the model's weights."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    return _targets(model, lora)


def trained_parameters(model: Any) -> dict[str, Tensor]:
    """By the names they have in files: the adapters' if there are any, else all. A tied weight appears once."""
    parameters = dict(model.named_parameters())
    adapters = {f"base_model.model.{n.replace('.default.', '.')}": p for n, p in parameters.items() if ".lora_" in n}
    return adapters or parameters


def copy_for_another_version(model: Any) -> Any:
    """The copy has trained parameters of its own, and shares the frozen ones."""
    trained = {id(parameter) for parameter in trained_parameters(model).values()}
    return copy.deepcopy(model, {id(one): one for one in model.parameters() if id(one) not in trained})


def weights_file(lora: LoraConfig) -> str:
    return ADAPTER_FILE if lora.rank else WEIGHTS_FILE


def companion_files(model: Any, model_name: str) -> dict[str, bytes]:
    """What peft and vLLM need beside the weights file."""
    if not hasattr(model, "peft_config"):
        return {}
    settings = model.peft_config["default"]
    description = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model_name,
        "r": settings.r,
        "lora_alpha": settings.lora_alpha,
        "target_modules": sorted(settings.target_modules),
    }
    return {ADAPTER_CONFIG_FILE: msgspec.json.encode(description)}


def _targets(model: Any, lora: LoraConfig) -> list[str]:
    head = model.get_output_embeddings()
    paths = [path for path, m in model.named_modules() if isinstance(m, torch.nn.Linear) and m is not head]
    linear = {path.rpartition(".")[2] for path in paths}
    if unknown := sorted(set(lora.targets) - linear):
        raise InputError(f"model.lora.targets names {unknown[0]}. This model has: {', '.join(sorted(linear))}.")
    return sorted(lora.targets or linear)
