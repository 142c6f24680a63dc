"""The options of `gated_act`, and its backward, for the functions that recompute a gate."""

import inspect
from collections.abc import Collection

import torch
from torch import Tensor

from .. import reference
from .._compat.ops import keyword_schema
from .._ops.arguments import check_constant
from .._ops.overloads import private_op
from .._options import GateOptions

_backward = private_op("_gated_act_backward")
_round_steps_backward = private_op("_gated_act_round_steps_backward")
# In the order in which the backward ops take them. Only the second has the last, `round_steps`.
_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(reference.gated_act).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name != "out"
}
SCHEMA_OF_OPTIONS = keyword_schema(torch.ops.fusewise.gated_act.default)


def check_gate_options(function: str, options: GateOptions, without: Collection[str] = ()) -> None:
    for name, option in options.items():
        check_constant(function, name, option)
        if name not in _DEFAULTS or name in without:
            known = ", ".join(key for key in _DEFAULTS if key not in without)
            raise TypeError(
                f"fusewise.{function}: {name} is no gate option; the options are {known}"
            )


def gate_backward(
    grad: Tensor, x: Tensor, up: Tensor | None, options: GateOptions, wanted: int = 1
) -> tuple[Tensor, Tensor]:
    """The gradients of x and up. `wanted` has a bit for each."""
    *values, rounds = (_DEFAULTS | options).values()
    if rounds:
        return _round_steps_backward(grad, x, up, None, *values, True, wanted)[:2]
    return _backward(grad, x, up, None, *values, wanted)[:2]
