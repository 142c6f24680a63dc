"""The gate inside a matrix product, as ops for a compiler. In eager mode, C++ nodes run it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._extension import build_info, gate_in_backward, gate_in_forward
from .._ops import functions as ops
from .._ops.registry import define_private
from .gate import SCHEMA_OF_OPTIONS, gate_backward
from .plain_autograd import distinct

_HAS_KERNELS = build_info()["cutlass"] is not None


def may_have_epilogue(x: Tensor) -> bool:
    """The ops decide the rest as they run, since a compiler need not know the sizes."""
    return _HAS_KERNELS and x.is_cuda and x.dtype in (torch.bfloat16, torch.float16)


def _forward_in_steps(
    x: Tensor, weights: list[Tensor], keeps_arguments: bool, **options: Any
) -> list[Tensor]:
    arguments = [F.linear(x, weight) for weight in weights]
    return [*(arguments if keeps_arguments else ()), ops.gated_act(*arguments, **options)]


def _forward(
    x: Tensor, weights: list[Tensor], keeps_arguments: bool, **options: Any
) -> list[Tensor]:
    made = gate_in_forward(x, weights, keeps_arguments, options)
    return made or _forward_in_steps(x, weights, keeps_arguments, **options)


def _backward_in_steps(
    grad: Tensor, down: Tensor, x: Tensor, up: Tensor | None, wants_product: bool, **options: Any
) -> list[Tensor]:
    count, wanted = (1, 0b01) if up is None else (2, 0b11)
    gradients = gate_backward(grad @ down, x, up, options, wanted)[:count]  # type: ignore[arg-type]
    return [*gradients, *([ops.gated_act(x, up, **options)] if wants_product else ())]


def _backward(
    grad: Tensor, down: Tensor, x: Tensor, up: Tensor | None, wants_product: bool, **options: Any
) -> list[Tensor]:
    made = gate_in_backward(grad, down, x, up, wants_product, options)
    return made or _backward_in_steps(grad, down, x, up, wants_product, **options)


# Both take matrices. They give the gate's arguments or their gradients, and then its product.
gated_projections = define_private(
    "_gated_projections(Tensor x, Tensor[] weights, bool keeps_arguments, "
    f"*, {SCHEMA_OF_OPTIONS}) -> Tensor[]",
    _forward,
    _forward_in_steps,
)
gated_linear_backward = define_private(
    "_gated_linear_backward(Tensor grad, Tensor down, Tensor x, Tensor? up, bool wants_product, "
    f"*, {SCHEMA_OF_OPTIONS}) -> Tensor[]",
    _backward,
    _backward_in_steps,
)


def compiled_gated_mlp(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor | None, down: Tensor, options: Any
) -> Tensor:
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    weights = [gate_weight] if up_weight is None else [gate_weight, up_weight]
    if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *weights)):
        y = _GatedMlp.apply(*distinct(rows, gate_weight, up_weight, down), options)
    else:
        y = F.linear(gated_projections(rows, weights, False, **options)[0], down)
    return y.view(*x.shape[:-1], y.shape[-1])


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_weight: Tensor,
        up_weight: Tensor | None,
        down: Tensor,
        options: Any,
    ) -> Tensor:
        weights = [gate_weight] if up_weight is None else [gate_weight, up_weight]
        made = gated_projections(x, weights, True, **options)
        up = None if up_weight is None else made[1]
        ctx.save_for_backward(x, gate_weight, up_weight, down, made[0], up)
        ctx.options = options
        return F.linear(made[-1], down)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate_weight, up_weight, down, gate, up = ctx.saved_tensors
        wants_x, wants_gate, wants_up, wants_down, _ = ctx.needs_input_grad
        made = gated_linear_backward(grad.contiguous(), down, gate, up, wants_down, **ctx.options)
        of_down = grad.T @ made[-1] if wants_down else None
        of_x = made[0] @ gate_weight if wants_x else None
        if of_x is not None and up is not None:
            of_x = torch.addmm(of_x, made[1], up_weight)
        of_gate = made[0].T @ x if wants_gate else None
        return of_x, of_gate, made[1].T @ x if wants_up else None, of_down, None
