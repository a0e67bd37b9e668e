"""A policy spread over the ranks: whole on each (DDP), or sharded (FSDP2)."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch
from accelerate import DistributedType
from torch import Tensor

from stream_rl.update.packing import Row
from stream_rl.update.policy import Policy, PolicyOutput
from stream_rl.update.ranks import Ranks


class Parallel:
    """All ranks must make the same calls in the same order."""

    def __init__(self, policy: Policy, ranks: Ranks, *, fsdp: bool) -> None:
        self.policy = policy
        self._ranks = ranks
        self._sharded = ranks.count > 1 and (fsdp or ranks.accelerator.distributed_type == DistributedType.FSDP)
        self._module: Any = _shard(policy, ranks) if self._sharded else policy.to(ranks.device)
        if not self._sharded and any(parameter.requires_grad for parameter in policy.parameters()):
            self._module = ranks.accelerator.prepare(policy)

    @property
    def keeps_gradients(self) -> bool:
        """Under DDP they are views of the buffers that it exchanges. New ones would take as much memory again."""
        return self._ranks.count > 1 and not self._sharded

    def __call__(self, row: Row, temperature: float, *, entropy_gradient: bool) -> PolicyOutput:
        with self._ranks.autocast():
            output: PolicyOutput = self._module(row, temperature, entropy_gradient=entropy_gradient)
        return output

    @torch.no_grad()
    def evaluate(self, row: Row, temperature: float) -> PolicyOutput:
        with self._ranks.autocast():
            output: PolicyOutput = self.policy(row, temperature)
        if self._sharded:
            self._module.reshard()  # a backward pass would do this
        return output

    def accumulating(self, *, last: bool) -> AbstractContextManager[Any]:
        """DDP exchanges gradients once, after the last row. FSDP does so after each, to keep them sharded."""
        return contextlib.nullcontext() if last or self._sharded else self._ranks.accelerator.no_sync(self._module)


def whole(tensor: Tensor) -> Tensor:
    """Gather a sharded tensor. Every rank must take part."""
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def like(parameter: Tensor, tensor: Tensor) -> Tensor:
    """This rank's part of a whole tensor, placed as the parameter is."""
    if not hasattr(parameter, "full_tensor"):
        return tensor.to(parameter.device)
    from torch.distributed.tensor import DTensor, distribute_tensor

    assert isinstance(parameter, DTensor)
    return distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)


def _shard(policy: Policy, ranks: Ranks) -> Policy:
    """Accelerate's own wrapping refuses CPUs, and this way the tests run the code that GPUs do."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(ranks.device.type, (ranks.count,))
    precision = MixedPrecisionPolicy(getattr(torch, ranks.dtype), torch.float32, cast_forward_inputs=False)
    for layer in policy.model.layers:
        fully_shard(layer, mesh=mesh, mp_policy=precision)
    # The root holds the embeddings and the heads, which the backward pass needs first.
    fully_shard(policy, mesh=mesh, mp_policy=precision, reshard_after_forward=False)
    return policy
