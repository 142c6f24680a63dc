"""Autocast, as it acts on `F.linear`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.ops import may_autocast
from .._extension import narrowed
from .plain_autograd import runs_separately

_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


def autocasts(tensor: Tensor) -> bool:
    if (tensor.is_cuda or tensor.is_cpu) and not may_autocast():
        return False
    device = tensor.device
    # Dynamo cannot trace is_autocast_available in torch 2.11.
    available = device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type)
    return available and torch.is_autocast_enabled(device.type)


def autocast_dtype(tensor: Tensor, dtype: torch.dtype | None = None) -> torch.dtype:
    """Of the tensor, or of another on its device that has this dtype."""
    dtype = dtype or tensor.dtype
    casts = dtype in _CASTABLE and autocasts(tensor)
    return torch.get_autocast_dtype(tensor.device.type) if casts else dtype


def with_autocast(function: Callable[..., Any], x: Tensor) -> Callable[..., Any]:
    """For as long as autocast stays as it is for x."""
    return (lambda *operands: function(*autocast(*operands))) if autocasts(x) else function


def autocast(*operands: Any) -> Sequence[Any]:
    """As autocast would hand them to `F.linear`. Tensors are on the device of the first."""
    if not autocasts(operands[0]):
        return operands
    dtype = torch.get_autocast_dtype(operands[0].device.type)
    return [
        _cast(t, dtype)
        if isinstance(t, Tensor) and t.dtype is not dtype and t.dtype in _CASTABLE
        else t
        for t in operands
    ]


def _cast(t: Tensor, dtype: torch.dtype) -> Tensor:
    """Our products give the gradient of a float32 weight in float32, which saves its cast."""
    is_weight = type(t) is torch.nn.Parameter and t.ndim == 2 and t.dtype is torch.float32
    if not (is_weight and t.is_cuda) or torch.compiler.is_compiling() or runs_separately(t):
        return t.to(dtype)
    return narrowed(t, dtype) if has_wide_products(dtype, t.device) else t.to(dtype)


def has_wide_products(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether cuBLAS gives a float32 product of 16-bit factors."""
    if dtype is torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return _capability(device) >= (8, 0)


_capability = functools.cache(torch.cuda.get_device_capability)
