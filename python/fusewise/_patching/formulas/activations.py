"""The activations, and the gates that are made of them."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fusewise

from ..._options import Act
from ..operands import converts, is_number
from ..stamps import Stamp
from .pattern import Found, OpCall, Pattern, prepare
from .terms import Term

_CUBIC = "({x} + 0.044715 * ({x} ** 3 | {x} * {x} * {x})) | {x} * (1 + 0.044715 * {x} * {x})"
SPELLINGS: dict[Act, str] = {
    "silu": "F.silu({x}, INPLACE) | {x} * {x}.sigmoid()",
    "gelu": "F.gelu({x}) | 0.5 * {x} * (1 + ({x} / math.sqrt(2)).erf())",
    "gelu_tanh": (
        f"F.gelu({{x}}, 'tanh') | 0.5 * {{x}} * (1 + (math.sqrt(2 / math.pi) * ({_CUBIC})).tanh())"
    ),
    "quick_gelu": "{x} * (1.702 * {x}).sigmoid()",
    "swish": "{x} * (BETA * {x}).sigmoid()",
    "relu2": "F.relu({x}).square() | F.relu({x}) ** 2",
    "relu": "F.relu({x}, INPLACE)",
    "sigmoid": "{x}.sigmoid()",
}
# Alone, these are one kernel in PyTorch too, and it keeps only their result for backward.
ONLY_IN_GATES = ("relu", "sigmoid")


class Activation(NamedTuple):
    name: Act
    x: Tensor
    beta: float
    dtype: torch.dtype
    in_place: bool
    stamp: Stamp = ()

    def run(self) -> Tensor:
        if self.name == "gelu_tanh":
            return fusewise.gelu(self.x, "tanh", out_dtype=self.dtype)
        if self.name == "swish":
            return fusewise.swish(self.x, self.beta, out_dtype=self.dtype)
        return getattr(fusewise, self.name)(self.x, out_dtype=self.dtype)


def _is_positive(value: Any) -> bool:
    return value is None or (is_number(value) and 0 < value < float("inf"))


def _activation(act: Act, x: Any, beta: Any, dtype: Any, in_place: Any) -> Activation | None:
    if _is_positive(beta) and converts(x.dtype, dtype):
        return Activation(act, x, beta or 1.0, dtype, bool(in_place))
    return None


def _replace_activation(act: Act, found: Found) -> Term:
    return prepare(_activation, act, found["X"], found["BETA"], found.dtype, found["INPLACE"])


def _gate(
    act: Act, interleaved: bool, x: Any, beta: Any, limit: Any, offset: Any, dtype: Any
) -> OpCall | None:
    fits = x.ndim > 0 and x.shape[-1] % 2 == 0 and converts(x.dtype, dtype)
    if not (
        fits
        and _is_positive(beta)
        and _is_positive(limit)
        and (offset is None or is_number(offset))
    ):
        return None
    options = {"act": act, "beta": beta or 1.0, "interleaved": interleaved, "limit": limit}
    return OpCall("gated_act", x, (), {**options, "offset": offset or 0.0, "out_dtype": dtype})


def _replace_gate(act: Act, interleaved: bool, found: Found) -> Term:
    options = (found[name] for name in ("X", "BETA", "LIMIT", "OFFSET"))
    return prepare(_gate, act, interleaved, *options, found.dtype)


def _gate_text(act: Act, interleaved: bool) -> str:
    a, b = (
        ("X[..., ::2]", "X[..., 1::2]") if interleaved else (f"X.chunk(2, -1)[{i}]" for i in "01")
    )
    # An activation in place would overwrite the caller's tensor.
    spelling = SPELLINGS[act].replace("INPLACE", "False")
    plain = f"({spelling.format(x=a)}) * {b}"
    a, b = f"{a}.clamp(max=LIMIT)", f"{b}.clamp(-LIMIT, LIMIT)"
    return f"{plain} | ({spelling.format(x=a)}) * ({b} | ({b} + OFFSET))"


PATTERNS = (
    *(
        Pattern("activation", act, text.format(x="X"), functools.partial(_replace_activation, act))
        for act, text in SPELLINGS.items()
    ),
    # A packed gate that is a function of its own, as in transformers' experts.
    *(
        Pattern("gate", "gated_act", _gate_text(*form), functools.partial(_replace_gate, *form))
        for form in (*((act, False) for act in SPELLINGS), ("swish", True))
    ),
)
