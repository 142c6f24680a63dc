"""Schemas, the dispatcher and autocast."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
else:
    OpOverload = Any

Function = Callable[..., Any]


def arguments_of(op: OpOverload) -> list[Any]:
    """Those of its schema. Each has a `name`, a `default_value` and `kwarg_only`."""
    return op._schema.arguments


def wrap_packet(name: str, wrap: Callable[[Function], Function]) -> None:
    """Puts `wrap(f)` in place of the function f that `torch.ops.fusewise.NAME` calls."""
    packet = getattr(torch.ops.fusewise, name)
    function = wrap(packet._op)
    function.__module__ = packet._op.__module__
    # TorchScript knows an op by the identity of this function.
    torch.jit._builtins._register_builtin(function, f"fusewise::{name}")
    packet._op = function


def wrap_overload(op: OpOverload, wrap: Callable[[Function], Function]) -> None:
    """The same for `torch.ops.fusewise.NAME.OVERLOAD`."""
    op._op = wrap(op._op)


# A mark that a thread passes on to the threads that run its backward. Those get only torch's own
# thread state, so the mark is the exclusion of a dispatch key that no tensor has. The two
# functions have no Python frame, which Dynamo would try to compile after a graph break.
_MARK = torch._C._dispatch_key_parse("TESTING_ONLY_GenericWrapper")
is_thread_marked = functools.partial(torch._C._dispatch_tls_is_dispatch_key_excluded, _MARK)
mark_thread = functools.partial(torch._C._dispatch_tls_set_dispatch_key_excluded, _MARK)

# `(bias, a, b)`, through cuBLASLt's epilogue. On the CPU, its GELU would be the exact one.
addmm_tanh_gelu = functools.partial(torch._addmm_activation, use_gelu=True)

# The one form of attention that takes the lengths of its sequences on the device.
flash_attention = torch.ops.aten._flash_attention_forward

# `(x, 1 - p, generator)`, by the kernel of `F.dropout`, which takes no generator.
dropout_with_generator = torch._fused_dropout

# False only if autocast is off for every device. Asking for one device takes several times as long.
may_autocast = torch._C._is_any_autocast_enabled


def has_cuda_autocast_rule(op: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", "AutocastCUDA")
