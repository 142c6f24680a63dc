"""Rotary embedding: pairs of halves or of neighbours, in all columns or in the first few."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..operands import broadcasts_to, converts, is_dense_float
from ..stamps import Stamp, check_unchanged
from .pattern import Found, OpCall, Pattern, prepare
from .terms import Term, term


class Normed(NamedTuple):
    """The result of an RMSNorm that has not run yet, so that `rope` can take it over."""

    norm: OpCall
    stamp: Stamp

    def take(self) -> OpCall:
        check_unchanged(self.stamp, "rms_norm")
        return self.norm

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
            return self.take().run().transpose(first, second)
        return Normed(OpCall(name, x.transpose(first, second), operands, options), self.stamp)


def _takes(x: Any) -> bool:
    return isinstance(x, Normed) or is_dense_float(x)


def _rope(x: Any, cos: Any, sin: Any, width: Any, interleaved: bool, dtype: Any) -> OpCall | None:
    """`width` is the number of columns that turn, if not all do."""
    norm = x.take() if isinstance(x, Normed) else None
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
    if cos.dtype is torch.float64 and x.dtype is not torch.float64:
        cos, sin = cos.float(), sin.float()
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


def _unzipped(x: Any, cos: Any, sin: Any, dtype: Any) -> OpCall | None:
    if isinstance(x, Normed) or x.ndim == 0 or x.shape[-1] % 2:
        return None
    halves = x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
    return _rope(halves, cos, sin, None, False, dtype)


def _replace_unzipped(found: Found) -> Term:
    cos, sin = (term("call", _twice, found[name]) for name in ("COS", "SIN"))
    return prepare(_unzipped, found["X"], cos, sin, found.dtype)


def _each_twice(table: Any) -> Any:
    return table.repeat_interleave(2, -1) if is_dense_float(table) and table.ndim > 0 else None


def _replace_assigned(found: Found) -> Term:
    cos, sin = (term("call", _each_twice, found[name]) for name in ("COS", "SIN"))
    return prepare(_rope, found["X"], cos, sin, None, True, found.dtype)


def _unbound(x: Any, cos: Any, sin: Any, dim: Any, dtype: Any) -> OpCall | None:
    return _rope(x, cos, sin, None, True, dtype) if dim in (-2, x.ndim - 1) else None


def _replace_unbound(found: Found) -> Term:
    return prepare(_unbound, *(found[name] for name in ("X", "COS", "SIN", "DIM")), found.dtype)


def _tables(turns: Any) -> Any:
    """The cosines and sines of complex numbers, each twice."""
    if type(turns) is not Tensor or not turns.is_complex() or turns.ndim == 0:
        return None, None
    return torch.view_as_real(turns.resolve_conj()).movedim(-1, 0).repeat_interleave(2, -1).unbind()


def _replace_complex(found: Found) -> Term:
    tables = term("call", _tables, found["TURNS"])
    cos, sin = (term("getitem", tables, index) for index in range(2))
    return prepare(_unbound, found["X"], cos, sin, found["DIM"], found.dtype)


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


def _halves_text(a: str, b: str) -> str:
    return f"torch.cat(({a} * COS - {b} * SIN, {b} * COS + {a} * SIN), -1)"


_PAIRS = "(X.reshape(*X.shape[:-1], -1, 2) | X.unflatten(-1, (-1, 2)))"
_A, _B = (f"{_PAIRS}.unbind(-1)[{index}]" for index in range(2))

PATTERNS = tuple(
    Pattern("rope", "rope", text, replacement, _takes)
    for text, replacement in (
        (_text(False), functools.partial(_replace, False)),
        (_text(True), functools.partial(_replace, True)),
        # With one angle for each pair, as in gpt-oss.
        (_halves_text("X.chunk(2, -1)[0]", "X.chunk(2, -1)[1]"), _replace_half_tables),
        # Neighbours go in and halves come out, as in DeepSeek-V3.
        (_halves_text("X[..., 0::2]", "X[..., 1::2]"), _replace_unzipped),
        # A product of complex numbers, as in Llama 4.
        (
            f"torch.view_as_real(torch.view_as_complex({_PAIRS}) * TURNS).flatten(DIM)",
            _replace_complex,
        ),
        # As in FLUX.
        (f"X * COS + torch.stack((-{_B}, {_A}), -1).flatten(DIM) * SIN", _replace_unbound),
        # Written into every other column, as in Wan.
        (
            f"torch.empty_like(X)[..., 0::2].assigned({_A} * COS - {_B} * SIN)"
            f"[..., 1::2].assigned({_A} * SIN + {_B} * COS)",
            _replace_assigned,
        ),
    )
)
