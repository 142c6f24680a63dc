"""The broadcasting ops."""

import operator

import torch
from torch import Tensor

from ._checks import checked
from ._common import DType, Out, evaluate

__all__ = ["add", "add3", "addcmul", "div", "maximum", "minimum", "mul", "sub"]


@checked
def add(
    a: Tensor | float, b: Tensor | float, *, out_dtype: DType = None, out: Out = None
) -> Tensor:
    """a + b. One of them may be a number."""
    return evaluate(operator.add, (a, b), out_dtype, out)


@checked
def add3(a: Tensor, b: Tensor, c: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """a + (b + c), such as a residual, a branch and the branch's bias."""
    return evaluate(lambda x, y, z: x + (y + z), (a, b, c), out_dtype, out)


@checked
def sub(
    a: Tensor | float, b: Tensor | float, *, out_dtype: DType = None, out: Out = None
) -> Tensor:
    """a - b. One of them may be a number."""
    return evaluate(operator.sub, (a, b), out_dtype, out)


@checked
def mul(
    a: Tensor | float, b: Tensor | float, *, out_dtype: DType = None, out: Out = None
) -> Tensor:
    """a · b. One of them may be a number. With 16-bit inputs, a float32 result is exact."""
    return evaluate(operator.mul, (a, b), out_dtype, out)


@checked
def div(
    a: Tensor | float, b: Tensor | float, *, out_dtype: DType = None, out: Out = None
) -> Tensor:
    """a / b. One of them may be a number."""
    return evaluate(torch.div, (a, b), out_dtype, out)


@checked
def maximum(a: Tensor, b: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """The larger of a and b, or NaN if either is. At a tie each gets half the gradient."""
    return evaluate(torch.maximum, (a, b), out_dtype, out)


@checked
def minimum(a: Tensor, b: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """The smaller of a and b, or NaN if either is. At a tie each gets half the gradient."""
    return evaluate(torch.minimum, (a, b), out_dtype, out)


@checked
def addcmul(
    input: Tensor,
    tensor1: Tensor,
    tensor2: Tensor,
    *,
    value: float = 1.0,
    out_dtype: DType = None,
    out: Out = None,
) -> Tensor:
    """input + value · tensor1 · tensor2."""
    return evaluate(lambda x, a, b: x + value * a * b, (input, tensor1, tensor2), out_dtype, out)
