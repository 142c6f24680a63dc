"""A copy in another order of memory. Between transposed tensors, ours is several times as fast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops import functions as ops
from .plain_autograd import runs_separately

_FEWEST_ELEMENTS = 2**22  # With fewer, the host's time counts more.


def relaid(x: Tensor, strides: Sequence[int]) -> Tensor:
    if x.stride() == tuple(strides):
        return x
    if not gains(x):
        return x.new_empty_strided(x.shape, strides).copy_(x)
    trains = x.requires_grad and torch.is_grad_enabled()
    return _Relaid.apply(x, strides) if trains else _copy(x, strides)


def strides_of(x: Tensor, memory_format: torch.memory_format) -> tuple[int, ...]:
    """Those of `torch.empty_like(x, memory_format=...)`."""
    return torch.empty_like(x, device="meta", memory_format=memory_format).stride()


def contiguous(x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    if x.is_contiguous(memory_format=memory_format) or not gains(x):
        return x.contiguous(memory_format=memory_format)
    return relaid(x, strides_of(x, memory_format))


def gains(x: Tensor) -> bool:
    """Whether our kernel is worth its call for a transposed x."""
    is_eager = x.is_cuda and not torch.compiler.is_compiling()
    return is_eager and x.numel() >= _FEWEST_ELEMENTS and not runs_separately(x)


def _copy(x: Tensor, strides: Sequence[int]) -> Tensor:
    return ops.mul(x, 1, out=x.new_empty_strided(x.shape, strides))


class _Relaid(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, strides: Sequence[int]) -> Tensor:
        return _copy(x, strides)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
