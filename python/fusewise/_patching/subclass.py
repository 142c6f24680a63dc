"""Switches one module to a subclass of its class that has other methods, and back.

A `forward` stored on the instance would be simpler, but it holds the module in a reference cycle,
so that deleting a model frees no memory, and DataParallel's replicas would all run the original.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

_ORIGINAL = "_class_before_fusewise"
# accelerate wraps a module's forward on the instance, and keeps the bound method under this name.
WRAPPED_FORWARD = "_old_forward"


class Method(NamedTuple):
    name: str
    original: Any
    fused: Callable[..., Any]
    """Takes any call that the original takes."""


def is_fused(module: nn.Module) -> bool:
    return hasattr(type(module), _ORIGINAL)


def fuse(module: nn.Module, methods: tuple[Method, ...], reduce: Callable[..., Any]) -> None:
    """`reduce` becomes `__reduce_ex__`, since the subclass cannot be imported by name."""
    _switch(module, _subclass(original_class(type(module)), methods, reduce))


def restore(module: nn.Module) -> None:
    if is_fused(module):
        _switch(module, original_class(type(module)))


def original_class(cls: type) -> Any:
    if not hasattr(cls, _ORIGINAL):
        return cls
    return vars(cls).get(_ORIGINAL) or _derived_from_originals(cls)


@functools.cache
def _derived_from_originals(cls: type) -> type:
    """FSDP2 and parametrizations derive a class from the one that they find."""
    members = dict(vars(cls))
    # An __init_subclass__ may have put a wrapper of our forward there.
    if hasattr(inspect.unwrap(members.get("forward"), stop=_is_ours), _ORIGINAL):  # type: ignore[arg-type]
        del members["forward"]
    return type(cls.__name__, tuple(map(original_class, cls.__bases__)), members)


def _is_ours(function: Any) -> bool:
    return hasattr(function, _ORIGINAL)


def has_own_method(module: nn.Module, name: str) -> bool:
    """Whether the instance hides its class's method."""
    attributes = vars(module)
    stored = WRAPPED_FORWARD if name == "forward" and WRAPPED_FORWARD in attributes else name
    return stored in attributes and not _is_bound(module, attributes[stored], name)


def _is_bound(module: nn.Module, value: object, name: str) -> bool:
    return value == MethodType(getattr(type(module), name), module)


def _switch(module: nn.Module, cls: type) -> None:
    attributes = vars(module)
    names = ("forward", WRAPPED_FORWARD)
    bound = [name for name in names if _is_bound(module, attributes.get(name), "forward")]
    module.__class__ = cls
    for name in bound:
        attributes[name] = MethodType(type(module).forward, module)


@functools.cache
def _subclass(cls: type, methods: tuple[Method, ...], reduce: Callable[..., Any]) -> type:
    members: dict[str, Any] = {method.name: _dispatcher(cls, *method) for method in methods}
    return lookalike(cls, members | {"__reduce_ex__": reduce, _ORIGINAL: cls})


def lookalike(cls: type, members: dict[str, Any]) -> type:
    """A subclass with the same names, because libraries look things up by `str(type(module))`."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    return type(cls)(cls.__name__, (cls,), names | members)


def _dispatcher(cls: type, name: str, original: Any, fused: Any) -> Callable[..., Any]:
    def method(self: nn.Module, /, *args: Any, **keywords: Any) -> Any:
        # The class may get another method, and a wrapper may keep this one past `unpatch`.
        current = getattr(cls, name)
        if current is original and hasattr(type(self), _ORIGINAL):
            return fused(self, *args, **keywords)
        return current(self, *args, **keywords)

    # torch.compile caches by code object, and gives up on one that it has compiled eight times.
    method.__code__ = method.__code__.replace(co_name=name)
    functools.update_wrapper(method, original)
    setattr(method, _ORIGINAL, cls)
    return method
