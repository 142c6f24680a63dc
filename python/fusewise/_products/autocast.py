"""Autocast, as it acts on `F.linear`."""

from collections.abc import Sequence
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


def autocast(*operands: Any) -> Sequence[Any]:
    """As autocast would hand them to `F.linear`. They are None, or on the device of the first."""
    if not autocasts(operands[0]):
        return operands
    dtype = torch.get_autocast_dtype(operands[0].device.type)
    return [
        t.to(dtype) if t is not None and t.dtype is not dtype and t.dtype in _CASTABLE else t
        for t in operands
    ]
