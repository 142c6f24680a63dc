"""Rotary embedding, alone and after RMSNorm."""

import torch
from torch import Tensor

from ._checks import checked
from ._common import DType, Out, evaluate
from ._norms import rms_normalised

__all__ = ["rms_norm_rope", "rope"]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    columns = cos.shape[-1]
    paired, rest = x[..., :columns], x[..., columns:]
    side = -1 if interleaved else -2
    pairs = paired.unflatten(-1, (columns // 2, 2) if interleaved else (2, columns // 2))
    a, b = pairs.select(side, 0), pairs.select(side, 1)
    turned = torch.stack([-b, a], side).flatten(-2)
    return torch.cat([paired * cos.to(x.dtype) + turned * sin.to(x.dtype), rest], -1)


@checked
def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    out_dtype: DType = None,
    out: Out = None,
) -> Tensor:
    """x · cos + turn(x) · sin in the first R = `cos.shape[-1]` columns. The rest pass through.

    turn maps each pair (a, b) to (-b, a). The pairs are columns i and i + R/2, or 2i and 2i + 1 if
    `interleaved`. `cos` and `sin` broadcast to those columns, and never widen the result.
    """
    return evaluate(lambda wide: _rotated(wide, cos, sin, interleaved), (x,), out_dtype, out)


@checked
def rms_norm_rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None = None,
    *,
    interleaved: bool = False,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: DType = None,
    out: Out = None,
) -> Tensor:
    """`rope` of `rms_norm` of x, with no rounding between the two."""

    def formula(wide: Tensor) -> Tensor:
        rounding = x.dtype if round_before_weight else None
        return _rotated(
            rms_normalised(wide, weight, eps, weight_offset, rounding), cos, sin, interleaved
        )

    return evaluate(formula, (x,), out_dtype, out)
