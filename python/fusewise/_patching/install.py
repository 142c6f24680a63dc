"""Gives one module methods that run its plans. Its class and the class's other instances stay.

A method on the instance would hold the module in a reference cycle, so that deleting a model frees
no memory. Ours are bound to a `Patched`, which holds it weakly. Each copy gets its own.
"""

import contextlib
import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._compat.modules import REPLICATE
from .._compat.tracing import as_constant
from .fp8_layers import Fp8
from .plans import State, plans_of
from .read.facts import STATE
from .read.source import Unsupported, innermost
from .rewrite import Settings

# accelerate wraps a module's forward on the instance, and keeps the bound method under this name.
WRAPPED_FORWARD = "_old_forward"


class Patched(State):
    def __init__(self, module: nn.Module, settings: Settings, names: Sequence[str]) -> None:
        super().__init__(settings)
        self.names, self.cls = tuple(names), type(module)
        # Whoever keeps only `module.forward` keeps the attributes, as a bound method would.
        self.attributes = vars(module)
        self.reference = weakref.ref(module)
        weakref.finalize(module, _forget, weakref.ref(self)).atexit = False
        self.heir: nn.Module | None = None
        methods = [getattr(self.cls, name) for name in names]
        self.planned = {id(method): _planned(method, settings) for method in methods}

    def module(self) -> Any:
        if (module := self.reference()) is not None:
            return module
        if self.heir is None:
            self.heir = object.__new__(self.cls)
            vars(self.heir).update(self.attributes)
            install(self.heir, self.settings, self.names)
        return self.heir

    def stored(self) -> tuple[Any, ...]:
        """What a copy needs."""
        return *self.settings, self.names, self.region is not None

    def __getattr__(self, name: str) -> Any:
        """For code that takes `forward.__self__` for the module."""
        return getattr(self.module(), name)

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        return state_of_copy, (self.module(), *self.stored())

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return state_of_copy(copy.deepcopy(self.module(), memo), *self.stored())


def _forget(patched: "weakref.ref[Patched]") -> None:
    """Breaks the cycle through the attributes of a module that has gone."""
    if (state := patched()) is not None:
        for name in _ours(state.attributes):
            del state.attributes[name]


def _ours(attributes: dict[str, Any]) -> list[str]:
    state = attributes.get(STATE)
    if not isinstance(state, Patched):
        return []
    bound = (n for n, v in attributes.items() if isinstance(v, MethodType) and v.__self__ is state)
    return [STATE, *bound]


def has_own_method(module: nn.Module, name: str) -> bool:
    """Whether someone else's method on the instance hides that of the class."""
    attributes = vars(module)
    stored = _place_of(name, attributes)
    is_stock = attributes.get(stored) == MethodType(getattr(type(module), name), module)
    return stored in attributes and not is_stock and stored not in _ours(attributes)


def _place_of(name: str, attributes: dict[str, Any]) -> str:
    return WRAPPED_FORWARD if name == "forward" and WRAPPED_FORWARD in attributes else name


def install(module: nn.Module, settings: Settings, names: Sequence[str] = ("forward",)) -> None:
    """For the methods with these names."""
    attributes, cls = vars(module), type(module)
    state = attributes[STATE] = Patched(module, settings, names)
    for name in names:
        method = getattr(cls, name)
        entry = _entry(name, method, _code_of(method), settings)
        attributes[_place_of(name, attributes)] = MethodType(entry, state)
    attributes["__reduce_ex__"] = MethodType(_reduce, state)
    attributes[REPLICATE] = MethodType(_replicate, state)
    with contextlib.suppress(Unsupported):
        state.as_block = plans_of(cls.forward, settings, as_block=True)


def allow_graphs(module: nn.Module) -> None:
    """For one that is installed."""
    # Most programs never need graphs.
    from .._graphs.generation.entry import methods_for
    from .regions import new_region

    attributes = vars(module)
    state = attributes[STATE]
    state.region = new_region(Patched)
    for name, method in methods_for(state.cls).items():
        attributes.setdefault(name, MethodType(method, state))


