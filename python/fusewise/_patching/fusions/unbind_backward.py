"""Q, K and V that are cut from one tensor by `permute(...).unbind(0)`.

Backward would stack their gradients in the permuted order, and then copy them into the order of
memory. Cut in the order of memory, the same views need only the stack.
"""

from typing import Any

from torch.compiler import is_compiling

from ..match import Found, fusion
from ..operands import are_floats
from ..read.terms import Term, has_op
from ..sites import for_training, later

LABEL = "faster backward of unbind"


@for_training
def unbind(packed: Any) -> Any:
    if not (getattr(packed, "requires_grad", False) and are_floats(packed)) or is_compiling():
        return None
    order = sorted(range(packed.ndim), key=packed.stride, reverse=True)
    others = [dim for dim in order if dim != 0]
    return later(_unbound, packed, order, sorted(range(len(others)), key=others.__getitem__))


def _unbound(packed: Any, order: list[int], back: list[int]) -> Any:
    """`order` leads into the order of memory, and `back` leads each part out of it."""
    return tuple([part.permute(back) for part in packed.permute(order).unbind(order.index(0))])


@fusion("X.unbind(0)", through_casts=False)
def _replace(found: Found) -> Term:
    found.require(has_op(found["X"], "permute"))
    return found.call(LABEL, unbind, found["X"])


FUSIONS = [_replace]
