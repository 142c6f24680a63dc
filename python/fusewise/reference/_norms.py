"""RMS normalisation, alone and after a residual add."""

import functools

import torch
from torch import Tensor

from ._checks import checked
from ._common import DType, Out, evaluate

__all__ = ["add_rms_norm", "rms_norm"]


def _norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    round_before_weight: bool,
    out_dtype: DType,
) -> Tensor:
    def formula(wide: Tensor) -> Tensor:
        n = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        if round_before_weight:
            n = n.to(x.dtype).to(wide.dtype)
        if weight is None:
            return n
        factor = weight.to(wide.dtype)
        return n * (factor + weight_offset if weight_offset else factor)

    return evaluate(formula, (x,), out_dtype, None)


@checked
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: DType = None,
    out: Out = None,
) -> Tensor:
    """n · (weight + weight_offset), where n = x / √(mean(x²) + eps) over the last dimension.

    Gemma has `weight_offset=1`. `round_before_weight` rounds n to x's dtype first, as Llama does.
    The weight never widens the result.
    """
    y = _norm(x, weight, eps, weight_offset, round_before_weight, out_dtype)
    return y if out is None else out.copy_(y)


@checked
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    residual2: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: DType = None,
    out: Out = None,
    residual_out: Out = None,
) -> tuple[Tensor, Tensor]:
    """(y, h): h = x + residual (+ residual2), rounded once, and y = `rms_norm` of h.

    `out_dtype` and `out` are y's. `residual_out`, which needs `out`, takes h. To work in place,
    pass `out=x, residual_out=residual`.
    """
    addends = (x, residual) if residual2 is None else (x, residual, residual2)
    h = evaluate(lambda *wide: functools.reduce(torch.add, wide), addends, None, None)
    y = _norm(h, weight, eps, weight_offset, round_before_weight, out_dtype)
    return y if out is None else out.copy_(y), h if residual_out is None else residual_out.copy_(h)
