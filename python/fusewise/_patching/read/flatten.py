"""Gives each nested call a statement of its own, so that a stretch can begin or end there.

x = x + self.attn(self.norm(x))   →   _t = self.norm(x)
                                      _t1 = self.attn(_t)
                                      _t = None
                                      x = x + _t1
                                      _t1 = None
"""

import ast
import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .flow import root_of

# A call of such a method is about its receiver, which a later call might replace.
_METHODS_OF_VALUES = {*dir(Tensor), *dir(list), *dir(dict), *dir(set)} - {"norm"}


def flattened(statements: Sequence[ast.stmt], fresh: Callable[[str], str]) -> list[ast.stmt]:
    """`fresh` makes a name that the function does not have."""
    flat: list[ast.stmt] = []
    for original in statements:
        statement: Any = copy.copy(original)
        if isinstance(statement, ast.If | ast.For | ast.While | ast.With | ast.Try):
            for block in {"body", "orelse"} & set(statement._fields):
                setattr(statement, block, flattened(getattr(statement, block), fresh))
        elif _is_simple(statement):
            lifter = _Lifter(flat, fresh)
            statement.value, used = lifter.lift_operands(statement.value)
            flat += [statement, *([] if isinstance(statement, ast.Return) else _clear(used))]
            continue
        flat.append(statement)
    return flat


def _is_simple(statement: ast.stmt) -> bool:
    """Whether its value is the first thing that it evaluates, variables aside."""
    match statement:
        case ast.AugAssign(target):
            is_simple = isinstance(target, ast.Name)
        case ast.Assign() | ast.AnnAssign() | ast.Return() | ast.Expr():
            is_simple = statement.value is not None
        case _:
            return False
    return is_simple and not any(isinstance(node, ast.NamedExpr) for node in ast.walk(statement))


def _clear(temporaries: list[ast.Name]) -> list[ast.stmt]:
    targets: list[ast.expr] = [ast.Name(name.id, ast.Store()) for name in temporaries]
    return [_located(ast.Assign(targets, ast.Constant(None)), temporaries[-1])] if targets else []


def _located(node: Any, like: ast.AST) -> Any:
    return ast.fix_missing_locations(ast.copy_location(node, like))


def _has_call(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Call) for part in ast.walk(node))


class _Lifter:
    def __init__(self, statements: list[ast.stmt], fresh: Callable[[str], str]) -> None:
        self._statements, self._fresh = statements, fresh

    def lift_operands(self, original: ast.expr) -> tuple[ast.expr, list[ast.Name]]:
        """The expression with variables for its operands, up to the last one that has a call."""
        node = copy.copy(original)
        places = _places_of_operands(node)
        last = max((i for i, (get, _) in enumerate(places) if _has_call(get)), default=-1)
        match node:  # A field of an output cannot be read, but the module that takes it can.
            case ast.Call(callee, [ast.Attribute(ast.Name(owner))], []) if owner != root_of(callee):
                last = len(places) - 1 if root_of(callee) == "self" else last
        used = []
        for operand, put in places[: last + 1]:
            if not isinstance(operand, ast.Name | ast.Constant):
                value, inner = self.lift_operands(operand)
                name = _located(ast.Name(self._fresh("_t"), ast.Load()), operand)
                assignment = ast.Assign([ast.Name(name.id, ast.Store())], value)
                self._statements += [_located(assignment, operand), *_clear(inner)]
                put(name)
                used.append(name)
        return node, used


def _places_of_operands(node: Any) -> list[tuple[ast.expr, Callable[[ast.expr], None]]]:
    """In the order of evaluation, each with a function that replaces it in this shallow copy."""

    def field(holder: Any, name: str) -> Any:
        return getattr(holder, name), lambda new: setattr(holder, name, new)

    def items(name: str) -> list[Any]:
        setattr(node, name, parts := [copy.copy(part) for part in getattr(node, name)])
        return [
            field(part, "value")
            if isinstance(part, ast.keyword | ast.Starred)
            else (part, lambda new, index=index: parts.__setitem__(index, new))
            for index, part in enumerate(parts)
        ]

    match node:
        case ast.BinOp():
            return [field(node, "left"), field(node, "right")]
        case ast.UnaryOp():
            return [field(node, "operand")]
        case ast.Attribute() | ast.Subscript():
            return [field(node, "value")]
        case ast.Tuple() | ast.List():
            return items("elts")
        case ast.Call(ast.Attribute(ast.Call(ast.Name("super")))):
            return [*items("args"), *items("keywords")]
        case ast.Call(ast.Attribute(receiver, name) as method):
            if not _is_path(receiver) or (
                name in _METHODS_OF_VALUES and root_of(receiver) == "self"
            ):
                node.func = copy.copy(method)
                return [field(node.func, "value"), *items("args"), *items("keywords")]
            return [*items("args"), *items("keywords")]
        case ast.Call(callee) if _is_path(callee):
            return [*items("args"), *items("keywords")]
    return []


def _is_path(node: ast.expr) -> bool:
    """Such as `self.layers[0].norm`, which is looked up only when its arguments are there."""
    return root_of(node) is not None and not _has_call(node)
