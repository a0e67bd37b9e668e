"""Where a learner that computes in bfloat16 needs more than autocast."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def compute_in_bfloat16(model: Any) -> None:
    """Frozen matrices are stored as autocast would round them, which halves their memory and changes no result."""
    embedding = model.get_input_embeddings().weight
    for module in model.modules():
        is_experts = type(module).__name__.endswith("Experts")
        if is_experts:
            module.forward = functools.partial(_with_rounded_weights, module, module.forward)
        if is_experts or type(module) is torch.nn.Linear:
            for parameter in module.parameters(recurse=False):
                if parameter.ndim > 1 and not parameter.requires_grad and parameter is not embedding:
                    parameter.data = parameter.data.bfloat16()


def _with_rounded_weights(experts: torch.nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Autocast passes over the grouped products of a mixture of experts, which follow their weights' dtype."""
    rounded = {n: p.bfloat16() for n, p in experts.named_parameters(recurse=False) if p.dtype != torch.bfloat16}
    return torch.func.functional_call(experts, rounded, args, kwargs) if rounded else forward(*args, **kwargs)
