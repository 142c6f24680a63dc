"""Rotary embedding: pairs of halves or of neighbours, in all columns or in the first few."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..operands import broadcasts_to, converts, is_dense_float
from .pattern import Found, OpCall, Pattern, prepare
from .terms import Term, term


class Normed(NamedTuple):
    """The result of an RMSNorm that has not run yet, so that `rope` can take it over."""

    norm: OpCall

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.options["out_dtype"]

    @property
    def shape(self) -> torch.Size:
        return self.norm.x.shape

    @property
    def ndim(self) -> int:
        return self.norm.x.ndim

    @property
    def device(self) -> torch.device:
        return self.norm.x.device

    @property
    def is_cuda(self) -> bool:
        return self.norm.x.is_cuda

    def transpose(self, first: int, second: int) -> "Normed | Tensor":
        name, x, operands, options = self.norm
        if first in (-1, x.ndim - 1) or second in (-1, x.ndim - 1):
            return self.norm.run().transpose(first, second)
        return Normed(OpCall(name, x.transpose(first, second), operands, options))


def _takes(x: Any) -> bool:
    return isinstance(x, Normed) or is_dense_float(x)


def _rope(x: Any, cos: Any, sin: Any, width: Any, interleaved: bool, dtype: Any) -> OpCall | None:
    """`width` is the number of columns that turn, if not all do."""
    norm = x.norm if isinstance(x, Normed) else None
    x = x if norm is None else norm.x
    if not (is_dense_float(cos) and is_dense_float(sin)):
        return None
    shape, angles = x.shape, cos.shape
    if not (shape and angles and angles == sin.shape and x.device == cos.device == sin.device):
        return None
    fits = angles[-1] == (shape[-1] if width is None else width) and 0 < angles[-1] <= shape[-1]
    if not (fits and angles[-1] % 2 == 0 and broadcasts_to(angles[:-1], shape[:-1])):
        return None
    if not converts(x.dtype, dtype):
        return None
    options = {"interleaved": interleaved, "out_dtype": dtype}
    if norm is None:
        return OpCall("rope", x, (cos, sin), options)
    return OpCall("rms_norm_rope", x, (cos, sin, *norm.operands), norm.options | options)


def _replace(interleaved: bool, found: Found) -> Term:
    operands = (found[name] for name in ("X", "COS", "SIN", "WIDTH"))
    return prepare(_rope, *operands, interleaved, found.dtype)


def _twice(table: Any) -> Any:
    fits = is_dense_float(table) and table.ndim > 0
    return torch.cat((table, table), -1) if fits else None


def _replace_half_tables(found: Found) -> Term:
    cos, sin = (term("call", _twice, found[name]) for name in ("COS", "SIN"))
    return prepare(_rope, found["X"], cos, sin, None, False, found.dtype)


def _turned(x: str, interleaved: bool) -> str:
    """Each pair (a, b) as (-b, a)."""
    if interleaved:
        pair = f"(-{x}[..., 1::2], {x}[..., ::2] | {x}[..., 0::2])"
        return f"torch.stack({pair}, -1).flatten(-2)"
    half = f"{x}.shape[-1] // 2"
    sliced = f"(-{x}[..., {half}:], {x}[..., :{half}])"
    return f"torch.cat({sliced} | (-{x}.chunk(2, -1)[1], {x}.chunk(2, -1)[0]), -1)"


def _text(interleaved: bool) -> str:
    whole, first = (f"{x} * COS + {_turned(x, interleaved)} * SIN" for x in ("X", "X[..., :WIDTH]"))
    return f"{whole} | torch.cat(({first}, X[..., WIDTH:]), -1)"


_A, _B = "X.chunk(2, -1)[0]", "X.chunk(2, -1)[1]"

PATTERNS = (
    Pattern("rope", "rope", _text(False), functools.partial(_replace, False), _takes),
    Pattern("rope", "rope", _text(True), functools.partial(_replace, True), _takes),
    # With one angle for each pair, as in gpt-oss.
    Pattern(
        "rope",
        "rope",
        f"torch.cat(({_A} * COS - {_B} * SIN, {_B} * COS + {_A} * SIN), -1)",
        _replace_half_tables,
        _takes,
    ),
)
