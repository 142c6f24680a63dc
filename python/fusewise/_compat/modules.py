"""A module's tables, which are several times as fast to read as its attributes, and its hooks."""

from typing import Any

from torch import nn
from torch.nn.modules import module as every_module

TABLES = ("_parameters", "_buffers", "_modules")
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = tuple(f"_global{hooks}" for hooks in HOOKS)
NO_SAY_IN_A_CALL = (
    *(
        "_forward_hooks_with_kwargs",
        "_forward_pre_hooks_with_kwargs",
        "_forward_hooks_always_called",
    ),
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_non_persistent_buffers_set"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_is_full_backward_hook"),
)
# Where `Module.compile` keeps its function on the instance.
COMPILED_CALL = "_compiled_call_impl"
# What DataParallel calls for a shallow copy.
REPLICATE = "_replicate_for_data_parallel"
# What runs between a call of a module and its forward.
CALL_METHODS = {"__call__": nn.Module._wrapped_call_impl, "_call_impl": nn.Module._call_impl}

_NOTHING: dict[str, Any] = {}


def may_have_hooks(module: nn.Module) -> bool:
    """Of its own or global."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or has_global_hooks()
    )


def has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def hooks_of(module: nn.Module) -> list[Any]:
    """Its own, and the global ones."""
    tables = [getattr(module, name) for name in HOOKS]
    tables += [getattr(every_module, name) for name in GLOBAL_HOOKS]
    return [hook for table in tables for hook in table.values()]


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def submodules_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def submodule(module: nn.Module, name: str) -> Any:
    """`getattr`, sooner if it is a submodule."""
    found = getattr(module, "_modules", _NOTHING).get(name)
    return getattr(module, name) if found is None else found
