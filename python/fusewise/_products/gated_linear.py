"""A gated unit and the linear layer after it, without keeping their product for backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from typing_extensions import Unpack

from .._extension import gated_linear_node
from .._ops import functions as ops
from .._options import GateOptions
from . import fp8 as in_fp8
from .autocast import autocast_dtype, autocasts
from .checks import Checks
from .gate import checked_gate_options
from .plain_autograd import needs_plain_autograd, runs_separately


def gated_linear(
    x: Tensor,
    up: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    fp8: bool = False,
    **gate_options: Unpack[GateOptions],
) -> Tensor:
    """`F.linear(gated_act(x, up, **gate_options), weight, bias)`, in less memory.

    Backward recomputes the gate's result from x and up instead of saving it. With `up=None`, x is
    packed. `bias` is the linear layer's, and autocast acts as on `F.linear`. With `fp8`, that
    layer is `fp8_linear`.
    """
    gate_options = checked_gate_options("gated_linear", gate_options)
    if fp8 is not False:
        Checks("gated_linear").flag("fp8", fp8)
        return fp8_gated_linear(x, up, weight, bias, gate_options)
    if isinstance(x, torch.fx.Proxy):
        return F.linear(ops.gated_act(x, up, **gate_options), weight, bias)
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
    return _through_node(x, up, weight, bias, gate_options)


def fp8_gated_linear(
    x: Tensor, up: Any, weight: Tensor, bias: Tensor | None, options: Any
) -> Tensor:
    if not isinstance(x, torch.fx.Proxy):
        checks = Checks("gated_linear")
        checks.tensors({"x": x, "weight": weight}, {"bias": bias})
        in_fp8.check_operands(checks, x, {"weight": weight}, {"bias": bias})
        checks.shape("bias", bias, weight.shape[0])
        if _is_one_fp8_node(x, up, weight, options) and not runs_separately(x, up, weight, bias):
            return in_fp8.mlp_end(x, up, None, weight, bias, options)
    return in_fp8.fp8_linear(ops.gated_act(x, up, **options), weight, bias)


def _is_one_fp8_node(x: Tensor, up: Any, weight: Tensor, options: Any) -> bool:
    """Whether the gate keeps its dtype, broadcasts nothing, and gives rows that fit the weight."""
    if x.ndim == 0 or x.dtype is not autocast_dtype(x) or options.get("dim", -1) != -1:
        return False
    is_alike = up is None or (isinstance(up, Tensor) and (up.shape, up.dtype) == (x.shape, x.dtype))
    width = weight.shape[1] * (2 if up is None else 1)
    return is_alike and x.shape[-1] == width and options.get("out_dtype") in (None, x.dtype)


def unchecked_gated_linear(
    x: Tensor, up: Tensor | None, weight: Tensor, bias: Tensor | None, options: Any
) -> Tensor:
    """`gated_linear` for callers whose arguments have the right types, since checks take time."""
    is_eager = isinstance(x, Tensor) and not torch.compiler.is_compiling()
    if is_eager and _recomputes(x, up, weight, bias):
        return _through_node(x, up, weight, bias, options)
    return gated_linear(x, up, weight, bias, **options)


def _through_node(
    x: Tensor, up: Tensor | None, weight: Tensor, bias: Tensor | None, options: Any
) -> Tensor:
    try:
        y = gated_linear_node(x, up, weight, bias, options)
    except RuntimeError:
        _explain_misfit(ops.gated_act(x, up, **options), weight, bias)
        raise
    return _composed(x, up, weight, bias, options) if y is None else y


def _recomputes(x: Tensor, up: Tensor | None, weight: Tensor, bias: Tensor | None) -> bool:
    # Otherwise autograd keeps either the gate's inputs or its result, and never both.
    keeps_both = weight.requires_grad and (x.requires_grad or getattr(up, "requires_grad", False))
    return (
        keeps_both
        and weight.ndim == 2
        and (up is None or isinstance(up, Tensor))
        and (bias is None or bias.ndim == 1)
        and not needs_plain_autograd()
    )


def _composed(
    x: Tensor, up: Tensor | None, weight: Tensor, bias: Tensor | None, options: GateOptions
) -> Tensor:
    product = ops.gated_act(x, up, **options)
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
        fits = autocasts(product) or tensor.dtype == product.dtype
        require(fits, name, tensor.dtype, f"{product.dtype} like the gate's result")
