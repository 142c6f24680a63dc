"""When a fused op may stand in for a call of a submodule.

Asked at every call, because hooks and adapters come and go during a model's life.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as every_module

import fusewise

from ._gated_linear import gated_linear

_STOCK_TENSORS = (nn.Parameter, Tensor)
# Some LoRA loaders replace the forward of the class itself, before or after this import.
_TORCHS_FORWARD = (
    nn.Linear.forward if nn.Linear.forward.__module__ == nn.Linear.__module__ else None
)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs more than its class's forward."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def is_stock_linear(module: nn.Module) -> bool:
    """Not wrapped, hooked or quantised, which some libraries do with a tensor subclass."""
    return (
        type(module) is nn.Linear
        and nn.Linear.forward is _TORCHS_FORWARD
        and type(module._parameters.get("weight")) in _STOCK_TENSORS
        and "bias" in module._parameters
        and not has_hooks(module)
    )


def does_nothing(module: nn.Module) -> bool:
    if type(module) is nn.Dropout:
        return not (module.training and module.p > 0) and not has_hooks(module)
    return type(module) is nn.Identity and not has_hooks(module)


def project(projection: Any, x: Tensor) -> Tensor:
    """`projection(x)`, without the microseconds of a module call, which count at one token."""
    if is_stock_linear(projection):
        return F.linear(x, projection._parameters["weight"], projection._parameters["bias"])
    return projection(x)


def gate_and_project(x: Tensor, up: Tensor | None, projection: Any, **gate_options: Any) -> Tensor:
    if torch.is_grad_enabled() and is_stock_linear(projection):
        return gated_linear(x, up, projection.weight, projection.bias, **gate_options)
    return project(projection, fusewise.gated_act(x, up, **gate_options))
