"""A branch that is scaled on its way into an add: by a gate, LayerScale or stochastic depth."""

from typing import Any

import torch
from torch import Tensor

from ..._ops import functions as ops
from ..match import Found, fusion
from ..operands import are_floats, converts, is_broadcast_operand, is_row_major
from ..read.dtypes import dtype_of
from ..read.steps import memory_of
from ..read.terms import Term, call, has_op, is_step, may_be_tensor, subterms
from ..read.vocabulary import VIEWS
from ..sites import later


def addcmul(addend: Any, a: Any, b: Any, is_first: bool, dtype: Any) -> Tensor | None:
    factors = _fitting(addend, a, b, is_first, dtype)
    return factors and later(ops.addcmul, addend, *factors, out_dtype=dtype)


def add_dropped(
    addend: Any, a: Any, b: Any, is_first: bool, dtype: Any, branch_dtype: Any, depth: Any
) -> Any:
    """`depth` is a function of stochastic depth, and its options. Without a scale, b is 1."""
    is_scaled = type(b) is not int or b != 1
    if not are_floats(a):
        return None
    if (factors := _fitting(addend, a, b if is_scaled else a.new_ones(1), is_first, dtype)) is None:
        return None
    x, scale = factors if is_scaled else (a, None)
    return later(_add_dropped, addend, x, scale, dtype, branch_dtype, depth)


def _add_dropped(
    addend: Tensor, x: Tensor, scale: Tensor | None, dtype: Any, branch_dtype: Any, depth: Any
) -> Tensor:
    drop, *options = depth
    gate = drop(x.new_ones(x.shape[0], *[1] * (x.ndim - 1), dtype=branch_dtype), *options)
    if scale is not None:  # It starts at about 1e-6, of which float16 has only four bits.
        gate = (gate.float() if gate.dtype is torch.half else gate) * scale
    return ops.addcmul(addend, x, gate, out_dtype=dtype)


def _fitting(addend: Any, a: Any, b: Any, is_first: bool, dtype: Any) -> Any:
    """`is_first` is whether the addend is on the left, and so decides the result's layout."""
    if (factors := factors_of(addend, a, b, dtype)) is None:
        return None
    x, gate = factors
    # A vector has no say in the layout, so the product's is the branch's, as in channels last.
    is_alike = addend.stride() == x.stride() and gate.numel() in gate.shape
    leads = (is_first or is_alike) and addend.shape == x.shape and 0 not in addend.stride()
    if not (leads or (is_row_major(addend) and is_row_major(a) and is_row_major(b))):
        return None
    return factors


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


def _moved(factor: Any, other: Any, view: str, *dims: Any) -> Any:
    """The factor with its dimensions where that view of the product has them."""
    if other is None or not are_floats(factor, other):
        return None
    if factor.ndim >= other.ndim:
        return getattr(factor, view)(*dims)
    moved = getattr(factor[(None,) * (other.ndim - factor.ndim)], view)(*dims)
    # With the strides that it has now, a vector would pass for an image in channels last.
    return moved.flatten().view(moved.shape)


_PRODUCT = "(PRODUCT := X * GATE)"
# ConvNeXt scales while its channels are last.
_MOVES = ["transpose(A, B)", "movedim(A, B)"]
_MOVES += [f"permute({', '.join('ABCDE'[:count])})" for count in (1, 3, 4, 5)]
_MOVED = " | ".join(f"{_PRODUCT}.{view}" for view in _MOVES)


def _arguments(found: Found, branch: str) -> tuple[Any, ...]:
    """Those of `addcmul`."""
    scales = [] if found["GATE"] is None else [found["GATE"]]
    found.require(all(map(may_be_tensor, (found["X"], found["ADDEND"], *scales))))
    found.require(not any(is_step(found[name]) for name in "ABCDE"))
    total = memory_of(found.root)
    is_first = has_op(total, "add") and found[branch] not in subterms(
        total.args[:1], found.inner.__contains__
    )
    dtype = dtype_of(found.root, found.inner.__contains__)
    a, b = found.saved("X"), found.saved("GATE") if scales else 1
    for view in (step for step in found.inner if step.op in VIEWS):
        a, b = (call(_moved, *pair, view.op, *view.args[1:]) for pair in ((a, b), (b, a)))
    return found["ADDEND"], a, b, is_first, dtype


@fusion(f"({_PRODUCT} | {_MOVED}) + ADDEND")
def _scaled(found: Found) -> Term:
    arguments = _arguments(found, "PRODUCT")
    is_layer_scale = memory_of(found["PRODUCT"]).module != found.root.module
    found.require(is_layer_scale or any(_is_branch(found, found[name]) for name in ("X", "GATE")))
    return found.call("addcmul", addcmul, *arguments)


@fusion(f"(DROPPED := drop_path({_PRODUCT} | {_MOVED} | X, DEPTH)) + ADDEND")
def _dropped(found: Found) -> Term:
    arguments = _arguments(found, "DROPPED")
    (step,) = (step for step in found.inner if step.op == "drop_path")
    arguments += (dtype_of(step, found.inner.__contains__), found["DEPTH"])
    return found.call("addcmul with stochastic depth", add_dropped, *arguments)


FUSIONS = [_dropped, _scaled]
