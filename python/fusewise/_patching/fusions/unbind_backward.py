"""Q, K and V that are cut from one tensor by `permute(...).unbind(0)`.

Backward would stack their gradients in the permuted order, and then copy them into the order of
memory. Cut in the order of memory, the same views need only the stack.
"""

import functools
from typing import Any

from torch.compiler import is_compiling

from ..match import Found, fusion
from ..operands import are_floats
from ..read.terms import Term, has_op

LABEL = "faster backward of unbind"


def unbind(packed: Any) -> Any:
    if not (getattr(packed, "requires_grad", False) and are_floats(packed)) or is_compiling():
        return None
    order, back = _permutations(packed.stride())
    return tuple([part.permute(back) for part in packed.permute(order).unbind(order.index(0))])


@functools.lru_cache
def _permutations(strides: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """Into the order of memory, and for each part out of it."""
    order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    others = [dim for dim in order if dim != 0]
    return order, sorted(range(len(others)), key=others.__getitem__)


@fusion("X.unbind(0)", through_casts=False)
def _replace(found: Found) -> Term:
    found.require(has_op(found["X"], "permute"))
    return found.call(LABEL, unbind, found["X"])


FUSIONS = [_replace]
