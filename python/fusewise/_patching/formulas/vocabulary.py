"""The calls of torch that a formula may hold. None has a side effect.

`torch.sigmoid(x)`, `F.sigmoid(x)` and `x.sigmoid()` all become one term, with every argument in
its place.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F

from ..source import Unsupported
from .terms import Term, has_op, term

NEEDED = inspect.Parameter.empty

# The parameters after the first, with their defaults.
PARAMETERS: dict[str, dict[str, Any]] = {
    **{
        name: {}
        for name in (
            *("neg", "sqrt", "rsqrt", "square", "tanh", "erf", "sigmoid", "bool", "contiguous"),
            *("zeros_like", "empty_like", "view_as_complex", "view_as_real"),
        )
    },
    **{name: {"other": NEEDED} for name in ("add", "sub", "mul", "div")},
    **{name: {"inplace": False} for name in ("relu", "silu")},
    **{name: {"dim": None, "keepdim": False} for name in ("mean", "sum")},
    **{name: {"dim": 0} for name in ("cat", "stack", "unbind", "unsqueeze")},
    "pow": {"exponent": NEEDED},
    "gelu": {"approximate": "none"},
    "clamp": {"min": None, "max": None},
    "softmax": {"dim": None, "dtype": None},
    "topk": {"k": NEEDED, "dim": -1, "largest": True, "sorted": True},
    "gather": {"dim": NEEDED, "index": NEEDED},
    "scatter": {"dim": NEEDED, "index": NEEDED, "value": NEEDED},
    "masked_fill": {"mask": NEEDED, "value": NEEDED},
    "chunk": {"chunks": NEEDED, "dim": 0},
    "flatten": {"start_dim": 0, "end_dim": -1},
    "unflatten": {"dim": NEEDED, "sizes": NEEDED},
    "repeat_interleave": {"repeats": NEEDED, "dim": None},
    "addmm": {"mat1": NEEDED, "mat2": NEEDED},
    "linear": {"weight": NEEDED, "bias": None},
    "rms_norm": {"normalized_shape": NEEDED, "weight": None, "eps": None},
    "layer_norm": {"normalized_shape": NEEDED, "weight": None, "bias": None, "eps": 1e-5},
}
_SYNONYMS = {"clip": "clamp", "concat": "cat", "view": "reshape", "type": "to"}
VIEWS = frozenset(
    ("getitem", "reshape", "expand", "chunk", "unbind", "flatten", "unflatten", "unsqueeze")
)

_NAMES = {
    getattr(namespace, name): name
    for namespace in (torch, F)
    for name in (*PARAMETERS, "clip", "concat", "reshape")
    if callable(getattr(namespace, name, None))
}


def name_of(function: Any) -> str | None:
    return next((name for known, name in _NAMES.items() if known is function), None)


def function_of(name: str) -> Any:
    """None for what exists only as a method."""
    return next((f for space in (F, torch) if callable(f := getattr(space, name, None))), None)


def torch_call(name: str, args: list[Any], keywords: dict[str, Any]) -> Any:
    """The term for a function or a method of torch. `args` begins with the tensor."""
    name = _SYNONYMS.get(name, name)
    match name, [*args, *keywords.values()], [*keywords]:
        case "float", [x], []:
            return term("to", x, torch.float32)
        case "type_as", [x, other], _:
            return term("to", x, term("attr", other, "dtype"))
        case "to", [x, Term("attr", (_, "device")) as device], _:
            return term("call", torch.Tensor.to, x, device)
        case "to", [x, dtype], [] | ["dtype"]:
            return term("to", x, dtype)
        case "size", [x], []:
            return term("attr", x, "shape")
        case "size", [x, dim], _:
            return term("getitem", term("attr", x, "shape"), dim)
        case "assigned", [Term("getitem", (x, index)), value], []:
            # A pattern's way to spell x after `x[index] = value`.
            return term("setitem", x, index, value)
        case "dim", [x], []:
            return term("attr", x, "ndim")
        case "reshape" | "expand", [x, *sizes], []:
            is_packed = len(sizes) == 1 and has_op(sizes[0], "tuple")
            return term(name, x, *(sizes[0].args if is_packed else sizes))
    bound = _bind(name, args, keywords)
    if name == "softmax":
        x, dim, dtype = bound
        if dtype is None:
            return term(name, x, dim)
        # Autocast does not overrule a dtype that is given.
        return term("to", term(name, term("to", x, dtype), dim), dtype)
    return term(name, *bound)


def _bind(name: str, args: list[Any], keywords: dict[str, Any]) -> list[Any]:
    if name not in PARAMETERS:
        raise Unsupported(f"it calls {name}")
    parameters = {"input": NEEDED} | PARAMETERS[name]
    bound = parameters | dict(zip(parameters, args, strict=False)) | keywords
    if max(len(args), len(bound)) > len(parameters) or any(v is NEEDED for v in bound.values()):
        raise Unsupported(f"it calls {name} with other arguments")
    return list(bound.values())
