"""The activations."""

import functools
import math
from typing import Any

from ..._ops import functions as ops
from ..._options import Act
from ..match import Found, Layout, fusion
from ..operands import are_floats, converts, laid_out
from ..read.terms import Term, is_number
from ..sites import later

_CUBIC = "({x} + 0.044715 * ({x} ** 3 | {x} * {x} * {x})) | {x} * (1 + 0.044715 * {x} * {x})"
SPELLINGS: dict[Act, str] = {
    "silu": "F.silu({x}) | {x} * {x}.sigmoid()",
    "gelu": f"F.gelu({{x}}) | 0.5 * {{x}} * (1 + ({{x}} / {math.sqrt(2)}).erf())",
    "gelu_tanh": (
        "F.gelu({x}, 'tanh') | "
        f"0.5 * {{x}} * (1 + ({math.sqrt(2 / math.pi)} * ({_CUBIC})).tanh())"
    ),
    "quick_gelu": "{x} * (1.702 * {x}).sigmoid()",
    "swish": "{x} * (BETA * {x}).sigmoid()",
    "relu2": "F.relu({x}).square() | F.relu({x}) ** 2",
    "relu": "F.relu({x})",
    "sigmoid": "{x}.sigmoid()",
}
# Alone, these are one kernel in PyTorch too, and it keeps only their result for backward.
ONLY_IN_GATES = ("relu", "sigmoid")


def activated(x: str) -> str:
    """The pattern for an activation that has been found."""
    return f"activation({x}, ACT, BETA, ACT_LAYOUT, ACT_DTYPE)"


def activation(x: Any, act: Act, beta: float, layout: Layout, dtype: Any) -> Any:
    if not (are_floats(x) and converts(x.dtype, dtype)) or (x := laid_out(x, layout)) is None:
        return None
    op, options = op_of(act, beta)
    return later(op, x, *options, out_dtype=dtype)


def op_of(act: Act, beta: float) -> tuple[Any, tuple[Any, ...]]:
    """With its arguments after x."""
    if act == "gelu_tanh":
        return ops.gelu, ("tanh",)
    return getattr(ops, act), (beta,) if act == "swish" else ()


def is_positive(value: Any) -> bool:
    return is_number(value) and 0 < value < math.inf


def _replace(act: Act, found: Found) -> Term:
    beta = found.constant("BETA", 1.0)
    found.require(is_positive(beta))
    label = None if act in ONLY_IN_GATES else act
    x = found.saved("X", "gelu", "silu")
    return found.call(label, activation, x, act, beta, found.layout, found.dtype)


FUSIONS = [
    fusion(text.format(x="X"))(functools.partial(_replace, act)) for act, text in SPELLINGS.items()
]
