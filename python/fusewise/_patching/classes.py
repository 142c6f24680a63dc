"""Switches one module to a subclass of its class that has the fused methods, and back.

A `forward` stored on the instance would be simpler, but it holds the module in a reference cycle,
so that deleting a model frees no memory, and DataParallel's replicas would all run the original.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .rule import Rule
from .table import find_rule

_ORIGINAL = "_class_before_fusewise"
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# accelerate wraps a module's forward on the instance, and keeps the bound method under this name.
WRAPPED_FORWARD = "_old_forward"


def is_fused(module: nn.Module) -> bool:
    return hasattr(type(module), _ORIGINAL)


def fuse(module: nn.Module) -> None:
    cls: type = type(module)
    _switch(module, _fused_class(cls))


def restore(module: nn.Module) -> None:
    if is_fused(module):
        _switch(module, original_class(type(module)))


def original_class(cls: type) -> type:
    if _ORIGINAL in vars(cls):
        return vars(cls)[_ORIGINAL]
    if not hasattr(cls, _ORIGINAL):
        return cls
    # FSDP2 and parametrizations derive a class from the one that they find.
    return type(cls.__name__, tuple(map(original_class, cls.__bases__)), dict(vars(cls)))


def is_class_method(module: nn.Module, value: object, name: str) -> bool:
    """Whether `value` is the class's own method `name`, bound to this module."""
    return value == MethodType(getattr(type(module), name), module)


def _switch(module: nn.Module, cls: type) -> None:
    attributes = vars(module)
    bound = [
        name
        for name in ("forward", WRAPPED_FORWARD)
        if is_class_method(module, attributes.get(name), "forward")
    ]
    module.__class__ = cls
    for name in bound:
        attributes[name] = MethodType(type(module).forward, module)


def _fused_class(cls: type) -> type:
    found = find_rule(cls)
    if found is None:
        raise TypeError(f"fusewise.patch does not know {cls.__name__}")
    rule, _ = found
    names = (*rule.replaces, *rule.assumes)
    return _subclass(cls, rule, tuple((name, getattr(cls, name)) for name in names))


# The methods that the class had when it was patched, by name.
Originals = tuple[tuple[str, Any], ...]


@functools.cache
def _subclass(cls: type, rule: Rule, originals: Originals) -> type:
    members: dict[str, Any] = {
        name: _method(cls, name, getattr(rule, name), originals) for name in rule.replaces
    }
    # Libraries look for modules by the name of their class.
    members |= {
        "__module__": cls.__module__,
        "__qualname__": f"{cls.__qualname__}[fusewise]",
        "__doc__": cls.__doc__,
        "__reduce_ex__": _reduce,
        _ORIGINAL: cls,
    }
    return type(cls.__name__, (cls,), members)


def _method(
    cls: type, name: str, fused: Callable[..., Any], originals: Originals
) -> Callable[..., Any]:
    arity = fused.__code__.co_argcount - 1

    def method(self: nn.Module, *args: Any, **keywords: Any) -> Any:
        usual = len(args) == arity and not keywords
        for other, original in originals:
            usual = usual and getattr(cls, other) is original
        if usual and _is_dense_float(args[0]):
            result = fused(self, *args)
            if result is not None:
                return result
        return getattr(cls, name)(self, *args, **keywords)

    # torch.compile caches by code object, and gives up on one that it has compiled eight times.
    method.__code__ = method.__code__.replace(co_name=name)
    return functools.update_wrapper(method, getattr(cls, name), updated=())


def _is_dense_float(x: object) -> bool:
    return (
        isinstance(x, Tensor)
        and x.dtype in _FLOATS
        and x.layout == torch.strided
        and not x.is_nested
    )


def _reduce(module: nn.Module, _protocol: int) -> tuple[Any, ...]:
    """For pickle and copy, since the subclass cannot be imported by name."""
    return new_fused, (original_class(type(module)),), module.__getstate__()


def new_fused(cls: type) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(_fused_class(cls))
