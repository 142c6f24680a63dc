"""Calls the overload of an op that fits the arguments.

`torch.ops.fusewise.NAME` finds it too, but by trying each in turn, which takes microseconds.
"""

from collections.abc import Callable
from typing import Any

import torch

from . import _extension  # noqa: F401

Function = Callable[..., Any]


def plain_and_out(name: str) -> tuple[Function, Function | None]:
    """The op that returns its results, and the one that writes to `out`."""
    packet = getattr(torch.ops.fusewise, name)
    names = packet.overloads()
    if "Scalar" not in names:
        return packet.default, packet.out if "out" in names else None
    return (
        _by_operands(packet.default, packet.Scalar, packet.Scalar_Tensor),
        _by_operands(packet.out, packet.Scalar_out, packet.Scalar_Tensor_out),
    )


def _by_operands(tensors: Function, number_last: Function, number_first: Function) -> Function:
    def call(a: Any, b: Any, **keywords: Any) -> Any:
        if not isinstance(b, torch.Tensor):
            return number_last(a, b, **keywords)
        return (tensors if isinstance(a, torch.Tensor) else number_first)(a, b, **keywords)

    return call
