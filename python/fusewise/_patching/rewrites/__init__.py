"""Fuses parts of a `forward` by local rewrites of its source.

A pattern replaces a few expressions by calls of helpers, in their places, so that the order of
evaluation stays. A helper checks its operands when it runs, and otherwise does what the expression
did. So a rewrite is right whatever the module's attributes become later.
"""

import ast
import functools
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..causal_loss import stock_loss
from ..source import Unsupported, definition_of, innermost, rebuilt
from . import functions, gates, loss, projections, residuals
from .body import Body, Site, path_of
from .callees import Callee, callee_at
from .flow import Branch

Path = tuple[str, ...]


class Rewritten(NamedTuple):
    function: FunctionType | None
    code: str | None
    sites: tuple[Site, ...]


def rewrite(
    forward: Any, module: nn.Module, keep_logits: bool, excluded: tuple[str, ...]
) -> Rewritten:
    function = innermost(forward)
    definition = definition_of(function)
    if not definition.args.args + definition.args.posonlyargs:
        raise Unsupported("its forward has no self")
    paths, notes = _called(definition), []
    callees = {path: callee_at(path, function, module) for path in paths}
    for path, callee in callees.items():
        if callee and callee.submodule in excluded:
            callees[path] = None
            if callee.role == "activation":
                notes.append(Site("", f"its {callee.submodule} is excluded"))
    stock = None
    if loss.LOSS in paths:
        try:
            stock = stock_loss(module)
        except Unsupported as error:
            notes.append(Site("", f"no cross_entropy, because {error}"))
    found = _rewrite(forward, definition, tuple(callees.items()), stock, keep_logits)
    sites = [site for site in found.sites if all(_may_run(b, module) for b in site.branches)]
    if not any(site.op for site in sites) and found.sites:
        found = Rewritten(None, None, ())
    return found._replace(sites=(*sites, *notes))


def _may_run(branch: Branch, module: nn.Module) -> bool:
    """False if the module's options rule it out, such as `self.use_rope`."""
    if branch.test is None:
        return True
    for node in ast.walk(branch.test):
        match node:
            case ast.Attribute(_, "training") | ast.Call() | ast.NamedExpr():
                return True
    try:
        value = eval(compile(ast.Expression(branch.test), "<test>", "eval"), {"self": module})
    except Exception:  # It needs more than the module.
        return True
    return isinstance(value, Tensor) or bool(value) == branch.when


@functools.cache
def _called(definition: ast.FunctionDef) -> tuple[Path, ...]:
    paths = (path_of(node.func) for node in ast.walk(definition) if isinstance(node, ast.Call))
    return tuple(dict.fromkeys(path for path in paths if path))


@functools.cache
def _rewrite(
    forward: Any,
    definition: ast.FunctionDef,
    callees: tuple[tuple[Path, Callee | None], ...],
    stock: Any,
    keep_logits: bool,
) -> Rewritten:
    body = Body(definition, dict(callees))
    # A node goes to the first pattern that wants it.
    if stock is not None:
        loss.rewrite(body, stock, keep_logits)
    for pattern in (gates, residuals, functions, projections):
        pattern.rewrite(body)
    if (new := body.finish()) is None:
        return Rewritten(None, None, tuple(body.sites))
    return Rewritten(rebuilt(forward, new, body.values), ast.unparse(new), tuple(body.sites))
