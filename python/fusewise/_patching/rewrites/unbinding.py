"""Q, K and V that are cut from one tensor by `permute(...).unbind(0)`.

Backward would stack their gradients in the permuted order, and then copy them into the order of
memory. Cut in the order of memory, the same views need only the stack.
"""

import ast
import functools
from typing import Any

import torch

from ..operands import is_dense_float
from .body import Body


def rewrite(body: Body) -> None:
    for node in body.flow.order:
        match node:
            case ast.Call(ast.Attribute(packed, "unbind"), [ast.Constant(0)], []):
                if body.is_free(node) and all(map(_is_permuted, body.flow.sources(packed))):
                    body.replace(node, unbind, packed)
                    body.note(node, "packed gradient")


def _is_permuted(source: Any) -> bool:
    match source:
        case ast.Call(ast.Attribute(_, "permute")):
            return True
    return False


def unbind(packed: Any) -> Any:
    trains = is_dense_float(packed) and packed.requires_grad and packed.ndim > 0
    if not trains or torch.compiler.is_compiling():
        return packed.unbind(0)
    order, back = _permutations(packed.stride())
    return tuple([part.permute(back) for part in packed.permute(order).unbind(order.index(0))])


@functools.lru_cache
def _permutations(strides: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """Into the order of memory, and for each part out of it."""
    order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    others = [dim for dim in order if dim != 0]
    return order, sorted(range(len(others)), key=others.__getitem__)
