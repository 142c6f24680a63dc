"""A reference formula checks its arguments by calling its op on meta tensors."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from .._schemas.arguments import check_kinds, without_numpy
from .._schemas.declarations import DECLARATIONS
from .._schemas.overloads import functional_and_out

P = ParamSpec("P")
R = TypeVar("R")


def on_meta(value: Any) -> Any:
    """For a tensor, a meta tensor of its dtype and shape."""
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def _check_tensors(name: str, arguments: dict[str, Any]) -> None:
    """What meta tensors cannot show."""
    operands = DECLARATIONS[name].operands
    tensors = {k: v for k, v in arguments.items() if k in operands and isinstance(v, torch.Tensor)}
    first = None
    for key, tensor in tensors.items():
        if "out" in tensors and tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"fusewise.{name}: {key} needs a gradient, but a call with out= has none; "
                "leave out= away, or detach it"
            )
        if key in DECLARATIONS[name].inputs and tensor.ndim == 0 and tensor.device.type == "cpu":
            continue
        first = first or key
        if tensor.device != tensors[first].device:
            raise RuntimeError(
                f"fusewise.{name}: {key} is on {tensor.device}, "
                f"but must be on {tensors[first].device} like {first}"
            )


def checked(formula: Callable[P, R]) -> Callable[P, R]:
    name = formula.__name__
    evaluate: Callable[..., R] = formula
    op, op_out = functional_and_out(name)
    parameters = formula.__code__.co_varnames

    # For an op that has no `out`, op_out says so.
    out_names = DECLARATIONS[name].outs or ("out",)

    operands = DECLARATIONS[name].operands

    def check_on_meta(*args: Any, **keywords: Any) -> None:
        # A tensor that is given for a number must keep its value.
        args = tuple(
            on_meta(without_numpy(value)) if key in operands else value
            for key, value in zip(parameters[: len(args)], args, strict=True)
        )
        keywords = {k: on_meta(v) if k in operands else v for k, v in keywords.items()}
        outs = {key: keywords.pop(key) for key in out_names if key in keywords}
        results = op(*args, **keywords)
        if outs:
            others = dict(zip(out_names, results, strict=True)) if len(out_names) > 1 else {}
            op_out(*args, **keywords, **others | outs)

    def without_tensor(key: str, value: Any) -> Any:
        return value.item() if key not in operands and isinstance(value, torch.Tensor) else value

    @functools.wraps(formula)
    def call(*args: P.args, **keywords: P.kwargs) -> R:
        for key in out_names:
            if key in keywords and keywords[key] is None:
                del keywords[key]
            elif key in keywords and "out" not in keywords:
                raise RuntimeError(f"fusewise.{name}: {key} is given, but needs out as well")
        arguments = dict(zip(parameters, args, strict=False)) | keywords
        check_kinds(name, operands, arguments)
        given = [without_tensor(key, value) for key, value in zip(parameters, args, strict=False)]
        named = {key: without_tensor(key, value) for key, value in keywords.items()}
        # A traced graph would keep the meta call.
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            _check_tensors(name, arguments)
            check_on_meta(*args, **keywords)
        return evaluate(*given, *args[len(given) :], **named)

    return call
