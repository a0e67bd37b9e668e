"""A learner's linear layers in float32: the faster library for their products, and weight gradients that wait.

Nothing else in a backward pass depends on a linear layer's weight gradient, and those are a third of its matrix
products. So a learner with one core hands them to a second thread, which runs wherever the workers leave room.
Splitting every operation over two threads is slower, because each then waits for a core that a worker holds.

A processor that multiplies bfloat16 does so twice as fast, and the backward pass may use that, as it does on a GPU. The
forward pass never does, so log-probabilities stay exact, and the gradients are still added up in float32.
"""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from stream_rl.cpu import onednn


class LearnerLinears:
    """For one rank. Either thread computes the same bits."""

    def __init__(self, model: torch.nn.Module, *, defers: bool, rounds_gradients: bool) -> None:
        self.uses_onednn = onednn.IS_FASTER
        self.rounds_gradients = rounds_gradients
        self._defers = defers
        self._helper = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
        self._pending: dict[Tensor, tuple[Future[None], list[Tensor]]] = {}
        self._sums: dict[Tensor, Tensor] = {}
        for module in model.modules():
            if type(module) is torch.nn.Linear:
                module.forward = functools.partial(self._forward, module)  # type: ignore[method-assign]

    @contextlib.contextmanager
    def computing_with(self, uses_onednn: bool, rounds_gradients: bool) -> Iterator[None]:
        usual = self.uses_onednn, self.rounds_gradients
        self.uses_onednn = uses_onednn and onednn.IS_AVAILABLE
        self.rounds_gradients = rounds_gradients and onednn.TAKES_BFLOAT16  # else it would be very slow
        try:
            yield
        finally:
            self.uses_onednn, self.rounds_gradients = usual

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x Wᵀ` in float32, multiplied in the precision of `x`."""
        if x.dtype == torch.bfloat16:
            return torch.nn.functional.linear(x, weight.bfloat16()).float()
        return onednn.linear(x, weight) if self.uses_onednn else torch.nn.functional.linear(x, weight)

    def weight_gradient(self, weight: Tensor, *factors: Tensor) -> Tensor | None:
        """The product of the factors, or None if it is deferred."""
        if not self._is_deferring:
            return self.product(*factors)
        if weight in self._pending:  # its terms are added in order, and by one thread at a time
            self.catch_up()
        held = list(factors)
        self._pending[weight] = self._helper.submit(self._add, weight, held), held
        return None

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

    @property
    def _is_deferring(self) -> bool:
        return self._defers and torch.get_num_threads() == 1

    def _add(self, weight: Tensor, factors: list[Tensor]) -> None:
        left, right = factors
        if weight not in self._sums:
            self._sums[weight] = self.product(left, right)
        elif self.uses_onednn or self.rounds_gradients:  # neither adds in place, so a head's is computed in pieces
            for total, piece in zip(self._sums[weight].split(4096), left.split(4096), strict=True):
                total.add_(self.product(piece, right))
        else:
            self._sums[weight].addmm_(left, right.T)
        factors.clear()

    def _forward(self, layer: torch.nn.Linear, x: Tensor) -> Tensor:
        if not self.uses_onednn and not ((self._is_deferring or self.rounds_gradients) and torch.is_grad_enabled()):
            return torch.nn.functional.linear(x, layer.weight, layer.bias)
        output: Tensor = _Linear.apply(x, layer.weight, self)
        return output if layer.bias is None else output + layer.bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, linears: LearnerLinears) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.weight, ctx.linears = weight, linears
        return linears.product(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x,), of_weight = ctx.saved_tensors, None
        if ctx.linears.rounds_gradients:
            gradient = gradient.bfloat16()
        if x is not None:
            factors = gradient.detach().flatten(0, -2).T, x.detach().flatten(0, -2).T
            of_weight = ctx.linears.weight_gradient(ctx.weight, *factors)
        return ctx.linears.product(gradient, ctx.weight.T) if ctx.needs_input_grad[0] else None, of_weight, None
