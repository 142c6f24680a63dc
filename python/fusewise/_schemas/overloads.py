"""Calls the overload of an op that fits the arguments, as cheaply as Python can."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._compat.ops import Function
from .._extension import fast_call

_TENSORS = (torch.Tensor, torch.fx.Proxy)


def functional_and_out(name: str) -> tuple[Function, Function]:
    """The op that returns its results, and the one that writes to `out`. Dynamo can trace both."""
    packet = getattr(torch.ops.fusewise, name)
    ops = {overload: getattr(packet, overload) for overload in packet.overloads()}
    if "Scalar" not in ops:
        return ops["default"], ops.get("out") or _without_out(name)
    return (
        _by_operands(ops["default"], ops["Scalar"], ops["Scalar_Tensor"]),
        _by_operands(ops["out"], ops["Scalar_out"], ops["Scalar_Tensor_out"]),
    )


def with_fast_call(name: str, general: Function) -> Function:
    """`general`, but calls that need no conversion skip torch's parser. Dynamo cannot trace it."""
    return fast_call(name, getattr(torch.ops.fusewise, name).overloads(), general)


def private_op(name: str) -> Function:
    """An op that has no Python function, for calls with positional arguments."""
    traced = getattr(torch.ops.fusewise, name).default
    direct = with_fast_call(name, traced)
    return lambda *args: (traced if is_dynamo_compiling() else direct)(*args)


def _without_out(name: str) -> Function:
    def refuse(*_: Any, **__: Any) -> None:
        raise TypeError(f"fusewise.{name} has no argument out")

    return refuse


def _by_operands(tensors: Function, number_last: Function, number_first: Function) -> Function:
    def call(a: Any, b: Any, **keywords: Any) -> Any:
        if not isinstance(b, _TENSORS):
            return number_last(a, b, **keywords)
        return (tensors if isinstance(a, _TENSORS) else number_first)(a, b, **keywords)

    return call
