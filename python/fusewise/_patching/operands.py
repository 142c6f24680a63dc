"""Which tensors patched code hands to the ops. Any other goes to the original steps."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._products.checks import FLOAT_DTYPES
from .match import Layout

FLOATS = frozenset(FLOAT_DTYPES)


def are_floats(x: Any, *others: Any) -> bool:
    """Whether they are dense float tensors on one device. The others may be None."""
    if not isinstance(x, Tensor):
        return False
    device, is_traced = x.device, is_compiling()
    # Autograd refuses to save such a tensor, but took the copy that a cast made.
    refuses_inference = not is_traced and torch.is_grad_enabled()
    for t in (x, *others):
        cls = type(t)
        if cls is not Tensor and cls is not nn.Parameter:
            if t is None:
                continue
            # Tracers have classes of their own for plain tensors, and DTensor knows our ops.
            if not (isinstance(t, Tensor) and (is_traced or cls.__name__ == "DTensor")):
                return False
        if t.dtype not in FLOATS or t.layout is not torch.strided or t.is_nested:
            return False
        if t.device != device or (refuses_inference and t.is_inference()) or _has_two_formats(t):
            return False
    return True


def _has_two_formats(x: Tensor) -> bool:
    """Contiguous, with the strides of channels last. PyTorch's results for it have either."""
    if x.ndim not in (4, 5) or x.stride(1) != 1 or not x.is_contiguous():
        return False
    return x.stride(-1) != 1 or x.shape[2:].numel() > 1


def is_broadcast_operand(operand: Tensor, x: Tensor) -> bool:
    """Whether an op takes it as a gate, a scale or a shift of x."""
    fits = operand.ndim > 0 and broadcasts_to(operand.shape, x.shape)
    return fits and converts(x.dtype, operand.dtype)


def broadcasts_to(shape: torch.Size, target: torch.Size) -> bool:
    if len(shape) > len(target):
        return False
    for i in range(1, len(shape) + 1):  # noqa: SIM110 (a generator takes twice the time)
        if shape[-i] != 1 and shape[-i] != target[-i]:
            return False
    return True


def converts(dtype: torch.dtype, out_dtype: Any) -> bool:
    """Whether an op takes `out_dtype` for data of `dtype`. None stands for the same."""
    if out_dtype is None or out_dtype is dtype:
        return True
    return out_dtype in FLOATS and (dtype is torch.float64) == (out_dtype is torch.float64)


def is_row_major(x: Tensor) -> bool:
    """Whether an elementwise result for it is contiguous."""
    if x.is_contiguous():
        return True
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size != 1]
    return all([strides[i] >= strides[i + 1] > 0 for i in range(len(strides) - 1)])  # noqa: C419


def is_channels_last(x: Tensor) -> bool:
    """Of an image or a video."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return x.ndim in formats and x.is_contiguous(memory_format=formats[x.ndim])


def laid_out(x: Tensor, layout: Layout) -> Tensor | None:
    """The data for which an op's result has the strides that the steps' result has, if any."""
    if x.is_contiguous() or is_row_major(x):
        return x
    if layout == "kept":
        return None if 0 in x.stride() else x
    return x.contiguous() if layout == "contiguous" else None
