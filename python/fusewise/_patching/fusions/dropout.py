"""A dropout, with the activation before it, or the add and the norm after it."""

from typing import Any

from torch import Tensor

from ..._options import Act
from ..._products.dropout import DROP_ADD_NORM, LONGEST_NORMED_ROW, can_draw, draw, drop
from ..match import Found, fusion
from ..operands import are_floats, converts
from ..read.terms import Term, may_be_tensor
from ..sites import later
from . import add_norm, norms
from .activations import activated, activation


def dropped(x: str) -> str:
    """The pattern for a dropout that is active."""
    return f"F.dropout({x}, P, TRAINING, INPLACE)"


def dropout_act(x: Any, p: Any, act: Act, beta: float, dtype: Any) -> Any:
    if not (are_floats(x) and converts(x.dtype, dtype) and can_draw(x, p, dtype)):
        return None
    return later(_dropping, drop, x, p, None, act=act, beta=beta, out_dtype=dtype, like=dtype)


def dropout_add(x: Any, p: Any, residual: Any) -> Any:
    return later(_dropping, drop, x, p, residual) if _takes(x, p, residual) else None


def dropout_add_norm(x: Any, p: Any, residual: Any, *arguments: Any) -> Any:
    """The norm of the sum, and the sum."""
    if not _takes(x, p, residual) or x.shape[-1] > LONGEST_NORMED_ROW:
        return None
    if (call := add_norm.call_of(residual, x, *arguments)) is None:
        return None
    kind, (weight, *others), options = call
    if any(operand is not None for operand in others[1:]):  # A modulation.
        return None
    return later(_dropping, DROP_ADD_NORM[kind.op], x, p, residual, weight, *others[:1], **options)


def _takes(x: Any, p: Any, residual: Any) -> bool:
    if residual is None or not (are_floats(x, residual) and converts(x.dtype, residual.dtype)):
        return False
    return residual.shape == x.shape and residual.is_contiguous() and can_draw(x, p)


def _dropping(
    op: Any, x: Tensor, p: float, *operands: Any, like: Any = None, **options: Any
) -> Any:
    """`like` is the dtype of what the dropout would have had, if that is not x."""
    return None if (keep := draw(x, p, like)) is None else op(x, *operands, keep, **options)


@fusion(dropped(activated("X")), activation, through_casts=False)
def _after_activation(found: Found) -> Term:
    operands = (found[name] for name in ("X", "P", "ACT", "BETA", "ACT_DTYPE"))
    return found.call(f"{found['ACT']} with dropout", dropout_act, *operands)


_NORM = ", ".join(("None", "IN_TRAINING", *norms.ARGUMENTS))


@fusion(
    f"add_norm({dropped('X')}, RESIDUAL, {_NORM}) | add_norm(RESIDUAL, {dropped('X')}, {_NORM})",
    add_norm.add_norm,
    through_casts=False,
)
def _before_norm(found: Found) -> Term:
    operands = (found[name] for name in ("X", "P", "RESIDUAL", "IN_TRAINING", *norms.ARGUMENTS))
    return found.call(f"add_{found['KIND'].op} with dropout", dropout_add_norm, *operands)


@fusion(f"{dropped('X')} + RESIDUAL", through_casts=False)
def _before_add(found: Found) -> Term:
    found.require(may_be_tensor(found["RESIDUAL"]) and not found.is_weight("RESIDUAL"))
    return found.call("add with dropout", dropout_add, found["X"], found["P"], found["RESIDUAL"])


AFTER_ACTIVATIONS, BEFORE_ADDS = [_after_activation], [_before_norm, _before_add]
