"""A whole gated MLP. On sm_90 its gate runs inside the matrix products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Unpack

from .._extension import gated_mlp_node
from .._options import GateOptions
from . import fp8 as in_fp8
from .autocast import autocast, autocasts
from .checks import Checks
from .gate import checked_gate_options, may_have_epilogue
from .gated_linear import gated_linear
from .plain_autograd import runs_separately

_traced_node = torch.ops.fusewise._gated_mlp.default


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor | None,
    down_weight: Tensor,
    *,
    fp8: bool = False,
    **gate_options: Unpack[GateOptions],
) -> Tensor:
    """`F.linear(gated_act(F.linear(x, gate_weight), F.linear(x, up_weight)), down_weight)`.

    With `up_weight=None`, `gate_weight` is packed. Backward keeps the gate's inputs and not its
    result. Autocast acts as on `F.linear`. With `fp8`, the layers are `fp8_linear`.
    """
    gate_options = checked_gate_options("gated_mlp", gate_options, without=("dim",))
    operands = x, gate_weight, up_weight, down_weight
    Checks("gated_mlp").flag("fp8", fp8)
    if isinstance(x, torch.fx.Proxy):
        return _composed(*operands, gate_options, fp8)
    _check(*operands, gate_options.get("out_dtype"))
    return (_in_fp8 if fp8 else unchecked_gated_mlp)(*operands, gate_options)


def _in_fp8(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor | None, down_weight: Tensor, options: Any
) -> Tensor:
    weights = {"gate_weight": gate_weight, "up_weight": up_weight, "down_weight": down_weight}
    in_fp8.check_operands(Checks("gated_mlp"), x, weights, {})
    if runs_separately(x, *weights.values()) or options.get("out_dtype") is not None:
        return _composed(x, gate_weight, up_weight, down_weight, options, fp8=True)
    shared = in_fp8.input_of(x, [gate_weight, up_weight])
    return in_fp8.mlp(shared, x, gate_weight, up_weight, None, down_weight, None, options)


def unchecked_gated_mlp(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor | None, down_weight: Tensor, options: Any
) -> Tensor:
    """`gated_mlp` for callers whose arguments have the right types, since checks take time."""
    operands = x, gate_weight, up_weight, down_weight
    is_dense = x.layout is torch.strided and not x.is_nested and x.ndim > 0
    if not is_dense or runs_separately(*operands):
        return _composed(*operands, options)
    x, gate_weight, up_weight, down_weight = autocast(*operands)
    weights = [gate_weight] if up_weight is None else [gate_weight, up_weight]
    if not torch.compiler.is_compiling():
        y = gated_mlp_node(x, weights, down_weight, options)
    elif may_have_epilogue(x) and options.get("out_dtype") is None:
        y = _traced_node(x, weights, down_weight, **options)
    else:
        y = None  # The compiler then sees every product.
    return _composed(*operands, options) if y is None else y


def _composed(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor | None,
    down_weight: Tensor,
    options: Any,
    fp8: bool = False,
) -> Tensor:
    linear: Any = in_fp8.fp8_linear if fp8 else F.linear
    gate = linear(x, gate_weight)
    up = None if up_weight is None else linear(x, up_weight)
    return gated_linear(gate, up, down_weight, fp8=fp8, **options)


def _check(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor | None,
    down_weight: Tensor,
    out_dtype: torch.dtype | None,
) -> None:
    checks = Checks("gated_mlp")
    required = {"x": x, "gate_weight": gate_weight, "down_weight": down_weight}
    checks.tensors(required, {"up_weight": up_weight})
    if x.ndim == 0:
        checks.fail("x", "0-d", "at least 1-d")
    checks.shape("gate_weight", gate_weight, "intermediate", x.shape[-1])
    checks.shape("up_weight", up_weight, *gate_weight.shape)
    rows = gate_weight.shape[0]
    if up_weight is None and rows % 2 != 0:
        checks.fail("gate_weight", list(gate_weight.shape), "of an even number of rows when packed")
    checks.shape("down_weight", down_weight, "outputs", rows // 2 if up_weight is None else rows)
    if not autocasts(x):
        checks.floats(x=x, gate_weight=gate_weight, up_weight=up_weight)
        if down_weight.dtype != (dtype := out_dtype or x.dtype):
            checks.fail("down_weight", down_weight.dtype, f"{dtype} like the gate's result")
