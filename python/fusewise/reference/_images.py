"""The norms of images, whose dimensions are [samples, channels, ...]."""

from typing import Any

import torch
from torch import Tensor

from .._options import Act
from .._schemas.arguments import check_kinds
from .._schemas.declarations import DECLARATIONS
from ._activations import activation
from ._checks import checked
from ._common import DType, along, evaluate

__all__ = ["channel_rms_norm", "group_norm"]


def _finished(
    n: Tensor, weight: Tensor | None, bias: Tensor | None, scale: Any = None, shift: Any = None
) -> Tensor:
    n = n if weight is None else n * along(weight, 1, n)
    n = n if bias is None else n + along(bias, 1, n)
    n = n if scale is None else n * (1 + scale)
    return n if shift is None else n + shift


def _laid_out(y: Tensor, channels_last: bool | None) -> Tensor:
    if channels_last is None:
        return y
    return y.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else y.contiguous()


def _normalised_groups(x: Tensor, num_groups: int, eps: float) -> Tensor:
    groups = x.unflatten(1, (num_groups, x.shape[1] // num_groups))
    within = tuple(range(2, groups.ndim))
    centred = groups - groups.mean(within, keepdim=True)
    centred = centred - centred.mean(within, keepdim=True)  # By how much the mean was rounded.
    return (centred * (centred.square().mean(within, keepdim=True) + eps).rsqrt()).flatten(1, 2)


@checked
def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    eps: float = 1e-5,
    act: Act | None = None,
    beta: float = 1.0,
    channels_last: bool | None = None,
    out_dtype: DType = None,
) -> Tensor:
    """act(`F.group_norm(x + addend, num_groups, weight, bias)` · (1 + scale) + shift).

    `addend`, `scale` and `shift` broadcast to x, with one value for each channel and maybe for each
    sample. `channels_last` chooses the result's layout, which by default is that of x.
    """

    def formula(x: Tensor, addend: Tensor | None, *others: Any) -> Tensor:
        n = _normalised_groups(x if addend is None else x + addend, num_groups, eps)
        return activation(act or "identity", beta)(_finished(n, *others))

    y = evaluate(formula, (x, addend, weight, bias, scale, shift), out_dtype or x.dtype, None)
    return _laid_out(y, channels_last)


def group_norm_and_statistics(
    x: Tensor, *operands: Any, num_groups: int, **options: Any
) -> tuple[Tensor, Tensor]:
    """The overload `group_norm.statistics`. Only the kernels' backward reads its second result."""
    names = DECLARATIONS["group_norm"].operands
    check_kinds("group_norm", names, dict(zip(names, (x, *operands), strict=False)) | options)
    y = vars(group_norm)["__wrapped__"](x, num_groups, *operands, **options)
    dtypes = [getattr(t, "dtype", None) for t in (y, x, *operands, *options.values())]
    dtype = torch.float64 if torch.float64 in dtypes else torch.float32
    return y, x.new_zeros(x.shape[0], 5, x.shape[1], dtype=dtype)


@checked
def channel_rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    min_norm: float = 0.0,
    act: Act | None = None,
    beta: float = 1.0,
    channels_last: bool | None = None,
    out_dtype: DType = None,
) -> Tensor:
    """act(x / √(mean(x²) + eps) · weight + bias), with the mean over the channels of each position.

    A position whose norm is below `min_norm` counts as having that norm, as in `F.normalize`.
    """

    def formula(x: Tensor, *others: Any) -> Tensor:
        squares = x.square().sum(1, keepdim=True)
        squares = torch.where(squares < min_norm**2, min_norm**2, squares)
        n = x * (squares / x.shape[1] + eps).rsqrt()
        return activation(act or "identity", beta)(_finished(n, *others))

    y = evaluate(formula, (x, weight, bias), out_dtype or x.dtype, None)
    return _laid_out(y, channels_last)
