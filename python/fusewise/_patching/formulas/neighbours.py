"""Modules that are never fused alone, but hand their weights to an op beside them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..operands import converts, is_broadcast_operand, is_dense_float
from .pattern import Found, Pattern, prepare
from .terms import Term

KINDS = ("scale", "projection")


class Scaled(NamedTuple):
    """`x * gate`, which has not run yet. `gate` broadcasts to x."""

    x: Tensor
    gate: Tensor
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return "mul"

    def run(self) -> Tensor:
        wide = torch.promote_types(self.x.dtype, self.dtype)
        return (self.x.to(wide) * self.gate).to(self.dtype)


def scaled(x: Tensor, gate: Any, dtype: Any) -> Scaled | None:
    fits = is_broadcast_operand(gate, x) and converts(x.dtype, dtype)
    return Scaled(x, gate, dtype) if fits else None


class Projected(NamedTuple):
    """A linear layer that has not run yet."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None

    @property
    def name(self) -> str:
        return "linear"

    def run(self) -> Tensor:
        return F.linear(*self)


def _transposed(x: Tensor, weight: Any, bias: Any, outputs: Any) -> Projected | None:
    if not (is_dense_float(weight) and is_dense_float(bias) and x.ndim > 0):
        return None
    fits = weight.shape == (x.shape[-1], outputs) and bias.shape == (outputs,)
    return Projected(x, weight.T, bias) if fits else None


def _replace_scale(found: Found) -> Term:
    return prepare(scaled, found["X"], found["W"], found.dtype)


def _replace_transposed(found: Found) -> Term:
    return prepare(_transposed, *(found[name] for name in ("X", "W", "B", "OUTPUTS")))


PATTERNS = (
    Pattern("scale", "mul", "X * W", _replace_scale),  # LayerScale.
    Pattern(  # GPT-2's Conv1D.
        "projection",
        "linear",
        "torch.addmm(B, X.view(-1, X.shape[-1]), W).view(X.shape[:-1] + (OUTPUTS,))",
        _replace_transposed,
    ),
)
