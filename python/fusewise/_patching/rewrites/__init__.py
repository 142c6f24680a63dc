"""Fuses parts of a `forward` by local rewrites of its source.

A pattern replaces a few expressions by calls of helpers, in their places, so that the order of
evaluation stays. A helper checks its operands when it runs, and otherwise does what the expression
did. So a rewrite is right whatever the module's attributes become later.
"""

import ast
import contextlib
import functools
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..causal_loss import stock_loss
from ..source import Unsupported, definition_of, innermost, rebuilt
from . import (
    activations,
    delegates,
    functions,
    gates,
    loss,
    mlps,
    modulation,
    passing,
    projections,
    releases,
    residuals,
    unbinding,
)
from .body import Body, path_of
from .callees import Callee, Path, Site, callee_of, inner_functions, value_at
from .flow import Branch

# A node goes to the first pattern that wants it.
_PATTERNS = (
    mlps,
    gates,
    activations,
    modulation,
    residuals,
    functions,
    projections,
    unbinding,
    passing,
    delegates,
    releases,
)
_MOST_DELEGATES = 3


class Rewritten(NamedTuple):
    function: Any
    """None if nothing was rewritten."""
    code: str | None
    sites: tuple[Site, ...]


def rewrite(
    decorated: Any,
    module: nn.Module,
    position: int,
    keep_logits: bool,
    excluded: tuple[str, ...],
    depth: int = 0,
) -> Rewritten:
    """`position` is that of the parameter that gets the module."""
    function = innermost(decorated)
    definition = definition_of(function)
    if position >= function.__code__.co_argcount:
        raise Unsupported("its code has no parameter for the module")
    self_name = function.__code__.co_varnames[position]

    callees: dict[Path, Callee | None] = {}
    notes, inner_code, stock = [], [], None
    for path, handed_at in _names(definition, self_name).items():
        value = value_at(path, function, self_name, module)
        callee = callee_of(value, path, self_name, module)
        if callee and _is_excluded(callee, isinstance(value, MethodType), excluded):
            if callee.role == "activation":
                notes.append(Site("", f"its {callee.submodule} is excluded"))
            continue
        delegate = None if callee else delegates.delegate_of(value, module, handed_at)
        if delegate and depth < _MOST_DELEGATES:
            with contextlib.suppress(Unsupported):
                inner = rewrite(
                    delegate.function, module, delegate.position, True, excluded, depth + 1
                )
                if inner.function is not None:
                    redirect = delegates.redirection(delegate.function, inner.function)
                    callee = Callee("delegate", "", prepare=redirect, sites=inner.sites)
                    inner_code.append(str(inner.code))
        callees[path] = callee
    callees |= inner_functions(function, definition)
    if loss.LOSS in callees:
        try:
            stock = stock_loss(module)
        except Unsupported as error:
            notes.append(Site("", f"no cross_entropy, because {error}"))

    found = _rewrite(decorated, definition, self_name, tuple(callees.items()), stock, keep_logits)
    sites = [s for s in found.sites if all(_may_run(b, self_name, module) for b in s.branches)]
    if found.code is None or (found.sites and not sites):
        return Rewritten(None, None, (*sites, *notes))
    return Rewritten(found.function, "\n\n".join([found.code, *inner_code]), (*sites, *notes))


def _is_excluded(callee: Callee, is_method: bool, excluded: tuple[str, ...]) -> bool:
    """The formula of a submodule or a method may hold the work of submodules."""
    holds_one = any(is_method or name.startswith(f"{callee.submodule}.") for name in excluded)
    return callee.submodule in excluded or (callee.formula is not None and holds_one)


@functools.cache
def _names(definition: ast.FunctionDef, self_name: str) -> dict[Path, int | None]:
    """The dotted names that are called or multiplied, and where a call has the module."""
    names: dict[Path, int | None] = {}
    for node in ast.walk(definition):
        match node:
            case ast.Call(callee, args) if path := path_of(callee):
                places = (i for i, argument in enumerate(args) if path_of(argument) == (self_name,))
                names[path] = next(places, None)
            case ast.BinOp(left, ast.Mult(), right):
                paths = (path_of(factor) for factor in (left, right))
                names |= {path: None for path in paths if path and path[0] == self_name}
    return names


@functools.cache
def _rewrite(
    decorated: Any,
    definition: ast.FunctionDef,
    self_name: str,
    callees: tuple[tuple[Path, Callee | None], ...],
    stock: Any,
    keep_logits: bool,
) -> Rewritten:
    body = Body(definition, self_name, dict(callees))
    if stock is not None:
        loss.rewrite(body, stock, keep_logits)
    for pattern in _PATTERNS:
        pattern.rewrite(body)
    if (new := body.finish()) is None:
        return Rewritten(None, None, tuple(body.sites))
    return Rewritten(rebuilt(decorated, new, body.values), ast.unparse(new), tuple(body.sites))


def _may_run(branch: Branch, self_name: str, module: nn.Module) -> bool:
    """False if the module's options rule it out, such as `self.use_rope`."""
    if branch.test is None:
        return True
    for node in ast.walk(branch.test):
        match node:
            case ast.Attribute(_, "training") | ast.Call() | ast.NamedExpr():
                return True
    try:
        value = eval(compile(ast.Expression(branch.test), "<test>", "eval"), {self_name: module})
    except Exception:  # It needs more than the module.
        return True
    return isinstance(value, Tensor) or bool(value) == branch.when
