"""Autocast, as it acts on `F.linear`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.ops import may_autocast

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
        t.to(dtype)
        if isinstance(t, Tensor) and t.dtype is not dtype and t.dtype in _CASTABLE
        else t
        for t in operands
    ]
