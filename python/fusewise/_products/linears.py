"""Several linear layers of one input. Its gradient is added up inside the matrix products."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat import apply_of
from .common import autocast, autocasts, column_sums


def linears(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    # As in F.linear, what is saved of a strided batch is a copy.
    operands = (x.contiguous() if x.ndim > 2 else x, *weights, *biases)
    return _apply(*(map(autocast, operands) if autocasts(x.device) else operands))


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
            if wanted[0] and of_x is None:
                # Backward may run under an autocast that forward did not.
                of_x = flat.mm(weight).to(flat.dtype)
            elif of_x is not None:
                of_x.addmm_(flat, weight)
            if wanted[1 + i]:
                # In the weight's layout, or autograd would copy it.
                of_weights[i] = flat.T.mm(rows) if weight.stride(1) == 1 else rows.T.mm(flat).T
            if wanted[1 + count + i]:
                of_biases[i] = column_sums(flat)
        return None if of_x is None else of_x.view(*leading, width), *of_weights, *of_biases


_apply = apply_of(Linears)
