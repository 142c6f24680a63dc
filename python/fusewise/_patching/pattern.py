"""Patterns, and how one matches a term.

A pattern is a Python expression. Names in capitals are variables, `a | b` is either, and
`(NAME := a)` names what `a` matches. The order and the brackets of factors and addends are free.
"""

import ast
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .read import vocabulary
from .read.dtypes import is_borrowed_dtype
from .read.terms import OPERATORS, Term, attribute, has_op, is_number, key_of, present, term

_OPERATORS = {node: operator.op for node, operator in OPERATORS.items()} | {ast.BitOr: "either"}
# These variables keep a cast that narrows, since it belongs to the step before.
DATA = ("X", "GATE", "UP", "LOGITS", "ADDEND")


@functools.cache
def parse(text: str, helpers: tuple[Callable[..., Any], ...] = ()) -> Any:
    """`helpers` are the fused ops that the text calls by name."""
    by_name = {helper.__name__: helper for helper in helpers}

    def read(node: Any) -> Any:
        match node:
            case None | ast.Constant():
                return node and node.value
            case ast.UnaryOp(ast.USub(), ast.Constant(value)) if is_number(value):
                return -value  # type: ignore[operator]
            case ast.Name(name):
                return term("variable", name)
            case ast.NamedExpr(ast.Name(name), value):
                return term("named", name, read(value))
            case ast.UnaryOp(op, operand):
                return term(_OPERATORS[type(op)], read(operand))
            case ast.BinOp(left, op, right):
                return term(_OPERATORS[type(op)], read(left), read(right))
            case ast.Tuple(items):
                return term("tuple", *map(read, items))
            case ast.Starred(items):
                return term("star", read(items))
            case ast.Slice(start, stop, step):
                return term(slice, read(start), read(stop), read(step))
            case ast.Subscript(container, index):
                return term("getitem", read(container), read(index))
            case ast.Attribute(owner, name):
                return attribute(read(owner), name)
            case ast.Call(ast.Name("cast"), args):
                return term("to", *map(read, args))
            case ast.Call(ast.Name("drop_path"), args):
                return term("drop_path", *map(read, args))
            case ast.Call(ast.Name(name), args):
                return term(by_name[name], *map(read, args))
            case ast.Call(ast.Attribute(ast.Subscript(x, index), "assigned"), [value]):
                return term("assigned", read(x), read(index), read(value))  # After `x[i] = value`.
            case ast.Call(ast.Attribute(owner, name), args, keywords):
                is_function = isinstance(owner, ast.Name) and owner.id in ("torch", "F")
                given = [*map(read, args if is_function else [owner, *args])]
                named = {str(keyword.arg): read(keyword.value) for keyword in keywords}
                return vocabulary.torch_call(name, given, named)
        raise SyntaxError(f"a pattern cannot hold {ast.unparse(node)}")

    return read(ast.parse(text, mode="eval").body)


class Match(NamedTuple):
    variables: dict[str, Any]
    inner: tuple[Term, ...] = ()
    """The terms that the pattern spells out, and the casts between them."""
    options: tuple[Term, ...] = ()
    """Those that now equal a constant of the pattern."""

    def covering(self, *terms: Term) -> "Match":
        return self._replace(inner=(*self.inner, *terms)) if terms else self


class Matcher(NamedTuple):
    through_casts: bool
    """Whether to ignore the casts that change only the rounding."""
    opaque: frozenset[Term] = frozenset()
    """Terms that only a variable may match."""

    def matches(self, pattern: Any, value: Any, so_far: Match) -> Iterator[Match]:
        if not isinstance(pattern, Term):
            if _equals(present(value), pattern):
                is_option = isinstance(value, Term)
                yield so_far._replace(options=(*so_far.options, value)) if is_option else so_far
        elif pattern.op == "variable":
            yield from self._bound(pattern.args[0], value, so_far)
        elif pattern.op == "either":
            for side in pattern.args:
                yield from self.matches(side, value, so_far)
        elif pattern.op == "named":
            name, inside = pattern.args
            for match in self.matches(inside, value, so_far):
                yield match._replace(variables=match.variables | {name: value})
        else:
            value, casts = self._without_casts(value)
            ops = ("tuple", "list") if pattern.op == "tuple" else (pattern.op,)
            if has_op(value, *ops) and value not in self.opaque:
                yield from self._arguments_match(pattern, value, so_far.covering(*casts))

    def _arguments_match(self, pattern: Term, value: Term, so_far: Match) -> Iterator[Match]:
        if pattern.op not in ("mul", "add"):
            if len(pattern.args) == len(value.args):
                yield from self._each_matches(pattern.args, value.args, so_far.covering(value))
            return
        for parts in _chains(pattern, pattern.op):
            for operands, inner in self._cuts(value, pattern.op, len(parts)):
                for order in itertools.permutations(operands):
                    yield from self._each_matches(parts, order, so_far.covering(*inner))

    def _each_matches(self, patterns: Any, values: Any, so_far: Match) -> Iterator[Match]:
        if not patterns:
            yield so_far
            return
        for match in self.matches(patterns[0], values[0], so_far):
            yield from self._each_matches(patterns[1:], values[1:], match)

    def _bound(self, name: str, value: Any, so_far: Match) -> Iterator[Match]:
        if name not in so_far.variables:
            value, casts = self._without_casts(value, only_widening=name in DATA)
            yield so_far._replace(variables=so_far.variables | {name: value}).covering(*casts)
            return
        bound = so_far.variables[name]
        (own, own_casts), (value, casts) = map(self._without_casts, (bound, value))
        if key_of(own) == key_of(value):
            yield so_far.covering(*(cast for cast in casts if cast not in own_casts))

    def _cuts(self, value: Any, op: str, count: int) -> Iterator[tuple[list[Any], list[Term]]]:
        """The ways to see a value as `count` factors or addends, with the steps that join them."""
        if count == 1:
            yield [value], []
            return
        value, casts = self._without_casts(value)
        if has_op(value, op) and value not in self.opaque:
            for on_left in range(1, count):
                for left, joins in self._cuts(value.args[0], op, on_left):
                    for right, more in self._cuts(value.args[1], op, count - on_left):
                        yield left + right, [*casts, value, *joins, *more]

    def _without_casts(self, value: Any, only_widening: bool = False) -> tuple[Any, list[Term]]:
        casts = []
        while self.through_casts and has_op(value, "to") and value not in self.opaque:
            dtype = value.args[1]
            if dtype is not torch.float32 and (only_widening or not is_borrowed_dtype(dtype)):
                break
            casts.append(value)
            value = value.args[0]
        return value, casts


@functools.cache
def _chains(pattern: Any, op: str) -> list[tuple[Any, ...]]:
    """The operands of `a * b * c`, for each choice among alternatives that are products too."""
    if has_op(pattern, op):
        left, right = (_chains(side, op) for side in pattern.args)
        return [a + b for a in left for b in right]
    if has_op(pattern, "either"):
        chains = [chain for side in pattern.args for chain in _chains(side, op)]
        if any(len(chain) > 1 for chain in chains):
            return chains
    return [(pattern,)]


def _equals(value: Any, constant: Any) -> bool:
    if is_number(value) and is_number(constant):
        # Code spells √(2/π) with ten digits or more.
        return value == constant or math.isclose(value, constant, rel_tol=1e-10)
    return type(value) is type(constant) and value == constant
