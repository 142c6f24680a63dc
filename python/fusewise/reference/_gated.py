"""The gated units."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._options import Act, Approximate
from ._activations import GELU_ACTS, activation
from ._checks import checked
from ._common import DType, Out, along, clamp, clamp_max, evaluate, step_rounding, unrounded

__all__ = ["gated_act", "geglu", "reglu", "swiglu", "swiglu_oai"]


def gate(
    x: Tensor,
    up: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    act: str,
    beta: float = 1.0,
    interleaved: bool = False,
    swap: bool = False,
    dim: int = -1,
    limit: float | None = None,
    limit_after: bool = False,
    offset: float = 0.0,
    step: Callable[[Tensor], Tensor] = unrounded,
) -> Tensor:
    """`gated_act` of inputs that are already wide. `step` rounds an intermediate result."""
    if bias is not None:
        x = step(x + along(bias, dim, x))
    if up is not None:
        a, b = x, up
    elif interleaved:
        a, b = x.unflatten(dim, (x.shape[dim] // 2, 2)).unbind(dim % x.ndim + 1)
    else:
        a, b = x.unflatten(dim, (2, x.shape[dim] // 2)).unbind(dim % x.ndim)
    if swap:
        a, b = b, a

    function = activation(act, beta)
    if limit is None or limit > torch.finfo(a.dtype).max:
        a = function(a)
    else:
        a = clamp_max(function(a), limit) if limit_after else function(step(clamp_max(a, limit)))
        b = step(clamp(b, -limit, limit))
    return step(a) * (step(b + offset) if offset else b)


def _gated(x: Tensor, up: Tensor | None, out_dtype: DType, out: Out, **options: Any) -> Tensor:
    operands = (x,) if up is None else (x, up)
    return evaluate(functools.partial(gate, **options), operands, out_dtype, out)


@checked
def gated_act(
    x: Tensor,
    up: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    act: Act = "silu",
    beta: float = 1.0,
    interleaved: bool = False,
    swap: bool = False,
    dim: int = -1,
    limit: float | None = None,
    limit_after: bool = False,
    offset: float = 0.0,
    out_dtype: DType = None,
    round_steps: bool = False,
    out: Out = None,
) -> Tensor:
    """act(a) · (b + offset).

    With `up`, a is x and b is up. Without, x is packed along `dim`: a is its first half and b its
    second, or, if `interleaved`, a is its even positions and b its odd ones. `swap` exchanges a
    and b. A 1-D `bias` is added to a packed x first.

    `limit` clamps b to ±limit, and caps a (or act(a), with `limit_after`) at limit.
    `act` is as in `bias_act`. `round_steps` rounds x + bias, act(a) and b + offset to the inputs'
    dtype, as eager does.
    """
    layout = {"interleaved": interleaved, "swap": swap, "dim": dim}
    limits = {"limit": limit, "limit_after": limit_after, "offset": offset}
    options = {"bias": bias, "act": act, "beta": beta, "step": step_rounding(round_steps, x, up)}
    return _gated(x, up, out_dtype, out, **options, **layout, **limits)


@checked
def swiglu(
    x: Tensor, up: Tensor | None = None, *, out_dtype: DType = None, out: Out = None
) -> Tensor:
    """silu(x) · up. Without `up`, the two are the halves of x's last dimension."""
    return _gated(x, up, out_dtype, out, act="silu")


@checked
def reglu(
    x: Tensor, up: Tensor | None = None, *, out_dtype: DType = None, out: Out = None
) -> Tensor:
    """relu(x) · up. Without `up`, the two are the halves of x's last dimension."""
    return _gated(x, up, out_dtype, out, act="relu")


@checked
def geglu(
    x: Tensor,
    up: Tensor | None = None,
    *,
    approximate: Approximate = "none",
    out_dtype: DType = None,
    out: Out = None,
) -> Tensor:
    """gelu(x) · up. Without `up`, the two are the halves of x's last dimension."""
    return _gated(x, up, out_dtype, out, act=GELU_ACTS[approximate])


@checked
def swiglu_oai(
    x: Tensor,
    up: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.702,
    limit: float | None = 7.0,
    interleaved: bool | None = None,
    out_dtype: DType = None,
    out: Out = None,
) -> Tensor:
    """gpt-oss's gate: swish(min(a, limit), alpha) · (clamp(b, -limit, limit) + 1).

    A packed x is interleaved, as gpt-oss stores it, unless `interleaved=False`.
    """
    options = {"act": "swish", "beta": alpha, "limit": limit, "offset": 1.0}
    return _gated(x, up, out_dtype, out, bias=bias, interleaved=interleaved is not False, **options)
