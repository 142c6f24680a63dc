"""RMSNorm and LayerNorm."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ops import functions as ops
from ..._products.autocast import autocast_dtype, autocasts
from ..._products.relaid import contiguous
from ..match import Found, Layout, fusion
from ..operands import are_floats, converts, is_broadcast_operand, is_row_major, laid_out
from ..read.dtypes import dtype_of
from ..read.terms import UNKNOWN, Term, attribute, has_op, is_number, present, subterms, term
from ..sites import later


class Kind(NamedTuple):
    op: str
    eps: float | None
    offset: float
    layout: Layout
    is_for_products: bool = False
    """Whether only products use its result, so that it may have autocast's dtype at once."""


# The variables for the arguments of `norm` after x.
ARGUMENTS = ("W", "B", "SCALE", "SHIFT", "SHAPE", "KIND", "ROUNDING", "NORM_DTYPE")


def normed(x: str) -> str:
    """The pattern for a norm that has been found."""
    return f"norm({x}, {', '.join(ARGUMENTS)})"


def norm(x: Any, *arguments: Any) -> Tensor | None:
    if (call := call_of(x, *arguments)) is None:
        return None
    kind, parameters, options = call
    op = getattr(ops, kind.op)
    if kind.layout == "contiguous" and not is_row_major(x):
        return later(of_copy, op, x, *parameters, **options)
    return None if laid_out(x, kind.layout) is None else later(op, x, *parameters, **options)


def of_copy(op: Any, x: Tensor, *others: Any, **options: Any) -> Any:
    return op(contiguous(x), *others, **options)


def call_of(
    x: Any,
    weight: Any,
    bias: Any,
    scale: Any,
    shift: Any,
    shape: Any,
    kind: Kind,
    rounding: Any,
    dtype: Any,
) -> tuple[Kind, tuple[Any, ...], dict[str, Any]] | None:
    """The op's other arguments, if it takes these."""
    if not (are_floats(x, weight, bias, scale, shift) and x.ndim and converts(x.dtype, dtype)):
        return None
    row = x.shape[-1:]
    if (weight is not None and weight.shape != row) or (shape is not None and tuple(shape) != row):
        return None
    if kind.is_for_products and autocasts(x):
        dtype = autocast_dtype(x, dtype)
    eps = kind.eps
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    if kind.op == "rms_norm":
        options = {"eps": eps, "out_dtype": dtype}
        if weight is not None:
            options |= {"weight_offset": kind.offset, "round_before_weight": rounding is x.dtype}
        return kind, (weight,), options
    if bias is not None and bias.shape != row:
        return None
    for operand in (scale, shift) if scale is not None or shift is not None else ():
        if operand is None or not (is_broadcast_operand(operand, x) and is_row_major(operand)):
            return None
    return kind, (weight, bias, scale, shift), {"eps": eps, "out_dtype": dtype}


def checked_eps(found: Found) -> Any:
    eps = found.constant("EPS")
    found.require(eps is None or (is_number(eps) and eps >= 0))
    return eps


def require_rows(found: Found) -> None:
    """That the weight, the bias and the shape have one value for each column."""
    reason = "it normalises or scales over several dimensions"
    found.require(found.is_weight("W") and found.is_weight("B"))
    for name in ("W", "B"):
        if isinstance(value := present(found[name]), Tensor):
            ndim = len(getattr(value, "ds_shape", ())) or value.ndim  # ZeRO-3 has emptied it.
            if not hasattr(value, "ds_shape"):
                found.graph.facts.assume(term("==", attribute(found[name], "ndim"), ndim))
            found.require(ndim == 1, reason)
    if (shape := present(found["SHAPE"])) not in (None, UNKNOWN):
        found.require(hasattr(shape, "__len__"))
        found.graph.facts.assume(term("==", term(len, found["SHAPE"]), len(shape)))
        found.require(len(shape) == 1, reason)


def rounding_of(found: Found) -> Any:
    """The dtype to which a norm rounds before it multiplies by its weight, or None."""
    is_inner = found.inner.__contains__
    for cast in sorted(found.inner, key=lambda step: step.position):
        if cast.op == "to" and cast.args[1] is not torch.float32:
            inside = list(subterms(cast.args[:1], is_inner))
            if found["W"] not in inside and any(has_op(t, "mean", "rms_norm") for t in inside):
                return dtype_of(cast, is_inner)
    return None


def _replace(op: str, found: Found) -> Term:
    require_rows(found)
    offset = found.constant("OFFSET", 0.0)
    found.require(is_number(offset))
    kind = Kind(op, checked_eps(found), offset, found.layout, found.is_for_products)
    rounding = rounding_of(found) if op == "rms_norm" else None
    operands = found.saved("X"), found["W"], found["B"], None, None
    return found.call(op, norm, *operands, found["SHAPE"], kind, rounding, found.dtype)


def normalised(x: str, dim: int = -1) -> str:
    """The pattern for x over its root mean square."""
    mean = f"(({x} ** 2 | {x}.square() | {x} * {x}).mean({dim}, True) + EPS)"
    return f"({x} * ({mean}.rsqrt() | {mean} ** -0.5) | {x} / {mean}.sqrt())"


_RMS = f"({normalised('X')} | F.rms_norm(X, SHAPE, None, EPS))"
_CENTRED = f"({normalised('(X - X.mean(-1, True))')} | F.layer_norm(X, SHAPE, None, None, EPS))"

FUSIONS = [
    fusion(f"F.layer_norm(X, SHAPE, W, B, EPS) | {_CENTRED} * W + B | {_CENTRED} * W | {_CENTRED}")(
        functools.partial(_replace, "layer_norm")
    ),
    fusion(f"F.rms_norm(X, SHAPE, W, EPS) | {_RMS} * ((OFFSET + W) | W) | {_RMS}")(
        functools.partial(_replace, "rms_norm")
    ),
]
