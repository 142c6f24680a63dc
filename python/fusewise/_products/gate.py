"""The options of `gated_act`, and its backward, for the functions that recompute a gate."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from .. import reference
from .._compat.ops import keyword_schema
from .._ops.arguments import as_number, check_constant
from .._ops.overloads import private_op
from .._options import GateOptions

_backward = private_op("_gated_act_backward")
# In the order in which the backward op takes them.
_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(reference.gated_act).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name != "out"
}
SCHEMA_OF_OPTIONS = keyword_schema(torch.ops.fusewise.gated_act.default)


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
