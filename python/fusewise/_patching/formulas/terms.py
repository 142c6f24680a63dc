"""What a function computes, as a tree, and how a pattern matches such a tree.

The arguments of a term are terms or Python constants. `(x * 2).mean(-1)` is

    Term("mean", (Term("mul", (Term("input", ("x",)), 2)), -1, False))
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..operands import is_number


class Term(NamedTuple):
    op: str
    args: tuple[Any, ...]


def term(op: str, *args: Any) -> Term:
    return Term(op, args)


def has_op(value: Any, *ops: str) -> bool:
    return isinstance(value, Term) and value.op in ops


def subterms(value: Any) -> Iterator[Term]:
    if isinstance(value, Term):
        yield value
        for argument in value.args:
            yield from subterms(argument)


_METADATA = ("dtype", "shape", "ndim", "device", "is_cuda")


def reads_values(value: Any, tensor: Term) -> bool:
    """Whether it needs more of the tensor than its shape and type."""
    if not isinstance(value, Term) or value == tensor:
        return isinstance(value, Term)
    looks_outside = value.op in ("is", "is not") or (
        value.op == "attr" and value.args[1] in _METADATA
    )
    if looks_outside and value.args[0] == tensor:
        return False
    return any(reads_values(argument, tensor) for argument in value.args)


def without_casts(value: Any) -> Any:
    """Casts to float32 and to another tensor's dtype change only the rounding."""
    while has_op(value, "to"):
        dtype = value.args[1]
        if dtype is not torch.float32 and not (has_op(dtype, "attr") and dtype.args[1] == "dtype"):
            break
        value = value.args[0]
    return value


class Match(NamedTuple):
    variables: dict[str, Any]
    conditions: tuple[Term, ...] = ()
    """What must hold in a call, where the pattern has a constant and the code has an option."""


def matches(pattern: Any, value: Any, so_far: Match) -> Iterator[Match]:
    """Casts are ignored, and so is the order of factors and of addends."""
    value = without_casts(value)
    if not isinstance(pattern, Term):
        if isinstance(value, Term):
            if value.op in ("input", "attr", "global"):
                condition = term("call", equals, value, pattern)
                yield so_far._replace(conditions=(*so_far.conditions, condition))
        elif equals(value, pattern):
            yield so_far
    elif pattern.op == "variable":
        if so_far.variables.get(pattern.args[0], value) == value:
            yield so_far._replace(variables=so_far.variables | {pattern.args[0]: value})
    elif has_op(value, pattern.op):
        if pattern.op in ("mul", "add"):
            parts, found = _chain(pattern, pattern.op), _chain(value, pattern.op)
            if len(parts) == len(found):
                for order in itertools.permutations(found):
                    yield from _each_matches(parts, order, so_far)
        elif len(pattern.args) == len(value.args):
            yield from _each_matches(pattern.args, value.args, so_far)


def equals(value: Any, constant: Any) -> bool:
    if is_number(value) and is_number(constant):
        # Code spells √(2/π) with ten digits or more.
        return value == constant or math.isclose(value, constant, rel_tol=1e-10)
    return type(value) is type(constant) and value == constant


def _each_matches(
    patterns: tuple[Any, ...], values: tuple[Any, ...], so_far: Match
) -> Iterator[Match]:
    if not patterns:
        yield so_far
        return
    for match in matches(patterns[0], values[0], so_far):
        yield from _each_matches(patterns[1:], values[1:], match)


def _chain(value: Any, op: str) -> tuple[Any, ...]:
    """The operands of `a * b * c`, however it is bracketed."""
    value = without_casts(value)
    if not has_op(value, op):
        return (value,)
    return tuple(operand for side in value.args for operand in _chain(side, op))


def alternatives(pattern: Any) -> list[Any]:
    """In a pattern, `a | b` is either."""
    if not isinstance(pattern, Term):
        return [pattern]
    choices = [alternatives(argument) for argument in pattern.args]
    if pattern.op == "either":
        return [choice for side in choices for choice in side]
    return [Term(pattern.op, args) for args in itertools.product(*choices)]
