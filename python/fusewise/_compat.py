"""Every private name of torch that the package uses.

Importing this needs none of them. Where a release of torch has dropped one, the function here says
what happens instead: it does without, or it raises when it is called.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
else:
    OpOverload = Any

Function = Callable[..., Any]


def _find(path: str) -> Any:
    """`torch.PATH`, or None."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _need(path: str, feature: str) -> Any:
    found = _find(path)
    if found is None:
        raise NotImplementedError(
            f"fusewise cannot support {feature} in torch {torch.__version__}, "
            f"which has no torch.{path}"
        )
    return found


# Ops.


def arguments_of(op: OpOverload) -> list[Any]:
    """Those of its schema. Each has a `name`, a `default_value` and `kwarg_only`."""
    return op._schema.arguments


def keyword_schema(op: OpOverload) -> str:
    """The part of its schema that declares its keyword arguments."""
    return str(op._schema).partition("*, ")[2].partition(") ->")[0]


def wrap_packet(name: str, wrap: Callable[[Function], Function]) -> None:
    """Puts `wrap(f)` in place of the function f that `torch.ops.fusewise.NAME` calls, if it can."""
    packet = getattr(torch.ops.fusewise, name)
    with contextlib.suppress(AttributeError):
        function = wrap(packet._op)
        function.__module__ = packet._op.__module__
        # TorchScript knows an op by the identity of this function.
        torch.jit._builtins._register_builtin(function, f"fusewise::{name}")
        packet._op = function


# A mark that a thread passes on to the threads that run its backward. Those get only torch's own
# thread state, so the mark is the exclusion of a dispatch key that no tensor has.


@functools.cache
def _mark() -> Any:
    return _need("_C._dispatch_key_parse", "unfused()")("TESTING_ONLY_GenericWrapper")


def is_thread_marked() -> bool:
    return _need("_C._dispatch_tls_is_dispatch_key_excluded", "unfused()")(_mark())


def mark_thread(on: bool) -> None:
    _need("_C._dispatch_tls_set_dispatch_key_excluded", "unfused()")(_mark(), on)


# Tensors.

_is_alias_of = _find("_C._is_alias_of")


def is_alias_of(a: Tensor, b: Tensor) -> bool:
    """Whether they have one storage."""
    if _is_alias_of is None or torch.compiler.is_compiling():
        return (a if a._base is None else a._base) is (b if b._base is None else b._base)
    return _is_alias_of(a, b)


# `(bias, a, b)`, through cuBLASLt's epilogue. On the CPU, its GELU would be the exact one.
_addmm_activation = _find("_addmm_activation")
addmm_tanh_gelu = _addmm_activation and functools.partial(_addmm_activation, use_gelu=True)


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version


# False only if autocast is off for every device. Asking for one device takes several times as long.
may_autocast = _find("_C._is_any_autocast_enabled") or (lambda: True)


def has_cuda_autocast_rule(op: str) -> bool:
    ask = _need("_C._dispatch_has_kernel_for_dispatch_key", "patch")
    return ask(f"aten::{op}", "AutocastCUDA")


# Autograd.

_top_saved_tensors_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
_graph_task_id = _find("_C._current_graph_task_id")


def may_hook_saved_tensors() -> bool:
    """False only if it is known that no hook, such as a checkpoint's, sees what is saved now."""
    return _top_saved_tensors_hooks is None or _top_saved_tensors_hooks(False) is not None


def release_saved_tensors(ctx: Any) -> None:
    """Now, and not when this backward returns, unless the graph is retained or torch cannot."""
    if not torch.compiler.is_compiling() and hasattr(ctx, "maybe_clear_saved_tensors"):
        ctx.maybe_clear_saved_tensors()


def is_in_backward() -> bool:
    """False if that is not known."""
    return _graph_task_id is not None and _graph_task_id() != -1


# Transforms.

_SEES_TRANSFORMS = _find("_C._are_functorch_transforms_active") is not None and hasattr(
    forward_ad, "_current_level"
)


