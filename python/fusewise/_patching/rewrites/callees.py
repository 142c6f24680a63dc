"""What the things are that a `forward` calls, in the module at hand."""

import ast
import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ..._compat import parameters_of
from ..._submodules import has_hooks, is_stock_linear, runs
from ..formulas import Formula, Kind, formula_of_function, formula_of_method, neighbours
from ..formulas.neighbours import Projected
from ..formulas.reader import is_method
from ..probe import probe
from ..source import Unsupported
from ..subclass import original_class
from .flow import Branch

Role = Kind | Literal["dropout", "tensor", "delegate", "absent", "other"]
# Takes the callee and its arguments. None means that the callee must be called after all.
Prepare = Callable[..., Any]
Path = tuple[str, ...]


class Site(NamedTuple):
    """One fusion in one function, for the report."""

    op: str
    obstacle: str | None = None
    absorbed: tuple[str, ...] = ()
    branches: tuple[Branch, ...] = ()


class Callee(NamedTuple):
    role: Role
    name: str
    """Of its op, or else of its class."""
    submodule: str | None = None
    obstacle: str | None = None
    """Why an op cannot stand in for it at present. Rewritten code asks again in each call."""
    formula: Formula | None = None
    prepare: Prepare | None = None
    has_bias: bool = False
    is_weightless: bool = False
    """Set for an unknown submodule that has no weights, such as a stochastic depth."""
    sites: tuple[Site, ...] = ()
    """Those inside a delegate: a function that is handed the module, and is rewritten too."""

    @property
    def may_return_input(self) -> bool:
        return self.is_weightless or self.role in ("dropout", "activation")


def value_at(path: Path, function: FunctionType, self_name: str, module: nn.Module) -> Any:
    """What a dotted name in the function, such as `self.norm` or `F.silu`, stands for now."""
    code = function.__code__
    if path[0] == self_name:
        value: Any = module
    elif path[0] in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        return None
    else:
        value = function.__globals__.get(path[0])
    for name in path[1:]:
        is_property = isinstance(inspect.getattr_static(value, name, None), property)
        if is_property or not isinstance(value, nn.Module | ModuleType):
            return None
        # The name may be deprecated, and stand in a branch that never runs.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            value = getattr(value, name, None)
    return value


def callee_of(value: Any, path: Path, self_name: str, module: nn.Module) -> Callee | None:
    if len(path) == 2 and path[0] == self_name and value is None:
        return Callee("absent", "")
    if isinstance(value, Tensor):
        return Callee("tensor", "")
    if isinstance(value, nn.Module) and path[0] == self_name:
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


@functools.cache
def inner_functions(function: FunctionType, definition: ast.FunctionDef) -> dict[Path, Callee]:
    """Those that it defines once, with nothing from its own variables or defaults."""
    inner = [n for n in ast.walk(definition) if isinstance(n, ast.FunctionDef)][1:]
    bound = [
        getattr(node, "name", None) or getattr(node, "arg", None) for node in ast.walk(definition)
    ]
    bound += [
        n.id
        for n in ast.walk(definition)
        if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)
    ]
    codes = {c.co_name: c for c in function.__code__.co_consts if isinstance(c, CodeType)}
    found: dict[Path, Callee] = {}
    for node in inner:
        code = codes.get(node.name)
        is_fixed = not (node.decorator_list or node.args.defaults or node.args.kwonlyargs)
        if code and is_fixed and not code.co_freevars and bound.count(node.name) == 1:
            formula = formula_of_function(FunctionType(code, function.__globals__))
            if formula and (callee := _known(formula, _of_inner_function(formula))):
                found[node.name,] = callee
    return found


def _function_of_hub_layer(layer: nn.Module) -> Any:
    """Where the package `kernels` is installed, transformers' functions are wrapped in modules."""
    forward = type(layer).forward
    is_wrapper = forward.__module__.startswith("kernels.")
    return inspect.getclosurevars(forward).nonlocals.get("func") if is_wrapper else None


def _known(formula: Formula, prepare: Prepare) -> Callee | None:
    if formula.kind in neighbours.KINDS:
        return None
    return Callee(formula.kind, formula.name, formula=formula, prepare=prepare)


def _submodule(module: nn.Module, name: str) -> Callee:
    cls: Any = type(module)
    if not vars(module):  # It is being copied too, and has no state yet.
        return Callee("other", cls.__name__, name, is_weightless=True)

    # Only where it matters: once `has_hooks` has found one, each of its calls takes longer.
    def hooks() -> str | None:
        return f"its {name} has hooks" if has_hooks(module) else None

    has_bias = parameters_of(module).get("bias") is not None
    if hasattr(module, "in_features"):
        wrapped = None if is_stock_linear(module) else f"its {name} is wrapped or quantised"
        obstacle = hooks() or wrapped
        return Callee("projection", cls.__name__, name, obstacle, None, projected, has_bias)
    if cls in (nn.Dropout, nn.Identity):
        return Callee("dropout", cls.__name__, name, hooks())
    with contextlib.suppress(Unsupported):
        if not is_parametrized(module) and (formula := formula_of_method(module)):
            op, _ = probe(module, formula)
            prepare = _of_module(cls, cls.forward, formula)
            return Callee(formula.kind, op, name, hooks(), formula, prepare, has_bias)
    is_weightless = not _has_weights(module)
    return Callee("other", original_class(cls).__name__, name, is_weightless=is_weightless)


def _has_weights(module: nn.Module) -> bool:
    """`module.parameters()` would fail on a part that is still being copied."""
    return bool(vars(module)) and (
        any(parameter is not None for parameter in parameters_of(module).values())
        or any(map(_has_weights, module.children()))
    )


def projected(linear: Any, x: Tensor) -> Projected | None:
    if not is_stock_linear(linear):
        return None
    parameters = parameters_of(linear)
    weight, bias = parameters["weight"], parameters["bias"]
    return Projected(x, weight, bias) if bias is None or bias.shape == weight.shape[:1] else None


def _of_inner_function(formula: Formula) -> Prepare:
    inner = formula.prepare

    def prepare(_: Any, /, *args: Any, **keywords: Any) -> Any:
        return inner(*args, **keywords)

    return prepare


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
