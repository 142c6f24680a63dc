"""Several linear layers of one input. Its gradient is added up inside the matrix products."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import autocast, autocasts, column_sums


def linears(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    operands = (x, *weights, *biases)
    return Linears.apply(*(map(autocast, operands) if autocasts(x.device) else operands))


class Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        count = len(parameters) // 2
        weights, biases = parameters[:count], parameters[count:]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1 : 1 + count]) else None, *weights)
        # F.linear may return a view, and a Function's view cannot be changed in place.
        return tuple(F.linear(x, w, b).detach() for w, b in zip(weights, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        """Made of differentiable ops, so that it has a backward of its own."""
        x, *weights = ctx.saved_tensors
        count, wanted = len(weights), ctx.needs_input_grad
        of_x = None
        of_weights: list[Tensor | None] = [None] * count
        of_biases = of_weights.copy()
        rows: Any = None if x is None else x.reshape(x.shape[:-1].numel(), x.shape[-1])
        for i, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
            if grad is None:
                continue
            leading, (outputs, width) = grad.shape[:-1], weight.shape
            flat = grad.reshape(leading.numel(), outputs)
            if wanted[0]:
                of_x = flat.mm(weight) if of_x is None else of_x.addmm_(flat, weight)
            if wanted[1 + i]:
                of_weights[i] = flat.T.mm(rows)
            if wanted[1 + count + i]:
                of_biases[i] = column_sums(flat)
        return None if of_x is None else of_x.view(*leading, width), *of_weights, *of_biases
