"""What the things are that a `forward` calls, in the module at hand."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

from torch import nn

from ..._submodules import has_hooks, is_stock_linear
from ..formulas import Formula, Kind, formula_of_function, formula_of_method
from ..formulas.reader import is_method, runs
from ..probe import probe
from ..source import Unsupported
from ..subclass import original_class

Role = Kind | Literal["projection", "dropout", "other"]
# Takes the callee and its arguments. None means that the callee must be called after all.
Prepare = Callable[..., Any]


class Callee(NamedTuple):
    role: Role
    name: str
    """Of its op, or else of its class."""
    submodule: str | None = None
    obstacle: str | None = None
    """Why an op cannot stand in for it at present. Rewritten code asks again in each call."""
    formula: Formula | None = None
    prepare: Prepare | None = None


def callee_at(path: tuple[str, ...], function: FunctionType, module: nn.Module) -> Callee | None:
    """`path` is a dotted name in the function, such as `self.norm` or `F.silu`."""
    is_own = path[0] == function.__code__.co_varnames[0]
    value = module if is_own else function.__globals__.get(path[0])
    for name in path[1:]:
        is_property = isinstance(inspect.getattr_static(value, name, None), property)
        if is_property or not isinstance(value, nn.Module | ModuleType):
            return None
        value = getattr(value, name, None)
    if isinstance(value, nn.Module) and is_own:
        return _submodule(value, ".".join(path[1:])) if path[1:] else None
    if isinstance(value, nn.Module):
        formula = formula_of_function(_function_of_hub_layer(value))
        return _known(formula, _of_hub_layer(value, formula)) if formula else None
    if isinstance(value, MethodType):
        is_its = value.__self__ is module and value.__name__ == path[-1] != "forward"
        formula = formula_of_method(module, path[-1]) if is_its else None
        return _known(formula, _of_method(value.__func__, formula)) if formula else None
    formula = formula_of_function(value)
    return _known(formula, _of_function(value, formula)) if formula else None


def _function_of_hub_layer(layer: nn.Module) -> Any:
    """Where the package `kernels` is installed, transformers' functions are wrapped in modules."""
    forward = type(layer).forward
    is_wrapper = forward.__module__.startswith("kernels.")
    return inspect.getclosurevars(forward).nonlocals.get("func") if is_wrapper else None


def _known(formula: Formula, prepare: Prepare) -> Callee:
    return Callee(formula.kind, formula.name, formula=formula, prepare=prepare)


def _submodule(module: nn.Module, name: str) -> Callee:
    cls: Any = type(module)
    hooks = f"its {name} has hooks" if has_hooks(module) else None
    if hasattr(module, "in_features"):
        wrapped = None if is_stock_linear(module) else f"its {name} is wrapped or quantised"
        return Callee("projection", cls.__name__, name, hooks or wrapped)
    if cls in (nn.Dropout, nn.Identity):
        return Callee("dropout", cls.__name__, name, hooks)
    try:
        if formula := formula_of_method(module):
            op, _ = probe(module, formula)
            return Callee(
                formula.kind, op, name, hooks, formula, _of_module(cls, cls.forward, formula)
            )
    except Unsupported:
        pass
    return Callee("other", original_class(cls).__name__, name)


@functools.cache
def _of_module(cls: type[nn.Module], forward: Any, formula: Formula) -> Prepare:
    inner = formula.prepare

    def prepare(module: Any, /, *args: Any, **keywords: Any) -> Any:
        return inner(module, *args, **keywords) if runs(module, cls, forward) else None

    return prepare


@functools.cache
def _of_method(function: Any, formula: Formula) -> Prepare:
    inner = formula.prepare

    def prepare(method: Any, /, *args: Any, **keywords: Any) -> Any:
        return inner(method.__self__, *args, **keywords) if is_method(method, function) else None

    return prepare


@functools.cache
def _of_function(known: Any, formula: Formula) -> Prepare:
    inner = formula.prepare

    def prepare(function: Any, /, *args: Any, **keywords: Any) -> Any:
        return inner(*args, **keywords) if function is known else None

    return prepare


@functools.cache
def _of_hub_layer(known: nn.Module, formula: Formula) -> Prepare:
    inner = formula.prepare

    def prepare(layer: Any, /, *args: Any, **keywords: Any) -> Any:
        return inner(*args, **keywords) if layer is known and not has_hooks(layer) else None

    return prepare
