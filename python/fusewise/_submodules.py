"""When a fused op may stand in for a call of a submodule.

Asked at every call, because hooks and adapters come and go during a model's life.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusewise

from ._compat import may_have_hooks, parameters_of
from ._gated_linear import gated_linear

_STOCK_TENSORS = (nn.Parameter, Tensor)
# Some LoRA loaders replace the forward of the class itself, before or after this import.
_TORCHS_FORWARD = (
    nn.Linear.forward if nn.Linear.forward.__module__ == nn.Linear.__module__ else None
)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs more than its class's forward."""
    return may_have_hooks(module) or "forward" in module.__dict__


def is_stock_linear(module: nn.Module) -> bool:
    """Not wrapped, hooked or quantised, which some libraries do with a tensor subclass."""
    if type(module) is not nn.Linear or nn.Linear.forward is not _TORCHS_FORWARD:
        return False
    parameters = parameters_of(module)
    return (
        type(parameters.get("weight")) in _STOCK_TENSORS
        and "bias" in parameters
        and not has_hooks(module)
    )


def does_nothing(module: nn.Module) -> bool:
    if type(module) is nn.Dropout:
        return not (module.training and module.p > 0) and not has_hooks(module)
    return type(module) is nn.Identity and not has_hooks(module)


def project(projection: Any, x: Tensor) -> Tensor:
    """`projection(x)`, without the microseconds of a module call, which count at one token."""
    if is_stock_linear(projection):
        parameters = parameters_of(projection)
        return F.linear(x, parameters["weight"], parameters["bias"])
    return projection(x)


def gate_and_project(x: Tensor, up: Tensor | None, projection: Any, **gate_options: Any) -> Tensor:
    if torch.is_grad_enabled() and is_stock_linear(projection):
        return gated_linear(x, up, projection.weight, projection.bias, **gate_options)
    return project(projection, fusewise.gated_act(x, up, **gate_options))
