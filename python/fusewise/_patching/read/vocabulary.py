"""The calls of torch that known code may hold. None has a side effect.

`torch.sigmoid(x)`, `F.sigmoid(x)` and `x.sigmoid()` all become one term, with every argument in
its place.
"""

import inspect
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from .dtypes import is_borrowed_dtype
from .source import Unsupported
from .terms import Term, attribute, call, has_op, present, term

NEEDED = inspect.Parameter.empty
_CONVOLUTION = {"weight": NEEDED, "bias": None, "stride": 1, "padding": 0}

# The parameters after the first, with their defaults.
PARAMETERS: dict[str, dict[str, Any]] = {
    **{
        name: {}
        for name in (
            *("neg", "sqrt", "rsqrt", "square", "tanh", "erf", "sigmoid", "bool", "contiguous"),
            *("zeros_like", "empty_like", "view_as_complex", "view_as_real", "exp", "cos", "sin"),
            *("abs", "round", "clone", "detach", "t"),
        )
    },
    **{name: {"other": NEEDED} for name in ("add", "sub", "mul", "div", "matmul")},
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
    "split": {"split_size": NEEDED, "dim": 0},
    "squeeze": {"dim": None},
    "transpose": {"dim0": NEEDED, "dim1": NEEDED},
    "flatten": {"start_dim": 0, "end_dim": -1},
    "unflatten": {"dim": NEEDED, "sizes": NEEDED},
    "repeat_interleave": {"repeats": NEEDED, "dim": None},
    "addmm": {"mat1": NEEDED, "mat2": NEEDED},
    "linear": {"weight": NEEDED, "bias": None},
    "dropout": {"p": 0.5, "training": True, "inplace": False},
    "rms_norm": {"normalized_shape": NEEDED, "weight": None, "eps": None},
    "layer_norm": {"normalized_shape": NEEDED, "weight": None, "bias": None, "eps": 1e-5},
    "group_norm": {"num_groups": NEEDED, "weight": None, "bias": None, "eps": 1e-5},
    "normalize": {"p": 2.0, "dim": 1, "eps": 1e-12},
    "conv": _CONVOLUTION | {"dilation": 1, "groups": 1},
    "conv_transpose": _CONVOLUTION | {"output_padding": 0, "groups": 1, "dilation": 1},
    "pad": {"pad": NEEDED, "mode": "constant", "value": None},
    "interpolate": {
        "size": None,
        "scale_factor": None,
        "mode": "nearest",
        "align_corners": None,
        "recompute_scale_factor": None,
        "antialias": False,
    },
    "movedim": {"source": NEEDED, "destination": NEEDED},
}
ATTENTION = "scaled_dot_product_attention"
_SYNONYMS = {"clip": "clamp", "concat": "cat", "view": "reshape", "type": "to"}
_SYNONYMS |= {"moveaxis": "movedim"}
# The weight tells how many dimensions a convolution has.
_SYNONYMS |= {f"{name}{n}d": name for name in ("conv", "conv_transpose") for n in (1, 2, 3)}
_CASTS = {name: getattr(torch, name) for name in ("float", "half", "bfloat16", "double", "long")}
_OF_SIZES = ("reshape", "expand", "permute")
VIEWS = frozenset(
    (
        *(*_OF_SIZES, "getitem", "chunk", "split", "unbind", "flatten", "unflatten", "movedim"),
        *("squeeze", "unsqueeze", "transpose", "t", "detach", "view_as_complex", "view_as_real"),
    )
)
# These give their first argument, or a view of it, at least sometimes.
ALIASES = VIEWS | {"to", "move", "contiguous", "dropout"}
METHODS = {*PARAMETERS, *_SYNONYMS, *_OF_SIZES, *_CASTS, "type_as", "to", "size", "dim", "numel"}


def is_torchs_own(function: Any) -> bool:
    """A replacement may have copied the original's names, but not its globals."""
    if isinstance(function, FunctionType):
        return function.__globals__.get("__name__", "").partition(".")[0] == "torch"
    return inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)


def name_of(function: Any) -> str | None:
    if isinstance(function, BuiltinFunctionType):
        home, name = function.__module__, function.__name__
    elif isinstance(function, FunctionType):
        home, name = function.__globals__.get("__name__", ""), function.__code__.co_name
    else:
        return None
    is_torchs = home in ("torch", "torch._C._nn", "torch.functional", "torch.nn.functional")
    is_known = name in (*METHODS, ATTENTION, "promote_types", "result_type")
    return name if is_torchs and is_known else None


def torch_call(name: str, args: list[Any], keywords: dict[str, Any]) -> Term:
    """The term for a function or a method of torch. `args` begins with the tensor."""
    name = _SYNONYMS.get(name, name)
    match name, [*args, *keywords.values()], [*keywords]:
        case _, [x], [] if name in _CASTS:
            return term("to", x, _CASTS[name])
        case "type_as", [x, other], _:
            return term("to", x, attribute(other, "dtype"))
        case "to", [x, dtype], [] | ["dtype"] if _is_dtype(dtype):
            return term("to", x, dtype)
        case "to", [x, *where], _:
            return term("move", x, *where)
        case "promote_types" | "result_type", [a, b], []:
            return term(getattr(torch, name), a, b)
        case _, operands, names if name == ATTENTION:
            # No pattern looks past Q, K and V, so the other arguments may be any.
            named = ["query", "key", "value"][len(args) :]
            if names[: len(named)] == named and not any(has_op(x, "star") for x in args[:3]):
                return term("attention", *operands, *names, is_data=True)
        case "size", [x], []:
            return attribute(x, "shape")
        case "size", [x, dim], _:
            return term("getitem", attribute(x, "shape"), dim)
        case "numel", [x], []:
            return term("numel", attribute(x, "shape"))
        case "dim", [x], []:
            return attribute(x, "ndim")
        case _, [x, *sizes], [] if name in _OF_SIZES:
            is_packed = len(sizes) == 1 and has_op(sizes[0], "tuple")
            return term(name, x, *(sizes[0].args if is_packed else sizes))
    bound = _bind(name, args, keywords)
    if name != "softmax":
        return term(name, *bound, is_data=True)
    x, dim, dtype = bound
    if dtype is None:
        return term(name, x, dim)
    # Autocast does not overrule a dtype that is given.
    wide = term(name, term("to", x, dtype), dim)
    return term("to", wide.spelt("{0}.softmax({1}, {2})", x, dim, dtype), dtype)


def linear(x: Any, weight: Any, bias: Any) -> Term:
    spelling = call(torch.nn.functional.linear, x, weight, bias)
    return term("linear", x, weight, bias, is_data=True).spelt(spelling.text, *spelling.operands)


def _is_dtype(value: Any) -> bool:
    return is_borrowed_dtype(value) or isinstance(present(value), torch.dtype)


def _bind(name: str, args: list[Any], keywords: dict[str, Any]) -> list[Any]:
    if name not in PARAMETERS or any(has_op(argument, "star") for argument in args):
        raise Unsupported(f"it calls {name}")
    parameters = {"input": NEEDED} | PARAMETERS[name]
    bound = parameters | dict(zip(parameters, args, strict=False)) | keywords
    if max(len(args), len(bound)) > len(parameters) or any(v is NEEDED for v in bound.values()):
        raise Unsupported(f"it calls {name} with other arguments")
    return list(bound.values())