def uninstall(module: nn.Module) -> None:
    attributes = vars(module)
    for name in _ours(attributes):
        del attributes[name]
        if name == WRAPPED_FORWARD:
            attributes[name] = MethodType(type(module).forward, module)
    attributes.pop(STATE, None)


def leave(module: nn.Module, reason: str) -> None:
    """Keeps every plan of a parent from taking the module's work over."""
    uninstall(module)
    vars(module)[STATE] = reason


def _code_of(method: Any) -> CodeType | None:
    with contextlib.suppress(Unsupported):
        return innermost(method).__code__
    return None


def _planned(method: Any, settings: Settings) -> Callable[..., Any]:
    with contextlib.suppress(Unsupported):
        return plans_of(method, settings).call
    return method


@functools.cache
def _entry(name: str, method: Any, code: CodeType | None, settings: Settings) -> Any:
    inner, key, is_forward = code and innermost(method), id(method), name == "forward"

    @as_constant
    def has_same_code() -> bool:
        return inner is None or inner.__code__ is code

    def entry(owner: Any, /, *args: Any, **keywords: Any) -> Any:
        # A wrapper may have taken this function from its method, and may keep it past `unpatch`.
        module = owner.module() if type(owner) is Patched else owner
        state = getattr(module, STATE, None) if module is owner else owner
        # Not from this closure, where the Dynamo of torch 2.11 could not guard it.
        planned = state.planned.get(key) if type(state) is Patched else None
        current = getattr(type(module), name)
        if planned is None or current is not method or not has_same_code():
            planned = current if is_dynamo_compiling() else _planned(current, settings)
        if is_forward and type(state) is Patched and state.region and state.may_replay():
            return state.region.call(planned, module, args, keywords)
        return planned(module, *args, **keywords)

    # torch.compile caches by code object, and gives up on one that it has compiled eight times.
    entry.__code__ = entry.__code__.replace(co_name=name)
    functools.update_wrapper(entry, method, ("__module__", "__name__", "__qualname__", "__doc__"))
    with contextlib.suppress(NameError, ValueError):  # Python 3.14 evaluates annotations here.
        vars(entry)["__signature__"] = inspect.signature(method)
    return entry


# Copies and pickles. The plans are made anew, from the code that is installed then.


def _reduce(state: Patched, _protocol: int) -> tuple[Any, ...]:
    module = state.module()
    attributes, own = vars(module), set(_ours(vars(module))) - {WRAPPED_FORWARD}
    # `__getstate__` may be the user's, and may give this very dict.
    object.__setattr__(
        module, "__dict__", {name: value for name, value in attributes.items() if name not in own}
    )
    try:
        stored = module.__getstate__()
    finally:
        object.__setattr__(module, "__dict__", attributes)
    return new_patched, (type(module), *state.stored()), stored


def new_patched(cls: type, *stored: Any) -> Any:
    """Pickles name this function, and the next."""
    module: nn.Module = object.__new__(cls)
    _install_copy(module, *stored)
    return module


def state_of_copy(module: nn.Module, *stored: Any) -> Any:
    if STATE not in vars(module):
        _install_copy(module, *stored)
    return vars(module)[STATE]


def _install_copy(
    module: nn.Module,
    keep_logits: bool,
    inputs_may_change: bool,
    fp8: Fp8,
    names: Sequence[str],
    graphs: bool,
) -> None:
    install(module, Settings(keep_logits, inputs_may_change, fp8), names)
    if graphs:
        allow_graphs(module)


def _replicate(state: Patched) -> nn.Module:
    module = state.module()
    replica = getattr(type(module), REPLICATE)(module)
    uninstall(replica)
    install(replica, state.settings, [n for n in state.names if not has_own_method(replica, n)])
    vars(replica)[STATE].plans = state.plans
    return replica
