"""Weight gradients that wait for a free core.

Nothing else in a backward pass depends on a linear layer's weight gradient, and those are a third of its matrix
products. So a learner with one core hands them to a second thread, which runs wherever the workers leave room.
Splitting every operation over two threads is slower, because each then waits for a core that a worker holds.
"""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor


class DeferredGradients:
    """For one rank that trains all weights, in float32. Either thread computes the same bits."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._helper = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
        self._pending: dict[Tensor, tuple[Future[None], list[Tensor]]] = {}
        self._sums: dict[Tensor, Tensor] = {}
        for module in model.modules():
            if type(module) is torch.nn.Linear:
                module.forward = functools.partial(self._forward, module)  # type: ignore[method-assign]

    def defer(self, weight: Tensor, *factors: Tensor) -> None:
        if weight in self._pending:  # its terms are added in order, and by one thread at a time
            self.catch_up()
        held = list(factors)
        self._pending[weight] = self._helper.submit(self._add, weight, held), held

    def catch_up(self) -> None:
        """After each backward pass, so that its activations are freed. This thread takes what is not yet begun."""
        while self._pending:
            weight, (future, factors) = self._pending.popitem()
            if future.cancel():
                self._add(weight, factors)
            else:
                future.result()

    def deliver(self) -> None:
        """After the last one, add the sums to `grad`."""
        while self._sums:
            weight, total = self._sums.popitem()
            weight.grad = total if weight.grad is None else total.add_(weight.grad)

    def _add(self, weight: Tensor, factors: list[Tensor]) -> None:
        if weight in self._sums:
            self._sums[weight].addmm_(*factors)
        else:
            self._sums[weight] = torch.mm(*factors)
        factors.clear()

    def _forward(self, layer: torch.nn.Linear, x: Tensor) -> Tensor:
        if torch.get_num_threads() > 1 or not torch.is_grad_enabled():
            return torch.nn.functional.linear(x, layer.weight, layer.bias)
        output: Tensor = _Linear.apply(x, layer.weight, self)
        return output if layer.bias is None else output + layer.bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, deferred: DeferredGradients) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight, ctx.deferred = weight, deferred
        return torch.nn.functional.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        (x,) = ctx.saved_tensors
        ctx.deferred.defer(ctx.weight, gradient.detach().flatten(0, -2).T, x.detach().flatten(0, -2))
        return gradient @ ctx.weight if ctx.needs_input_grad[0] else None, None, None
