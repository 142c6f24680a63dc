"""Gives each nested call a statement of its own, so that a stretch can begin or end there.

x = x + self.attn(self.norm(x))   →   _t = self.norm(x)
                                      _t1 = self.attn(_t)
                                      _t = None
                                      x = x + _t1
                                      _t1 = None
"""

import ast
import copy
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .flow import root_of

# A call of such a method is about its receiver, which a later call might replace.
_METHODS_OF_VALUES = {*dir(Tensor), *dir(list), *dir(dict), *dir(set)} - {"norm"}

# An operand, and a function that replaces it.
Place = tuple[ast.expr, Callable[[ast.expr], None]]


@dataclass
class Flattener:
    fresh: Callable[[str], str]
    """Makes a name that the function does not have."""
    module: str
    """The parameter that gets the module."""
    variables: Collection[str]
    may_catch: Callable[[ast.stmt], bool]
    """Such a statement is left, since an error would skip the clearing of a temporary."""

    def flattened(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        flat: list[ast.stmt] = []
        for original in statements:
            statement: Any = copy.copy(original)
            if _is_simple(statement):
                statement.value, used = self._lift_operands(statement.value, flat)
                flat += [statement, *([] if isinstance(statement, ast.Return) else _clear(used))]
                continue
            has_blocks = isinstance(statement, ast.If | ast.For | ast.While | ast.With | ast.Try)
            if has_blocks and not self.may_catch(statement):
                for block in {"body", "orelse"} & set(statement._fields):
                    setattr(statement, block, self.flattened(getattr(statement, block)))
            flat.append(statement)
        return flat

    def _lift_operands(
        self, original: ast.expr, flat: list[ast.stmt]
    ) -> tuple[ast.expr, list[ast.Name]]:
        """The expression with variables for its operands, up to the last one that has a call."""
        node = copy.copy(original)
        places = self._places_of_operands(node)
        last = max((i for i, (get, _) in enumerate(places) if _has_call(get)), default=-1)
        match node:  # A field of an output cannot be read, but the module that takes it can.
            case ast.Call(callee, [ast.Attribute(ast.Name(owner))], []) if owner != root_of(callee):
                last = len(places) - 1 if root_of(callee) == self.module else last
        used = []
        for operand, put in places[: last + 1]:
            if not (isinstance(operand, ast.Constant) or self._is_variable(operand)):
                value, inner = self._lift_operands(operand, flat)
                name = _located(ast.Name(self.fresh("_t"), ast.Load()), operand)
                assignment = ast.Assign([ast.Name(name.id, ast.Store())], value)
                flat += [_located(assignment, operand), *_clear(inner)]
                put(name)
                used.append(name)
        return node, used

    def _is_variable(self, node: ast.expr) -> bool:
        """No call can change one, as it can a global."""
        return isinstance(node, ast.Name) and node.id in self.variables

    def _places_of_operands(self, node: Any) -> list[Place]:
        """In the order of evaluation. They are replaced in this shallow copy."""
        match node:
            case ast.BinOp():
                return [_field(node, "left"), _field(node, "right")]
            case ast.UnaryOp():
                return [_field(node, "operand")]
            case ast.Attribute() | ast.Subscript():
                return [_field(node, "value")]
            case ast.Tuple() | ast.List():
                return _items(node, "elts")
            case ast.Call(ast.Attribute(ast.Call(ast.Name("super")))):
                return _items(node, "args", "keywords")
            case ast.Call(ast.Attribute(receiver, name) as method):
                is_value = name in _METHODS_OF_VALUES and root_of(receiver) == self.module
                if is_value or not self._is_path(receiver):
                    node.func = copy.copy(method)
                    return [_field(node.func, "value"), *_items(node, "args", "keywords")]
                return _items(node, "args", "keywords")
            case ast.Call(callee) if self._is_path(callee):
                return _items(node, "args", "keywords")
        return []

    def _is_path(self, node: ast.expr) -> bool:
        """Such as `self.layers[0].norm`, which is looked up only when its arguments are there."""
        if isinstance(node, ast.Name):
            return True
        indices = (part.slice for part in ast.walk(node) if isinstance(part, ast.Subscript))
        if any(isinstance(part, ast.Attribute) for index in indices for part in ast.walk(index)):
            return False
        root = root_of(node)
        is_fixed = root == self.module or (root is not None and root not in self.variables)
        return is_fixed and not _has_call(node)


def _field(holder: Any, name: str) -> Place:
    return getattr(holder, name), lambda new: setattr(holder, name, new)


def _items(node: Any, *fields: str) -> list[Place]:
    """Up to the first `*` or `**`, whose unpacking no later call may pass."""
    places: list[Place] = []
    for field in fields:
        setattr(node, field, parts := [copy.copy(part) for part in getattr(node, field)])
        for index, part in enumerate(parts):
            if isinstance(part, ast.keyword | ast.Starred):
                places.append(_field(part, "value"))
                if getattr(part, "arg", None) is None:
                    return places
            else:
                places.append((part, functools.partial(parts.__setitem__, index)))
    return places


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
