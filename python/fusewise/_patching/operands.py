"""Which tensors patched code hands to the ops. Any other goes to the original code."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._compat import is_alias_of
from .._products.common import FLOAT_DTYPES

FLOATS = frozenset(FLOAT_DTYPES)


def is_dense_float(x: Any) -> bool:
    """Of a class that knows our ops. Tracers have classes of their own for plain tensors."""
    cls = type(x)
    return (
        (
            cls is Tensor
            or cls is nn.Parameter
            or (isinstance(x, Tensor) and (is_compiling() or cls.__name__ == "DTensor"))
        )
        and x.dtype in FLOATS
        and x.layout is torch.strided
        and not x.is_nested
    )


def is_like(a: Any, b: Any) -> bool:
    """Whether `a` is a dense float tensor with the shape and the device of `b`."""
    return is_dense_float(a) and a.shape == b.shape and a.device == b.device


def is_row_of(parameter: Any, x: Any) -> bool:
    """Whether it is absent, or has one value for each column of x."""
    return parameter is None or (
        is_dense_float(parameter)
        and parameter.shape == x.shape[-1:]
        and parameter.device == x.device
    )


def is_broadcast_operand(operand: Any, x: Tensor) -> bool:
    """Whether an op takes it as a gate, a scale or a shift of x."""
    return (
        is_dense_float(operand)
        and operand.ndim > 0
        and operand.device == x.device
        and broadcasts_to(operand.shape, x.shape)
        and converts(x.dtype, operand.dtype)
    )


def broadcasts_to(shape: torch.Size, target: torch.Size) -> bool:
    if len(shape) > len(target):
        return False
    for i in range(1, len(shape) + 1):  # noqa: SIM110 (a generator takes twice the time)
        if shape[-i] != 1 and shape[-i] != target[-i]:
            return False
    return True


def converts(dtype: torch.dtype, out_dtype: Any) -> bool:
    """Whether an op takes `out_dtype` for data of `dtype`."""
    return out_dtype in FLOATS and (dtype is torch.float64) == (out_dtype is torch.float64)


def is_row_major(x: Tensor) -> bool:
    """Whether an op's result for it is contiguous."""
    if x.is_contiguous():
        return True
    strides = x.stride()
    return all([strides[i] >= strides[i + 1] > 0 for i in range(len(strides) - 1)])  # noqa: C419


def promoted(*dtypes: Any) -> Any:
    """None stands for a number. It asks torch only if it must, since that is slow."""
    result = None
    for dtype in dtypes:
        if dtype is not None and dtype is not result:
            result = dtype if result is None else torch.promote_types(result, dtype)
    return result


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def shares_memory(x: Tensor, others: Any) -> bool:
    """With a tensor among `others`, at any depth of tuples, lists and dicts."""
    for other in others:
        if type(other) is int:
            continue
        if isinstance(other, Tensor):
            if is_alias_of(x, other):
                return True
        elif isinstance(other, (tuple, list, dict)):
            inner = other.values() if isinstance(other, dict) else other
            if shares_memory(x, inner):
                return True
    return False
