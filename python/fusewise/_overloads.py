"""Calls the overload of an op that fits the arguments.

`torch.ops.fusewise.NAME` finds it too, but by trying each in turn, which takes microseconds.
"""

from collections.abc import Callable
from typing import Any

import torch

from . import _extension  # noqa: F401

Function = Callable[..., Any]

_TENSORS = (torch.Tensor, torch.fx.Proxy)


def plain_and_out(name: str, *, traceable: bool = True) -> tuple[Function, Function]:
    """The op that returns its results, and the one that writes to `out`.

    Those that Dynamo need not trace skip a Python frame, which is a seventh of a small call.
    """
    packet = getattr(torch.ops.fusewise, name)
    ops = {overload: getattr(packet, overload) for overload in packet.overloads()}
    if not traceable:
        ops = {overload: op._op for overload, op in ops.items()}
    if "Scalar" not in ops:
        return ops["default"], ops.get("out") or _without_out(name)
    return (
        _by_operands(ops["default"], ops["Scalar"], ops["Scalar_Tensor"]),
        _by_operands(ops["out"], ops["Scalar_out"], ops["Scalar_Tensor_out"]),
    )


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
