"""When a fused op may stand in for a call of a submodule.

Asked at every call, because hooks and adapters come and go during a model's life.
"""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from typing_extensions import Unpack

import fusewise

from ._compat import is_in_backward, may_have_hooks, may_hook_saved_tensors, parameters_of
from ._options import GateOptions
from ._products.common import FLOAT_DTYPES, STOCK_TENSORS
from ._products.gated_linear import unchecked_gated_linear

# LoRA loaders and Monte Carlo dropout may replace a class's forward, before or after this import.
_LINEAR, _DROPOUT, _IDENTITY = (
    cls.forward if cls.forward.__module__ == cls.__module__ else None
    for cls in (nn.Linear, nn.Dropout, nn.Identity)
)


_had_hooks: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _Seen:
    # Until a module has had hooks, there is nothing to look up.
    hooks = False


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs more than its class's forward.

    While a checkpoint recomputes, it gives the answer that the last forward pass got. The same ops
    must run as then, although a hook, such as a profiler's, may have come or gone.
    """
    hooked = may_have_hooks(module) or "forward" in module.__dict__
    if is_dynamo_compiling() or not (hooked or _Seen.hooks):
        return hooked
    if is_in_backward() and may_hook_saved_tensors():
        return module in _had_hooks
    if hooked:
        _Seen.hooks = True
        _had_hooks.add(module)
    elif torch.is_grad_enabled():
        _had_hooks.discard(module)
    return hooked


def runs(module: Any, cls: type[nn.Module], forward: Any) -> bool:
    """Whether a call of the module would run this forward, and nothing else."""
    return type(module) is cls and cls.forward is forward and not has_hooks(module)


def is_stock_linear(module: nn.Module) -> bool:
    """Not wrapped, hooked, sparse or quantised, be it with a tensor subclass or a float8 weight."""
    if type(module) is not nn.Linear or nn.Linear.forward is not _LINEAR:
        return False
    parameters = parameters_of(module)
    weight: Any = parameters.get("weight")
    return (
        type(weight) in STOCK_TENSORS
        and weight.dtype in FLOAT_DTYPES
        and weight.layout is torch.strided
        and "bias" in parameters
        and not has_hooks(module)
    )


def weights_without_bias(projections: tuple[Any, ...]) -> list[Tensor] | None:
    """None unless each is a stock linear layer that has no bias."""
    weights = []
    for projection in projections:
        if not is_stock_linear(projection):
            return None
        parameters = parameters_of(projection)
        if parameters["bias"] is not None:
            return None
        weights.append(parameters["weight"])
    return weights


def does_nothing(module: nn.Module) -> bool:
    if type(module) is nn.Dropout:
        return not (module.training and module.p > 0) and runs(module, nn.Dropout, _DROPOUT)
    return runs(module, nn.Identity, _IDENTITY)


def project(projection: Any, x: Tensor) -> Tensor:
    """`projection(x)`, without the microseconds of a module call, which count at one token."""
    if is_stock_linear(projection):
        parameters = parameters_of(projection)
        return F.linear(x, parameters["weight"], parameters["bias"])
    return projection(x)


def gate_and_project(
    x: Tensor, up: Tensor | None, projection: Any, **gate_options: Unpack[GateOptions]
) -> Tensor:
    if torch.is_grad_enabled() and is_stock_linear(projection):
        parameters = parameters_of(projection)
        return unchecked_gated_linear(x, up, parameters["weight"], parameters["bias"], gate_options)
    return project(projection, fusewise.gated_act(x, up, **gate_options))
