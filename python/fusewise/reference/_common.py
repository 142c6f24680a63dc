"""What the formulas share: computing in float32, rounding once, and the rules at the edges."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

DType = torch.dtype | None
Out = Tensor | None


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def promoted(*operands: Tensor | float | None) -> torch.dtype:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    deciding = [x for x in tensors if x.ndim > 0] or tensors
    return functools.reduce(torch.promote_types, [x.dtype for x in deciding])


def evaluate(
    formula: Callable[..., Tensor], operands: tuple[Any, ...], out_dtype: DType, out: Out
) -> Tensor:
    """`formula` of the widened operands, rounded once."""
    usual = promoted(*operands)
    dtype = out_dtype or usual
    compute = torch.float64 if torch.float64 in (usual, dtype) else torch.float32
    widened = [x.to(compute) if isinstance(x, Tensor) else x for x in operands]
    result = formula(*widened)
    return result.to(dtype) if out is None else out.copy_(result.to(dtype))


def step_rounding(round_steps: bool, *operands: Tensor | None) -> Callable[[Tensor], Tensor]:
    """What to do to an intermediate result: with `round_steps`, round it to the operands' dtype."""
    dtype = promoted(*operands)
    if not round_steps or dtype.itemsize > 2:
        return unrounded
    return lambda x: x.to(dtype).to(x.dtype)


def unrounded(x: Tensor) -> Tensor:
    return x


def along(vector: Tensor, dim: int, x: Tensor) -> Tensor:
    """A 1-D tensor, shaped to broadcast along `dim` of x."""
    return vector[(slice(None), *[None] * (x.ndim - 1 - dim % x.ndim))]


# No gradient passes at the bound. torch.clamp passes it in some versions.
def clamp_max(x: Tensor, bound: float) -> Tensor:
    return torch.where(x < bound, x, x.detach().clamp(max=bound))


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    return torch.where((x > low) & (x < high), x, x.detach().clamp(low, high))


def rectifier(curve: Callable[[Tensor], Tensor], x: Tensor, saturated: float = 1e30) -> Tensor:
    """A curve that tends to 0 on the left and to x on the right, with those limits put in."""
    inner = curve(torch.where(x.abs() > saturated, 0, x))
    return torch.where(x > saturated, x, torch.where(x < -saturated, 0, inner))
