"""Code that a `forward` hands its module to: its own methods, helpers and attention processors.

That code is rewritten in the same way, and the call goes to the new version.
"""

import ast
import functools
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from ..formulas.reader import is_method
from .body import Body
from .callees import Prepare


class Delegate(NamedTuple):
    function: FunctionType
    position: int
    """Of the parameter that gets the module."""


def delegate_of(callee: Any, module: nn.Module, position: int | None) -> Delegate | None:
    """`position` is that of the module among the call's arguments, if it is there."""
    function: Any
    if isinstance(callee, MethodType) and callee.__self__ is module:
        function, position = callee.__func__, 0
    elif position is None or isinstance(callee, nn.Module | type):
        return None
    elif isinstance(callee, FunctionType):
        function = callee
    else:
        function, position = getattr(type(callee), "__call__", None), position + 1  # noqa: B004
    return Delegate(function, position) if isinstance(function, FunctionType) else None


@functools.cache
def redirection(original: FunctionType, rewritten: FunctionType) -> Prepare:
    def redirect(callee: Any, /, *args: Any, **keywords: Any) -> Any:
        if callee is original:
            return rewritten(*args, **keywords)
        if is_method(callee, original):
            return rewritten(callee.__self__, *args, **keywords)
        if type(callee).__call__ is original:
            return rewritten(callee, *args, **keywords)
        return callee(*args, **keywords)

    return redirect


def rewrite(body: Body) -> None:
    for node in body.flow.order:
        if isinstance(node, ast.Call) and (delegate := body.callee(node, "delegate")):
            body.replace(node, delegate.prepare, node.func, *node.args, keywords=node.keywords)
            branches = body.flow.branches_around(node)
            body.sites += (site._replace(branches=branches) for site in delegate.sites)
