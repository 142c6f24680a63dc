"""An add, and the norm of its sum."""

from functools import partial
from typing import Any

import torch

from ..._ops import functions as ops
from ..._products.relaid import relaid
from ..match import Found, fusion
from ..operands import are_floats, converts, is_row_major
from ..read.dtypes import promoted
from ..read.terms import Term, may_be_tensor
from ..sites import later
from . import norms
from .addcmul import addcmul, factors_of
from .norms import ARGUMENTS, norm, normed
from .residual_backward import only_rejoins


def add_norm(a: Any, b: Any, gate: Any, in_training: bool, *arguments: Any) -> Any:
    """The norm of `a + b * gate`, and that sum."""
    if (call := call_of(a, b, in_training, *arguments)) is None:
        return None
    kind, parameters, options = call
    is_transposed = not (a.is_contiguous() or is_row_major(a))
    if is_transposed and (kind.layout != "contiguous" or 0 in a.stride()):
        return None
    # The results have the layout of the op's first operand, which is the one that the gate scales.
    op, operands = getattr(ops, f"add_{kind.op}"), (b, a, *parameters)
    if not b.is_contiguous():
        op = partial(norms.of_copy, op)
    if kind.op == "layer_norm":
        operands = (*operands[:4], gate, *operands[4:])
    if not is_transposed:
        return later(op, *operands, **options)
    strides = torch.empty_like(a, device="meta").stride()
    return later(_with_sum_relaid, op, strides, *operands, **options)


def _with_sum_relaid(op: Any, strides: tuple[int, ...], *operands: Any, **options: Any) -> Any:
    y, total = op(*operands, **options)
    return y, relaid(total, strides)


def call_of(a: Any, b: Any, in_training: bool, *arguments: Any) -> Any:
    """`norms.call_of` for their sum."""
    if (not in_training and torch.is_grad_enabled()) or b is None or not are_floats(a, b):
        return None
    if a.shape != b.shape or not converts(a.dtype, b.dtype):
        return None
    # The norm's options may depend on the dtype of the sum, which the wider addend has.
    dtype = a.dtype if a.dtype is b.dtype else promoted(a, b)
    like_sum = a if a.dtype is dtype else b
    return norms.call_of(like_sum, *arguments) if like_sum.dtype is dtype else None


def add_gated_norm(
    addend: Any, a: Any, b: Any, is_first: bool, dtype: Any, in_training: bool, *arguments: Any
) -> Any:
    if (factors := factors_of(addend, a, b, dtype)) is None:
        return None
    x, gate = factors
    if promoted(addend, x) is not dtype or not (
        is_first or (is_row_major(x) and is_row_major(addend))
    ):
        return None
    return add_norm(addend, x, gate, in_training, *arguments)


def _replace(found: Found, helper: Any, *addends: Any) -> Term:
    """After one op for both steps, the sum's own gradient lacks what comes through the norm."""
    total = found["SUM"]
    found.results.append(total)
    in_training = only_rejoins(found.graph, total, found.root, found.inner)
    arguments = (found[name] for name in ARGUMENTS)
    return found.call(f"add_{found['KIND'].op}", helper, *addends, in_training, *arguments)


@fusion(normed("SUM := LEFT + RIGHT"), norm, through_casts=False)
def _plain(found: Found) -> Term:
    addends = found["SUM"].args
    found.require(all(map(may_be_tensor, addends)))
    return _replace(found, add_norm, *addends, None)


@fusion(
    normed("SUM := addcmul(ADDEND, X, GATE, IS_FIRST, DTYPE)"), norm, addcmul, through_casts=False
)
def _gated(found: Found) -> Term:
    found.require(found["KIND"].op == "layer_norm")
    return _replace(found, add_gated_norm, *found["SUM"].args)


FUSIONS = [_plain, _gated]
