"""The RMSNorms with a gate before or after them, as in state-space models."""

import functools
from typing import Any

import torch

from ..._ops import functions as ops
from ..._options import Act
from ..match import Found, fusion
from ..operands import are_floats, converts, is_row_major
from ..read.dtypes import dtype_of
from ..read.terms import Term
from ..sites import later
from .activations import SPELLINGS
from .norms import checked_eps, normalised, require_rows, rounding_of


def gated_norm(
    x: Any, gate: Any, weight: Any, group: Any, options: dict[str, Any], rounding: Any, dtype: Any
) -> Any:
    if gate is None or not (are_floats(x, gate, weight) and x.ndim and gate.shape == x.shape):
        return None
    fits = weight.shape == x.shape[-1:] and converts(x.dtype, dtype) and converts(gate.dtype, dtype)
    if not (fits and is_row_major(x) and is_row_major(gate)):
        return None
    if group is None or group == x.shape[-1]:
        rounds = rounding is x.dtype and rounding is gate.dtype
        more = {"round_before_weight": rounds, "out_dtype": dtype}
        return later(ops.gated_rms_norm, x, gate, weight, **options, **more)
    if x.shape[-1] % group or torch.promote_types(weight.dtype, x.dtype) is not dtype:
        return None
    # Each group of columns has a norm of its own, but the weight spans them all.
    x, gate = x.unflatten(-1, (-1, group)), gate.unflatten(-1, (-1, group))
    return weight * ops.gated_rms_norm(x, gate, **options, out_dtype=x.dtype).flatten(-2)


def _replace(act: Act, first: bool, found: Found) -> Term:
    require_rows(found)
    options = {"act": act, "gate_first": first, "eps": checked_eps(found)}
    operands = found.saved("X"), found.saved("GATE"), found["W"], found.constant("GROUP")
    dtype = dtype_of(found.root, found.inner.__contains__)
    return found.call("gated_rms_norm", gated_norm, *operands, options, rounding_of(found), dtype)


def _text(act: Act, first: bool) -> str:
    gate = f"({SPELLINGS[act].format(x='GATE')})"
    if not first:
        return f"W * {normalised('X')} * {gate}"
    z, count = f"(X * {gate})", f"(X * {gate}).shape[-1] // GROUP"
    leading = f"*{z}.shape[:-1]"
    grouped = normalised(f"{z}.view({leading}, {count}, GROUP)")
    return f"W * ({normalised(z)} | {grouped}.view({leading}, ({count}) * GROUP))"


_FORMS: list[tuple[Act, bool]] = [("silu", False), ("sigmoid", False), ("silu", True)]
FUSIONS = [fusion(_text(*form))(functools.partial(_replace, *form)) for form in _FORMS]
