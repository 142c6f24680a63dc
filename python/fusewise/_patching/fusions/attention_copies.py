"""Copies of Q, K and V that attention does not need: its kernels take any dense last dimension."""

from typing import Any

from torch.compiler import is_compiling

from ..match import Found, Graph, fusion
from ..operands import are_floats, is_row_major
from ..read.terms import Term, has_op

LABEL = "no copy before attention"
# Of heads and tokens.
SWAPS: list[Any] = [("transpose", *dims) for dims in ((1, 2), (2, 1), (-3, -2), (-2, -3))]
SWAPS += [("permute", 0, 2, 1, 3)]


def uncopied(x: Any, leads: bool) -> Any:
    """`leads` is whether the result of attention may get the layout of x."""
    if is_compiling() or not (are_floats(x) and x.ndim == 4 and x.numel() and x.stride(3) == 1):
        return None
    # Each row is then aligned as it would be in a copy.
    width, (batch, head, row, _) = x.shape[3], x.stride()
    if batch % width or head % width or row % width or x.storage_offset() % width:
        return None
    return x if batch and head and row and (not leads or is_row_major(x.transpose(1, 2))) else None


def _readers(graph: Graph, step: Term) -> list[Term] | None:
    """The steps that use it, or None if other code may."""
    return None if graph.names_of(step) else [user for user in graph.users[step] if user.is_data]


def _hides_layout(graph: Graph, step: Term) -> bool:
    """Whether all that is made from it has the same strides, whichever it has itself."""
    if step.op == "contiguous":  # It may no longer copy what attention has saved.
        return not graph.may_change_later(step)
    if step.op == "linear" or (step.fusion and has_op(step.fusion.fallback, "linear")):
        return True
    readers = _readers(graph, step) if step.op in ("reshape", "flatten", "to", "getitem") else None
    return readers is not None and all(_hides_layout(graph, user) for user in readers)


def _puts_heads_back(graph: Graph, step: Term) -> bool:
    """Without the copy its result is contiguous or as it was, so a `view` of it still works."""
    readers = _readers(graph, step) if (step.op, *step.args[1:]) in SWAPS else None
    return readers is not None and all(_hides_layout(graph, user) for user in readers)


def _leads(heads: Term, user: Term) -> bool:
    return user.op == "attention" and user.args[0] is heads


def is_seen_only_by_attention(graph: Graph, heads: Term) -> bool:
    """So that its heads and tokens may lie in either order."""
    for user in (users := _readers(graph, heads) or []):
        if user.op not in ("attention", "attention_interface") or heads in user.args[3:]:
            return False
        readers = _readers(graph, user)
        if _leads(heads, user) and not (
            readers and all(_puts_heads_back(graph, s) for s in readers)
        ):
            return False
    return bool(users) and not graph.may_change_later(heads)


@fusion("X.contiguous()", through_casts=False)
def _replace(found: Found) -> Term:
    found.require(is_seen_only_by_attention(found.graph, found.root))
    leads = any(_leads(found.root, user) for user in found.graph.users[found.root])
    return found.call(LABEL, uncopied, found["X"], leads)


FUSIONS = [_replace]
