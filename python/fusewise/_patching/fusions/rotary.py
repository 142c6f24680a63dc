"""Rotary embedding: pairs of halves or of neighbours, in all columns or in the first few."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..._ops import functions as ops
from ..match import Found, Layout, fusion
from ..operands import are_floats, broadcasts_to, converts, laid_out
from ..read.dtypes import dtype_in_products
from ..read.terms import Term, call, may_be_tensor, term
from ..sites import later

# The variables for the arguments of `rope` after x.
ARGUMENTS = ("COS", "SIN", "WIDTH", "DIM", "INTERLEAVED", "LAYOUT", "DTYPE")


def rope(x: Any, *arguments: Any) -> Tensor | None:
    if (found := call_of(x, *arguments)) is None:
        return None
    operands, options = found
    return later(ops.rope, *operands, **options)


def call_of(
    x: Any, cos: Any, sin: Any, width: Any, dim: Any, interleaved: bool, layout: Layout, dtype: Any
) -> tuple[tuple[Tensor, Tensor, Tensor], dict[str, Any]] | None:
    """`width` is how many columns turn, if not all. `dim` is where pairs are flattened."""
    if not are_floats(x, cos, sin):
        # Tables that were cached in inference mode cannot be saved for backward, but copies can.
        cos, sin = (t.clone() if type(t) is Tensor else None for t in (cos, sin))
        if not are_floats(x, cos, sin):
            return None
    if cos is None or sin is None or not converts(x.dtype, dtype):
        return None
    shape, angles = x.shape, cos.shape
    if not (shape and angles and angles == sin.shape and dim in (None, -2, len(shape) - 1)):
        return None
    fits = angles[-1] == (shape[-1] if width is None else width) and 0 < angles[-1] <= shape[-1]
    if not (fits and angles[-1] % 2 == 0 and broadcasts_to(angles[:-1], shape[:-1])):
        return None
    if x.stride(-1) != 1 or (x := laid_out(x, layout)) is None:
        return None
    if cos.dtype is torch.float64 and x.dtype is not torch.float64:
        cos, sin = cos.float(), sin.float()
    return (x, cos, sin), {"interleaved": interleaved, "out_dtype": dtype}


# These bring an operand into the op's form, and give None for one that they cannot.


def _twice(table: Any) -> Any:
    return torch.cat((table, table), -1) if are_floats(table) and table.ndim > 0 else None


def _each_twice(table: Any) -> Any:
    return table.repeat_interleave(2, -1) if are_floats(table) and table.ndim > 0 else None


def _unzipped(x: Any) -> Any:
    fits = are_floats(x) and x.ndim > 0 and x.shape[-1] % 2 == 0
    return x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) if fits else None


def _tables(turns: Any) -> Any:
    """The cosines and sines of complex numbers, each twice."""
    if not isinstance(turns, Tensor) or not turns.is_complex() or turns.ndim == 0:
        return None, None
    return torch.view_as_real(turns.resolve_conj()).movedim(-1, 0).repeat_interleave(2, -1).unbind()


def _replace(found: Found, interleaved: bool, widen: Any = None, reorder: Any = None) -> Term:
    if found["TURNS"] is not None:
        both = call(_tables, found["TURNS"])
        tables = [term("getitem", both, index) for index in range(2)]
    else:
        found.require(may_be_tensor(found["COS"]) and may_be_tensor(found["SIN"]))
        tables = [
            call(widen, found[name]) if widen else found.saved(name, "mul")
            for name in ("COS", "SIN")
        ]
    x = call(reorder, found["X"]) if reorder else found["X"]
    dtype = dtype_in_products(x, found.dtype) if found.is_for_products else found.dtype
    options = found["WIDTH"], found["DIM"], interleaved, found.layout, dtype
    return found.call("rope", rope, x, *tables, *options)


def _turned(x: str, interleaved: bool) -> str:
    """Each pair (a, b) as (-b, a)."""
    if interleaved:
        pair = f"(-{x}[..., 1::2], {x}[..., ::2] | {x}[..., 0::2])"
        pairs = f"torch.stack({pair}, -1)"
        return f"({pairs}.flatten(-2) | {pairs}.reshape({x}.shape) | {pairs}.reshape(*{x}.shape))"
    half = f"{x}.shape[-1] // 2"
    sliced = f"(-{x}[..., {half}:], {x}[..., :{half}])"
    return f"torch.cat({sliced} | (-{x}.chunk(2, -1)[1], {x}.chunk(2, -1)[0]), -1)"


def _text(interleaved: bool) -> str:
    whole, first = (f"{x} * COS + {_turned(x, interleaved)} * SIN" for x in ("X", "X[..., :WIDTH]"))
    return f"{whole} | torch.cat(({first}, X[..., WIDTH:]), -1)"


def _halves_text(a: str, b: str) -> str:
    return f"torch.cat(({a} * COS - {b} * SIN, {b} * COS + {a} * SIN), -1)"


def _spelling(text: str, interleaved: bool, **more: Any) -> Any:
    return fusion(text)(functools.partial(_replace, interleaved=interleaved, **more))


_PAIRS = "(X.reshape(*X.shape[:-1], -1, 2) | X.unflatten(-1, (-1, 2)))"
_A, _B = (f"{_PAIRS}.unbind(-1)[{index}]" for index in range(2))

FUSIONS = [
    _spelling(_text(False), False),
    _spelling(_text(True), True),
    # With one angle for each pair, as in gpt-oss.
    _spelling(_halves_text("X.chunk(2, -1)[0]", "X.chunk(2, -1)[1]"), False, widen=_twice),
    # Neighbours go in and halves come out, as in DeepSeek-V3.
    _spelling(_halves_text("X[..., 0::2]", "X[..., 1::2]"), False, widen=_twice, reorder=_unzipped),
    # A product of complex numbers, as in Llama 4.
    _spelling(f"torch.view_as_real(torch.view_as_complex({_PAIRS}) * TURNS).flatten(DIM)", True),
    # As in FLUX.
    _spelling(f"X * COS + torch.stack((-{_B}, {_A}), -1).flatten(DIM) * SIN", True),
    # Written into every other column, as in Wan.
    _spelling(
        f"torch.empty_like(X)[..., 0::2].assigned({_A} * COS - {_B} * SIN)"
        f"[..., 1::2].assigned({_A} * SIN + {_B} * COS)",
        True,
        widen=_each_twice,
    ),
]
