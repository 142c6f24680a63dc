"""An activation or a gate between two quantised matrix products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._options import Act, Rounding, ScaleLayout
from ._activations import activation
from ._checks import checked
from ._common import DType, Out, promoted
from ._gated import gate

__all__ = ["act_quant", "scaled_act"]

_LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448, torch.float8_e5m2: 57344}


class _ForInference(torch.autograd.Function):
    """The identity, with the backward of the fused ops, which raises."""

    generate_vmap_rule = True

    @staticmethod
    def forward(z: Tensor, name: str) -> Tensor:
        return z.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.op_name = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.ops.fusewise._no_gradient(grad, grad, ctx.op_name), None


def _for_inference(z: Tensor, name: str) -> Tensor:
    return _ForInference.apply(z, name) if z.requires_grad else z


def _activated(
    x: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    dequant_scale: Tensor | None,
    row_scale: Tensor | None,
    *,
    gated: bool,
    act: str | None,
    beta: float,
    **gate_options: Any,
) -> Tensor:
    compute = torch.promote_types(promoted(x, up), torch.float32)
    z = x.to(compute)
    if dequant_scale is not None:
        z = z * dequant_scale.flatten()
    if row_scale is not None:
        z = z * row_scale
    if bias is not None:
        z = z + bias.to(compute)
    if up is None and not gated:
        return activation(act or "identity", beta)(z)
    up = None if up is None else up.to(compute)
    return gate(z, up, act=act or "identity", beta=beta, **gate_options)


def _stored(
    z: Tensor,
    dtype: torch.dtype,
    rounding: Rounding = "even",
    qmin: int | None = None,
    qmax: int | None = None,
) -> Tensor:
    largest = _LARGEST[dtype]
    # Some versions of torch cast what is too large for FP8 to NaN.
    z = z.clamp(-largest if qmin is None else qmin, largest if qmax is None else qmax)
    if dtype != torch.int8:
        return z.to(dtype)
    # Twice the fraction is exact, and reaches 1 at a tie. Adding 0.5 could round up too early.
    whole = z.round() if rounding == "even" else z.trunc() + (2 * z.frac()).trunc()
    return whole.nan_to_num(0.0).to(dtype)


@checked
def scaled_act(
    x: Tensor,
    up: Tensor | None = None,
    bias: Tensor | None = None,
    dequant_scale: Tensor | None = None,
    row_scale: Tensor | None = None,
    shift: Tensor | None = None,
    smooth: Tensor | None = None,
    scale: Tensor | None = None,
    *,
    act: Act | None = None,
    gated: bool = False,
    beta: float = 1.0,
    interleaved: bool = False,
    swap: bool = False,
    limit: float | None = None,
    limit_after: bool = False,
    offset: float = 0.0,
    out_dtype: DType = None,
    rounding: Rounding = "even",
    qmin: int | None = None,
    qmax: int | None = None,
    out: Out = None,
) -> Tensor:
    """Dequantises, activates and quantises with the caller's scales. For inference only.

    1. An int32 x is multiplied by `dequant_scale`, one for each column, and by `row_scale`,
       [..., 1]. Both are float32.
    2. The bias is added and `act` applied. With `gated` or `up`, that is `gated_act`.
    3. This z becomes (z + shift) · smooth, with one of each for each column of the result.
    4. A float `out_dtype` stores z. int8 and FP8 store z / scale, where `scale` is one float32.
       FP8 saturates. int8 rounds ties to "even" or "away" from zero, clamps to [qmin, qmax]
       (±127 by default), and stores NaN as 0.
    """
    layout = {"interleaved": interleaved, "swap": swap}
    limits = {"limit": limit, "limit_after": limit_after, "offset": offset}
    z = _activated(
        x, up, bias, dequant_scale, row_scale, gated=gated, act=act, beta=beta, **layout, **limits
    )
    if shift is not None:
        z = z + shift.to(z.dtype)
    if smooth is not None:
        z = z * smooth.to(z.dtype)
    z = _for_inference(z if scale is None else z / scale.reshape(()), "scaled_act")
    dtype = out_dtype or promoted(x, up)
    # Without an activation z may still be x, which must not be returned.
    result = z.to(dtype, copy=z is x) if scale is None else _stored(z, dtype, rounding, qmin, qmax)
    return result if out is None else out.copy_(result)


def _group_maxima(magnitudes: Tensor, group_size: int | None) -> Tensor:
    width = magnitudes.shape[-1]
    size = group_size or max(width, 1)
    groups = (width + size - 1) // size if group_size else 1
    return F.pad(magnitudes, (0, groups * size - width)).unflatten(-1, (groups, size)).amax(-1)


def _up_to_power_of_two(scale: Tensor) -> Tensor:
    fraction = torch.frexp(scale).mantissa
    return torch.where(scale.isfinite() & (fraction > 0.5), scale / fraction, scale)


def _laid_out(scale: Tensor, layout: str) -> Tensor:
    if layout == "row":
        return scale.contiguous()
    rows = scale.shape[0]
    padding = (rows + 3) // 4 * 4 - rows if layout == "column_aligned" else 0
    columns = F.pad(scale.mT, (0, padding)).clone(memory_format=torch.contiguous_format)
    return columns[:, :rows].mT


@checked
def act_quant(
    x: Tensor,
    up: Tensor | None = None,
    bias: Tensor | None = None,
    dequant_scale: Tensor | None = None,
    row_scale: Tensor | None = None,
    *,
    act: Act | None = None,
    gated: bool = False,
    beta: float = 1.0,
    interleaved: bool = False,
    swap: bool = False,
    limit: float | None = None,
    limit_after: bool = False,
    offset: float = 0.0,
    out_dtype: torch.dtype = torch.float8_e4m3fn,
    group_size: int | None = None,
    min_amax: float = 1e-10,
    pow2_scale: bool = False,
    scale_layout: ScaleLayout = "row",
) -> tuple[Tensor, Tensor]:
    """Activates, and quantises with scales of its own: (q, scale). For inference only.

    z is as after steps 1 and 2 of `scaled_act`. For each row, or each `group_size` (32, 64 or 128)
    columns, scale = max(max|z|, min_amax) / Q and q = z / scale. Q is 448, 57344 or 127 for an
    `out_dtype` of float8_e4m3fn, float8_e5m2 or int8. `pow2_scale` first rounds the scale up to a
    power of two.

    `scale` is float32, [..., 1] or [..., groups]. For a 2-D x, `scale_layout="column"` gives it
    strides (1, rows), and "column_aligned" rounds that stride up to a multiple of 4.
    """
    layout = {"interleaved": interleaved, "swap": swap}
    limits = {"limit": limit, "limit_after": limit_after, "offset": offset}
    z = _activated(
        x, up, bias, dequant_scale, row_scale, gated=gated, act=act, beta=beta, **layout, **limits
    )
    z = _for_inference(z, "act_quant")
    amax = _group_maxima(z.abs(), group_size).clamp(min=min_amax)
    # On CUDA, dividing by a number multiplies by its reciprocal, and 448 / 448 could exceed 1.
    scale = (amax / torch.full_like(amax, _LARGEST[out_dtype])).float()
    if pow2_scale:
        scale = _up_to_power_of_two(scale)
    by_column = scale.repeat_interleave(group_size, -1)[..., : z.shape[-1]] if group_size else scale
    return _stored(z / by_column, out_dtype), _laid_out(scale, scale_layout)
