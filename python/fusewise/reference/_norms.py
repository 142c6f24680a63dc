"""RMSNorm and LayerNorm: alone, after a residual add, and with a gate."""

import functools

import torch
from torch import Tensor

from .._options import NormGate
from ._activations import activation
from ._checks import checked
from ._common import DType, Out, evaluate, promoted

__all__ = ["add_layer_norm", "add_rms_norm", "gated_rms_norm", "layer_norm", "rms_norm"]


def rms_normalised(
    wide: Tensor, weight: Tensor | None, eps: float, weight_offset: float, rounding: DType
) -> Tensor:
    """`rounding` is the dtype to round to before the weight, if any."""
    n = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if rounding is not None:
        n = n.to(rounding).to(wide.dtype)
    if weight is None:
        return n
    factor = weight.to(wide.dtype)
    return n * (factor + weight_offset if weight_offset else factor)


def _norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    round_before_weight: bool,
    out_dtype: DType,
) -> Tensor:
    rounding = x.dtype if round_before_weight else None
    return evaluate(
        lambda wide: rms_normalised(wide, weight, eps, weight_offset, rounding),
        (x,),
        out_dtype,
        None,
    )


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


@checked
def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    *,
    act: NormGate = "silu",
    gate_first: bool = False,
    eps: float = 1e-6,
    round_before_weight: bool = False,
    out_dtype: DType = None,
    out: Out = None,
) -> Tensor:
    """`rms_norm(x, weight)` · act(gate), or with `gate_first`, `rms_norm(x · act(gate), weight)`.

    The first is Qwen3-Next's, and the second Mamba-2's. `gate` has x's shape.
    """
    rounding = promoted(x, gate) if round_before_weight else None

    def formula(wide: Tensor, wide_gate: Tensor) -> Tensor:
        factor = activation(act, 1.0)(wide_gate)
        if gate_first:
            return rms_normalised(wide * factor, weight, eps, 0, rounding)
        return rms_normalised(wide, weight, eps, 0, rounding) * factor

    return evaluate(formula, (x, gate), out_dtype, out)


def _layer_norm(
    x: Tensor, eps: float, out_dtype: DType, out: Out, *affine: Tensor | None
) -> Tensor:
    def formula(wide: Tensor) -> Tensor:
        weight, bias, scale, shift = (t if t is None else t.to(wide.dtype) for t in affine)
        centred = wide - wide.mean(-1, keepdim=True)
        # Again, for what the first mean lost in its rounding.
        centred = centred - centred.mean(-1, keepdim=True)
        y = rms_normalised(centred, weight, eps, 0, None)
        y = y if bias is None else y + bias
        y = y if scale is None else y * (1 + scale)
        return y if shift is None else y + shift

    return evaluate(formula, (x,), out_dtype, out)


@checked
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    eps: float = 1e-5,
    out_dtype: DType = None,
    out: Out = None,
) -> Tensor:
    """(n · weight + bias) · (1 + scale) + shift, where n = (x - mean) / √(variance + eps).

    It works over the last dimension. `weight` and `bias` are 1-D, and `scale` and `shift` broadcast
    to x. None of them widens the result.
    """
    return _layer_norm(x, eps, out_dtype, out, weight, bias, scale, shift)


@checked
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    eps: float = 1e-5,
    out_dtype: DType = None,
    out: Out = None,
    residual_out: Out = None,
) -> tuple[Tensor, Tensor]:
    """(y, h): h = residual + gate · x, rounded once, and y = `layer_norm` of h.

    `gate` broadcasts to h, and never widens it. `out_dtype` and `out` are y's. `residual_out`,
    which needs `out`, takes h.
    """

    def total(branch: Tensor, wide: Tensor) -> Tensor:
        return wide + (branch if gate is None else branch * gate.to(branch.dtype))

    h = evaluate(total, (x, residual), None, None)
    y = _layer_norm(h, eps, out_dtype, out, weight, bias, scale, shift)
    return y, h if residual_out is None else residual_out.copy_(h)
