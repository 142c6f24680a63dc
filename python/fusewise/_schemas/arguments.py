"""What torch's parser and dispatcher would let pass silently, or refuse without a word of why."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def check_constant(function: str, key: str, value: Any) -> None:
    """torch reads a tensor that is given for a number as that number, and drops its gradient."""
    if not isinstance(value, Tensor):
        return
    needs_gradient = value.requires_grad and torch.is_grad_enabled()
    if needs_gradient or forward_ad.unpack_dual(value).tangent is not None:
        raise RuntimeError(
            f"fusewise.{function}: {key} is a tensor that needs a gradient, but must be a "
            "constant; detach it, or write the formula with tensor operations"
        )


def as_number(option: Any) -> Any:
    """The value of a tensor or a NumPy scalar, which may have changed by the time of backward."""
    is_array = not isinstance(option, int | float) and hasattr(option, "item")
    return option.item() if is_array else option


def check_kinds(op: str, operands: tuple[str, ...], arguments: Mapping[str, Any]) -> None:
    """That the `operands` are dense tensors, and that no other argument needs a gradient."""
    for key, value in arguments.items():
        if key not in operands:
            check_constant(op, key, value)
        elif isinstance(value, Tensor) and (kind := _unless_dense(value)):
            raise RuntimeError(f"fusewise.{op}: {key} is {kind}, but must be dense")


def _unless_dense(tensor: Tensor) -> str | None:
    if tensor.is_nested:
        return "a nested tensor"
    if tensor.is_quantized:
        return f"a quantized tensor ({tensor.dtype})"
    # Dynamo traces no sparse tensor, and inside a backward pass may not read a layout.
    dense = torch.compiler.is_dynamo_compiling() or tensor.layout == torch.strided
    return None if dense else str(tensor.layout)


def without_numpy(value: Any) -> Any:
    """A NumPy scalar as a Python number. Dynamo holds it as a tensor, and so it stays one there."""
    if type(value).__module__ != "numpy" or value.ndim > 0:
        return value
    return torch.as_tensor(value).double() if torch.compiler.is_dynamo_compiling() else value.item()
