"""The tricks that change how a model computes."""

import threading
from typing import Any

import torch

from stream_rl.cpu import onednn, tricks_are_on
from stream_rl.cpu.learner_linear import LearnerLinears
from stream_rl.cpu.narrow_linear import NarrowLinears

_FITS_THE_CACHE = 2**24
"""A model with fewer parameters than this does not wait for memory."""


def gains_by_rounding(model: Any) -> bool:
    """Whether its matrix products are faster in bfloat16."""
    is_large = sum(parameter.numel() for parameter in model.parameters()) > _FITS_THE_CACHE
    return tricks_are_on() and onednn.IS_FASTER_IN_BFLOAT16 and is_large


def tune_for_sampling(model: Any) -> NarrowLinears | None:
    return NarrowLinears(model) if tricks_are_on() else None


def tune_for_training(model: Any, *, in_float32: bool, all_weights: bool, may_round: bool) -> LearnerLinears | None:
    """For a learner with one rank, on a CPU. The exchanges between ranks expect plain gradients."""
    if not tricks_are_on():
        return None
    # With a tied head, add the few rows that a pass looked up to its gradient, and not a whole matrix of zeros.
    embedding = model.get_input_embeddings()
    embedding.sparse = embedding.weight is model.get_output_embeddings().weight
    if not in_float32:
        return None
    return LearnerLinears(model, defers=all_weights, rounds_gradients=may_round and gains_by_rounding(model))


def page_in_for_adam(model: torch.nn.Module) -> None:
    """A first update spends half of its time on touching new memory, which another thread can do meanwhile.

    The thread frees what it has touched, and the allocator keeps that for the optimiser's two moments.
    """
    count = 2 * sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    if count > _FITS_THE_CACHE:
        threading.Thread(target=torch.zeros, args=(count,)).start()
