"""`act(a) * b`, also where a and b are the halves of one tensor."""

from typing import Any

from ..._ops import functions as ops
from ..match import Found, fusion
from ..operands import are_floats, broadcasts_to, converts, is_row_major
from ..read.dtypes import dtype_of
from ..read.terms import UNKNOWN, Term, has_op, is_number, may_be_tensor, present
from ..sites import later
from .activations import activated, activation, is_positive


def gate(x: Any, up: Any, options: dict[str, Any], dtype: Any) -> Any:
    """Without `up`, x has both halves."""
    if not takes(x, up, options, dtype):
        return None
    return later(ops.gated_act, x, up, **options, out_dtype=dtype)


def takes(x: Any, up: Any, options: dict[str, Any], dtype: Any) -> bool:
    if not (are_floats(x, up) and converts(x.dtype, dtype)):
        return False
    if "dim" in options:
        is_in_range = -x.ndim <= options["dim"] < x.ndim
        return is_in_range and x.shape[options["dim"]] % 2 == 0 and is_row_major(x)
    if up is None or not converts(x.dtype, up.dtype):
        return False
    a, b = x.shape, up.shape
    if a == b and x.stride() == up.stride() and 0 not in x.stride():
        return True
    broadcasts = len(a) > 0 and len(b) > 0 and (broadcasts_to(a, b) or broadcasts_to(b, a))
    return broadcasts and is_row_major(x) and is_row_major(up)


def _replace(found: Found) -> Term:
    # A weight or a number is a scale, and no half of a gate.
    found.require(may_be_tensor(found["UP"]) and not found.is_weight("UP"))
    # After a linear layer, an argument is more likely one too, and `linear_act` is the gain.
    up = found["UP"]
    is_argument = up.op == "input" and up.args[0] not in found.graph.around.branches
    found.require(not (is_argument and has_op(found["X"], "linear") and found["X"].args[2]))
    options = {"act": found["ACT"], "beta": found["BETA"]}
    if found["LIMIT"] is not None:
        limit, offset = found.constant("LIMIT"), found.constant("OFFSET", 0.0)
        found.require(is_positive(limit) and is_number(offset))
        found.require(found.constant("LOW") == -limit and found.constant("HIGH") == limit)
        options |= {"limit": limit, "offset": offset}
    dtype = dtype_of(found.root, found.inner.__contains__)
    label = f"gated_act({found['ACT']})"
    return found.call(label, gate, found.saved("X"), found.saved("UP"), options, dtype)


_CLAMPED = "UP.clamp(LOW, HIGH)"
FUSIONS = [
    fusion(text, activation)(_replace)
    for text in (
        f"{activated('X.clamp(max=LIMIT)')} * ({_CLAMPED} | {_CLAMPED} + OFFSET)",
        f"{activated('X')} * UP",
    )
]


def _packed(first: str, second: str, **layout: bool) -> Any:
    @fusion(f"gate({first}, {second}, OPTIONS, DTYPE)", gate, through_casts=False)
    def replace(found: Found) -> Term:
        dim = found.constant("DIM", -1)
        found.require(type(dim) is int and present(found["X"]) is UNKNOWN)
        options = found["OPTIONS"] | layout | {"dim": dim}
        label = f"gated_act({options['act']})"
        return found.call(label, gate, found["X"], None, options, found["DTYPE"])

    return replace


_FIRST, _SECOND = (f"X.chunk(2, DIM)[{index}]" for index in range(2))
PACKED = [
    _packed(_FIRST, _SECOND),
    _packed(_SECOND, _FIRST, swap=True),
    _packed("X[..., ::2] | X[..., 0::2]", "X[..., 1::2]", interleaved=True),
]
