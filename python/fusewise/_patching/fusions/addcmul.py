"""A branch that is scaled on its way into an add: by a gate, or by LayerScale."""

from typing import Any

from torch import Tensor

from ..._ops import functions as ops
from ..match import Found, fusion
from ..operands import are_floats, converts, is_broadcast_operand, is_row_major
from ..read.dtypes import dtype_of
from ..read.steps import memory_of
from ..read.terms import Term, has_op, may_be_tensor, subterms
from ..sites import later


def addcmul(addend: Any, a: Any, b: Any, is_first: bool, dtype: Any) -> Tensor | None:
    """`is_first` is whether the addend is on the left, and so decides the result's layout."""
    if (factors := factors_of(addend, a, b, dtype)) is None:
        return None
    leads = is_first and addend.shape == factors[0].shape and 0 not in addend.stride()
    if not (leads or (is_row_major(addend) and is_row_major(a) and is_row_major(b))):
        return None
    return later(ops.addcmul, addend, *factors, out_dtype=dtype)


def factors_of(addend: Any, a: Any, b: Any, dtype: Any) -> tuple[Tensor, Tensor] | None:
    """The branch, and the gate that broadcasts to it."""
    if a is None or b is None or not are_floats(addend, a, b):
        return None
    x, gate = (a, b) if is_broadcast_operand(b, a) else (b, a)
    fits = is_broadcast_operand(gate, x) and is_broadcast_operand(addend, x)
    return (x, gate) if fits and converts(x.dtype, dtype) else None


def _is_branch(found: Found, factor: Term) -> bool:
    """A submodule's result, or a modulation. Other products are mostly small."""
    memory = memory_of(factor)
    if memory.op == "input":
        return memory.args[0] in found.graph.around.branches
    is_modulation = memory.op == "add" and 1 in memory.args
    return is_modulation or memory.op == "linear" or len(memory.module) > len(found.root.module)


@fusion("(PRODUCT := X * GATE) + ADDEND")
def _replace(found: Found) -> Term:
    factors = found["X"], found["GATE"]
    found.require(all(map(may_be_tensor, (*factors, found["ADDEND"]))))
    is_layer_scale = memory_of(found["PRODUCT"]).module != found.root.module
    found.require(is_layer_scale or any(_is_branch(found, factor) for factor in factors))
    total = memory_of(found.root)
    is_first = has_op(total, "add") and found["PRODUCT"] not in subterms(
        total.args[:1], found.inner.__contains__
    )
    dtype = dtype_of(found.root, found.inner.__contains__)
    operands = found["ADDEND"], found.saved("X"), found.saved("GATE")
    return found.call("addcmul", addcmul, *operands, is_first, dtype)


FUSIONS = [_replace]
