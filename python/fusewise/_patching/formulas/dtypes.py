"""The dtype that PyTorch would give a term, as a term that is worked out in each call."""

from typing import Any

import torch

from ..._compat import has_cuda_autocast_rule
from ..operands import FLOATS, promoted
from .terms import Term, has_op, subterms, term

# CUDA's autocast runs these in float32.
_WIDENED = {"pow", "square", "rsqrt", "sum", "softmax", "layer_norm"}
if has_cuda_autocast_rule("rms_norm"):
    _WIDENED.add("rms_norm")


def dtype_of(value: Any, data: Term) -> Any:
    """None for a number. `data` is a tensor on the device in question."""
    if not isinstance(value, Term):
        return None
    if value.op == "to":
        dtype = value.args[1]
        is_of_tensor = has_op(dtype, "attr") and dtype.args[1] == "dtype"
        return dtype_of(dtype.args[0], data) if is_of_tensor else dtype
    if value == data:
        return term("attr", value, "dtype")
    if value.op in ("input", "attr", "global", "call", "linear"):
        return term("call", _dtype, value)
    if value.op in ("add", "sub", "mul", "div", "tuple"):
        dtypes = dict.fromkeys(dtype_of(operand, data) for operand in value.args)
        known = [dtype for dtype in dtypes if dtype is not None]
        return known[0] if len(known) == 1 else term("call", promoted, *known)
    first = dtype_of(value.args[0], data)
    if value.op in _WIDENED and first is not torch.float32:
        return term("call", _widened, first, data)
    return first


def casts_are_to_floats(value: Term, data: list[Term]) -> list[Term]:
    """The conditions under which it is right to ignore `.to(self.weight.dtype)`."""
    targets = (part.args[1] for part in subterms(value) if part.op == "to")
    owners = (
        target.args[0] for target in targets if has_op(target, "attr") and target.args[1] == "dtype"
    )
    options = (o for o in owners if has_op(o, "input", "attr", "global") and o not in data)
    return [term("in", term("attr", owner, "dtype"), FLOATS) for owner in dict.fromkeys(options)]


def rounding_of(value: Term, weight: Any, data: Term) -> Any:
    """The dtype to which a norm rounds before it multiplies by its weight, or None."""
    for part in subterms(value):
        if part.op == "to" and part.args[1] is not torch.float32:
            inside = list(subterms(part.args[0]))
            if weight not in inside and any(has_op(t, "mean", "rms_norm") for t in inside):
                return dtype_of(part, data)
    return None


def _dtype(value: Any) -> Any:
    dtype = getattr(value, "dtype", None)
    return dtype if isinstance(dtype, torch.dtype) else None


def _widened(dtype: Any, data: Any) -> Any:
    widens = data.is_cuda and dtype is not torch.float64 and torch.is_autocast_enabled("cuda")
    return torch.float32 if widens else dtype
