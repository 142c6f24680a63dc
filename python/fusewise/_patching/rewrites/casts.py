"""Casts to float32 and back around a fused op, which computes in float32 anyway.

(x.float() + gate * y).type_as(x)   →   add_uncast(widen_later(x), ...).type_as(x)
"""

import ast
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formulas.pattern import OpCall
from ..operands import converts, is_dense_float
from .body import Body


def drop_widening(body: Body, operand: ast.expr, consumer: ast.AST) -> bool:
    """Lets `x.float()` hand x itself to a helper that knows `Widened`."""
    match operand:
        case ast.Call(ast.Attribute(x, "float"), [], []) if body.is_free(operand):
            if body.flow.is_quiet(operand, consumer):
                body.replace(operand, widen_later, x)
                return True
    return False


def is_cast(body: Body, node: ast.expr) -> bool:
    """Whether it is cast at once, so that a helper may give an `Uncast` for it."""
    method = body.flow.parent_of(node)
    match method and body.flow.parent_of(method):
        case ast.Call(ast.Attribute(cast, "type_as" | "to")) as call if cast is node:
            return body.flow.is_quiet(node, call)
    return False


class Widened(NamedTuple):
    x: Tensor

    def run(self) -> Tensor:
        return self.x.float()


def widen_later(x: Any) -> Any:
    return Widened(x) if is_dense_float(x) and x.itemsize == 2 else x.float()


def unwidened(value: Any) -> tuple[Any, Any]:
    """The tensor, and the dtype that it counts as. That is None if the ops do not take it."""
    if isinstance(value, Widened):
        return value.x, torch.float32
    return value, value.dtype if is_dense_float(value) else None


def widened(value: Any) -> Any:
    return value.run() if isinstance(value, Widened) else value


class Uncast(NamedTuple):
    """An op that waits to learn which dtype to store."""

    call: OpCall

    def type_as(self, other: Any) -> Tensor:
        if is_dense_float(other) and other.device == self.call.x.device:
            return self.to(other.dtype)
        return self.call.run().type_as(other)

    def to(self, *args: Any, **keywords: Any) -> Tensor:
        given = [*args, *keywords.values()]
        is_dtype = len(given) == 1 and isinstance(given[0], torch.dtype)
        if is_dtype and converts(self.call.x.dtype, given[0]):
            return self.call.with_options(out_dtype=given[0]).run()
        return self.call.run().to(*args, **keywords)
