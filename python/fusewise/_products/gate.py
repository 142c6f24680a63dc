"""The options of `gated_act`, and its backward, for the functions that recompute a gate."""

import inspect
from collections.abc import Collection
from typing import Any

from torch import Tensor

from .. import reference
from .._extension import build_info
from .._options import GateOptions
from .._schemas.arguments import as_number, check_constant
from .._schemas.overloads import private_op

_backward = private_op("_gated_act_backward")
# In the order in which the backward op takes them.
_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(reference.gated_act).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name != "out"
}
_HAS_EPILOGUE = build_info()["cutlass"] is not None


def may_have_epilogue(x: Tensor) -> bool:
    """Whether a gate may run inside a product with x. Sizes and layouts decide the rest."""
    return _HAS_EPILOGUE and x.is_cuda and x.itemsize == 2


def checked_gate_options(function: str, options: GateOptions, without: Collection[str] = ()) -> Any:
    """With numbers in place of the tensors that stand for them."""
    for name, option in options.items():
        check_constant(function, name, option)
        if name not in _DEFAULTS or name in without:
            known = ", ".join(key for key in _DEFAULTS if key not in without)
            raise TypeError(
                f"fusewise.{function}: {name} is no gate option; the options are {known}"
            )
    return {name: as_number(option) for name, option in options.items()}


def gate_backward(
    grad: Tensor, x: Tensor, up: Tensor | None, options: GateOptions, wanted: int = 1
) -> tuple[Tensor, Tensor]:
    """The gradients of x and up. `wanted` has a bit for each."""
    return _backward(grad, x, up, None, *(_DEFAULTS | options).values(), wanted)[:2]
