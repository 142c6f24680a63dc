"""A gated unit and the linear layer after it, without keeping their product for backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from typing_extensions import Unpack

import fusewise

from .._compat import apply_of
from .._options import GateOptions
from .common import autocasts, column_sums, needs_plain_autograd
from .gate import check_gate_options, gate_backward


def gated_linear(
    x: Tensor,
    up: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    **gate_options: Unpack[GateOptions],
) -> Tensor:
    """`F.linear(gated_act(x, up, **gate_options), weight, bias)`, in less memory.

    Backward recomputes the gate's result from x and up instead of saving it. With `up=None`, x is
    packed. `bias` is the linear layer's, and autocast acts as on `F.linear`.
    """
    check_gate_options("gated_linear", gate_options)
    if isinstance(x, torch.fx.Proxy):
        return F.linear(fusewise.gated_act(x, up, **gate_options), weight, bias)
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):
        name, value = ("weight", weight) if isinstance(x, Tensor) else ("x", x)
        raise TypeError(
            f"fusewise.gated_linear: {name} is a {type(value).__name__}, but must be a tensor"
        )
    if not (torch.is_grad_enabled() and _recomputes(x, up, weight, bias)):
        return _composed(x, up, weight, bias, gate_options)
    if torch.compiler.is_compiling():
        # The compiler would merge a Function's recomputation with the first one, and save that.
        return checkpoint(_composed, x, up, weight, bias, gate_options, use_reentrant=False)
    return _apply(x, up, weight, bias, gate_options)


def _recomputes(x: Tensor, up: Tensor | None, weight: Tensor, bias: Tensor | None) -> bool:
    # Otherwise autograd keeps either the gate's inputs or its result, and never both.
    keeps_both = weight.requires_grad and (x.requires_grad or getattr(up, "requires_grad", False))
    return (
        keeps_both
        and weight.ndim == 2
        and (bias is None or bias.ndim == 1)
        and not needs_plain_autograd()
    )


def _composed(
    x: Tensor, up: Tensor | None, weight: Tensor, bias: Tensor | None, options: GateOptions
) -> Tensor:
    product = fusewise.gated_act(x, up, **options)
    try:
        return F.linear(product, weight, bias)
    except RuntimeError:
        _explain_misfit(product, weight, bias)
        raise


def _explain_misfit(product: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Raises for an argument that F.linear refuses, whose own errors name none."""

    def require(holds: bool, name: str, came: object, accepted: str) -> None:
        if not holds:
            raise RuntimeError(f"fusewise.gated_linear: {name} is {came}, but must be {accepted}")

    require(product.ndim > 0, "x", "0-d", "at least 1-d")
    width, device = product.shape[-1], product.device
    fits = weight.ndim in (1, 2) and weight.shape[-1] == width
    require(fits, "weight", list(weight.shape), f"[outputs, {width}] to fit the gate's result")
    if bias is not None:
        rows = weight.shape[:-1]
        require(bias.shape == rows, "bias", list(bias.shape), f"{list(rows)} to fit weight")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is None:
            continue
        require(tensor.device == device, name, f"on {tensor.device}", f"on {device} like x")
        fits = autocasts(device) or tensor.dtype == product.dtype
        require(fits, name, tensor.dtype, f"{product.dtype} like the gate's result")


class GatedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        options: GateOptions,
    ) -> Tensor:
        ctx.save_for_backward(x, up, weight)
        ctx.options = options
        # F.linear may return a view, and a Function's view cannot be changed in place.
        return _composed(x, up, weight, bias, options).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Made of differentiable ops, so that it has a backward of its own.

        `grad` has the dtype in which forward multiplied, with or without autocast. Autograd casts
        each result to its input's dtype.
        """
        x, up, weight = ctx.saved_tensors
        wants_x, wants_up, _, wants_bias, _ = ctx.needs_input_grad
        outputs, width = weight.shape
        rows = grad.shape[:-1].numel()
        flat = grad.reshape(rows, outputs)

        # The product is freed before its gradient, of the same size, is made.
        product = fusewise.gated_act(x, up, **ctx.options).to(grad.dtype).reshape(rows, width)
        grad_weight = flat.T @ product
        del product
        grad_product = (flat @ weight.to(grad.dtype)).view(*grad.shape[:-1], width)
        grad_x, grad_up = gate_backward(grad_product, x, up, ctx.options, wants_x | wants_up << 1)
        return (
            grad_x if wants_x else None,
            grad_up if wants_up else None,
            grad_weight,
            column_sums(flat) if wants_bias else None,
            None,
        )


_apply = apply_of(GatedLinear)