def may_be_transformed() -> bool:
    """False only if neither `torch.func` nor forward-mode AD is known to be at work."""
    return (
        not _SEES_TRANSFORMS
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def without_compile(function: Any) -> Any:
    """The function that `torch.compile` was given, or else this one."""
    return getattr(function, "_torchdynamo_orig_callable", function)


def is_exporting() -> bool:
    # In torch 2.11, is_exporting() is true under torch.compile too; the flag behind it is right.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


class VmapLevel:
    """The level of `torch.vmap` for which a batching rule is running."""

    def __init__(self) -> None:
        self._level = _need("_C._functorch.current_level", "vmap")()

    def unwrap(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        """The whole batch and its dimension, or None if this level does not map over the tensor."""
        return _need("_C._functorch._unwrap_batched", "vmap")(tensor, self._level)

    def wrap(self, batch: Tensor) -> Tensor:
        """One sample of a batch along the first dimension."""
        return _need("_C._functorch._add_batch_dim", "vmap")(batch, 0, self._level)

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        key = _need("_C.DispatchKey.FuncTorchBatched", "vmap")
        return _need("_C._ExcludeDispatchKeyGuard", "vmap")(_need("_C.DispatchKeySet", "vmap")(key))


# Modules. Their tables are several times as fast to read as their attributes.

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SEES_MODULES = {*_HOOKS, "_parameters", "_buffers", "_modules"} <= vars(
    nn.Module()
).keys() and all(hasattr(every_module, f"_global{hooks}") for hooks in _HOOKS)
# Where `Module.compile` keeps its function on the instance.
COMPILED_CALL = "_compiled_call_impl"
_NOTHING: dict[str, Any] = {}


def may_have_hooks(module: nn.Module) -> bool:
    """False only if the module is known to have none, of its own or global."""
    return not _SEES_MODULES or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters if _SEES_MODULES else dict(module.named_parameters(recurse=False))


def submodule(module: nn.Module, name: str) -> Any:
    """`getattr`, sooner if it is a submodule."""
    found = getattr(module, "_modules", _NOTHING).get(name)
    return getattr(module, name) if found is None else found


def parameter(module: nn.Module, name: str) -> Any:
    """`getattr`, sooner if it is a parameter."""
    found = getattr(module, "_parameters", _NOTHING).get(name)
    return getattr(module, name) if found is None else found


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers if _SEES_MODULES else dict(module.named_buffers(recurse=False))


def submodules_of(module: nn.Module) -> dict[str, Any]:
    return module._modules if _SEES_MODULES else dict(module.named_children())


# DTensor. These raise ImportError or AttributeError, which the import hook turns into a warning.


class DTensorRules:
    def __init__(self) -> None:
        from torch.distributed.tensor import DTensor
        from torch.distributed.tensor._op_schema import OpStrategy, RuntimeSchemaInfo
        from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

        self._dispatcher: Any = DTensor._op_dispatcher
        self._schema_info = RuntimeSchemaInfo
        self.strategy_type = OpStrategy
        self.expand_to_mesh = expand_to_full_mesh_op_strategy

    def set_strategy(self, op: OpOverload, strategy: Function, cache_keywords: list[str]) -> None:
        """DTensor caches its answers under the positional arguments and these keywords."""
        key = self._schema_info(static_argnum=0, static_kwargkey=cache_keywords or None)
        self._dispatcher.sharding_propagator.register_op_strategy(op, strategy, key)

    def set_handler(self, op: OpOverload, handler: Function) -> None:
        """`handler(op, args, keywords)` then runs in place of all of DTensor's own logic."""
        self._dispatcher._custom_op_handlers[op] = handler

    @staticmethod
    def local(tensor: Any) -> Tensor:
        """The shard itself, where `to_local` would give a view that autograd tracks."""
        return tensor._local_tensor

    def placed_like(self, local: Tensor, model: Any) -> Tensor:
        return self._dispatcher.wrap(local, model._spec)
