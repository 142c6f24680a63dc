"""RMSNorm, LayerNorm and the gated RMSNorms."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..operands import converts, is_number, is_row_major, is_row_of
from .activations import SPELLINGS
from .dtypes import rounding_of
from .pattern import Found, OpCall, Pattern, Prepared, prepare
from .terms import Term


def _normalised(x: str) -> str:
    """x over its root mean square."""
    mean = f"(({x} ** 2 | {x}.square() | {x} * {x}).mean(-1, True) + EPS)"
    return f"({x} * ({mean}.rsqrt() | {mean} ** -0.5) | {x} / {mean}.sqrt())"


def _fits(x: Any, shape: Any, eps: Any, dtype: Any) -> bool:
    return (
        x.ndim > 0
        and (shape is None or (len(shape) == 1 and shape[0] == x.shape[-1]))
        and is_number(eps)
        and eps >= 0
        and converts(x.dtype, dtype)
    )


def _laid_out(x: Tensor, shape: Any) -> Tensor:
    """torch's own norms, which take a shape, give a contiguous result. Ours keeps the layout."""
    return x if shape is None or is_row_major(x) else x.contiguous()


def _rms_norm(
    x: Any, shape: Any, weight: Any, offset: Any, eps: Any, rounding: Any, dtype: Any
) -> OpCall | None:
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    if not (_fits(x, shape, eps, dtype) and is_row_of(weight, x) and is_number(offset)):
        return None
    options = {"eps": eps, "out_dtype": dtype}
    if weight is not None:
        options |= {"weight_offset": offset, "round_before_weight": rounding is x.dtype}
    return OpCall("rms_norm", _laid_out(x, shape), (weight,), options)


def _replace_rms_norm(found: Found) -> Term:
    x, weight, offset = found["X"], found["W"], found["OFFSET"] or 0.0
    rounding = rounding_of(found.value, weight, x)
    return prepare(
        _rms_norm, x, found["SHAPE"], weight, offset, found["EPS"], rounding, found.dtype
    )


def _layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: Any, dtype: Any) -> OpCall | None:
    if _fits(x, shape, eps, dtype) and is_row_of(weight, x) and is_row_of(bias, x):
        return OpCall(
            "layer_norm", _laid_out(x, shape), (weight, bias), {"eps": eps, "out_dtype": dtype}
        )
    return None


def _replace_layer_norm(found: Found) -> Term:
    operands = (found[name] for name in ("X", "SHAPE", "W", "B", "EPS"))
    return prepare(_layer_norm, *operands, found.dtype)


class GroupedNorm(NamedTuple):
    """Each group of columns has a norm of its own, but the weight spans them all."""

    norm: OpCall
    weight: Tensor

    @property
    def name(self) -> str:
        return self.norm.name

    def run(self) -> Tensor:
        return self.weight * self.norm.run().flatten(-2)


def _gated_rms_norm(
    act: str, first: bool, x: Any, gate: Any, weight: Any, group: Any, *numerics: Any
) -> Prepared | None:
    eps, rounding, dtype = numerics
    if not (_fits(x, None, eps, dtype) and is_row_of(weight, x)):
        return None
    if gate.shape != x.shape or gate.device != x.device or not converts(gate.dtype, dtype):
        return None
    options = {"act": act, "gate_first": first, "eps": eps}
    if group is None or group == x.shape[-1]:
        rounds = weight is not None and rounding is x.dtype and rounding is gate.dtype
        options |= {"round_before_weight": rounds, "out_dtype": dtype}
        return OpCall("gated_rms_norm", x, (gate, weight), options)
    if x.shape[-1] % group or torch.promote_types(weight.dtype, x.dtype) is not dtype:
        return None
    x, gate = x.unflatten(-1, (-1, group)), gate.unflatten(-1, (-1, group))
    return GroupedNorm(
        OpCall("gated_rms_norm", x, (gate,), options | {"out_dtype": x.dtype}), weight
    )


def _replace_gated(act: str, first: bool, found: Found) -> Term:
    x, weight = found["X"], found["W"]
    numerics = found["EPS"], rounding_of(found.value, weight, x), found.dtype
    return prepare(_gated_rms_norm, act, first, x, found["GATE"], weight, found["GROUP"], *numerics)


def _gated_text(act: Any, first: bool) -> str:
    gate = f"({SPELLINGS[act].format(x='GATE').replace('INPLACE', 'False')})"
    if not first:
        return f"W * {_normalised('X')} * {gate}"
    z, count = f"(X * {gate})", f"(X * {gate}).shape[-1] // GROUP"
    leading = f"*{z}.shape[:-1]"
    grouped = _normalised(f"{z}.view({leading}, {count}, GROUP)")
    return f"W * ({_normalised(z)} | {grouped}.view({leading}, ({count}) * GROUP))"


_RMS = f"({_normalised('X')} | F.rms_norm(X, SHAPE, None, EPS))"
_CENTRED = f"({_normalised('(X - X.mean(-1, True))')} | F.layer_norm(X, SHAPE, None, None, EPS))"

PATTERNS = (
    Pattern(
        "norm",
        "rms_norm",
        f"F.rms_norm(X, SHAPE, W, EPS) | {_RMS} * ((OFFSET + W) | W) | {_RMS}",
        _replace_rms_norm,
    ),
    Pattern(
        "norm",
        "layer_norm",
        f"F.layer_norm(X, SHAPE, W, B, EPS) | {_CENTRED} * W + B | {_CENTRED} * W | {_CENTRED}",
        _replace_layer_norm,
    ),
    *(
        Pattern(
            "gated norm",
            "gated_rms_norm",
            _gated_text(*form),
            functools.partial(_replace_gated, *form),
        )
        for form in (("silu", False), ("sigmoid", False), ("silu", True))
    ),
)
