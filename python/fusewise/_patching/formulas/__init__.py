"""Recognises a function or a method that, as a whole, computes what one of our ops does.

formula = formula_of_method(norm)
call = formula.prepare(norm, x)  # Checks the operands, and reads eps and the weight.
y = norm(x) if call is None else call.run()
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from ..subclass import original_class
from . import activations, neighbours, norms, rotary, routers, vocabulary
from .codegen import function_of
from .dtypes import casts_are_to_floats
from .pattern import Found, Kind, Pattern, Prepared, prepare
from .reader import SELF, Path, paths_of
from .terms import Term, has_op, reads_values, subterms, term

__all__ = ["Formula", "Kind", "Prepared", "formula_of_function", "formula_of_method"]

_PATTERNS = (*activations.PATTERNS, *norms.PATTERNS, *rotary.PATTERNS, *neighbours.PATTERNS)
# What a function of torch takes beyond the vocabulary, such as `out`.
_MORE = ("more_arguments", "more_keywords")


@dataclass(frozen=True, eq=False)
class Formula:
    kind: Kind
    name: str
    """Of the op, in the first branch that has one."""
    parameters: tuple[str, ...]
    data: frozenset[str]
    """The parameters that are the op's data. `prepare` never reads their values."""
    has_every_branch: bool
    inspects_data: bool
    """Whether a branch or an option depends on the data's shape, dtype or the like."""
    prepare: Callable[..., Any]
    """Takes the function's arguments, and gives a `Prepared`, or None to refuse them."""


class Results(NamedTuple):
    """A tuple of results. `order` picks them from those of the calls, followed by `others`."""

    calls: tuple[Prepared, ...]
    others: tuple[Any, ...]
    order: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.calls[0].name

    def run(self) -> tuple[Any, ...]:
        values: list[Any] = []
        for call in self.calls:
            result = call.run()
            values += result if isinstance(result, tuple) else (result,)
        values += self.others
        return tuple([values[position] for position in self.order])


def _results(calls: tuple[Any, ...], others: Any, order: tuple[int, ...]) -> Results | None:
    return None if any(call is None for call in calls) else Results(calls, others, order)


class _Case(NamedTuple):
    pattern: Pattern
    data: tuple[Term, ...]
    conditions: tuple[Term, ...]
    replacement: Term
    options: tuple[Any, ...] = ()


def _case(pattern: Pattern, found: Found) -> _Case:
    conditions = (*found.conditions, *casts_are_to_floats(found.value, found.data))
    replacement = pattern.replacement(found)
    return _Case(pattern, tuple(found.data), conditions, replacement, tuple(found.options))


def _cases_of_value(value: Any, patterns: tuple[Pattern, ...] = _PATTERNS) -> list[_Case]:
    """Up to the first pattern that matches whatever the options are."""
    cases: list[_Case] = []
    for pattern in patterns:
        matches = list(pattern.find(value))
        cases += dict.fromkeys(_case(pattern, found) for found in matches)
        if not all(found.conditions for found in matches):
            break
    return cases


def _cases_of_tuple(values: tuple[Any, ...]) -> Iterator[_Case]:
    """Rotated queries and keys, or a router's weights and indices among other results."""
    positions = range(len(values))
    rotations = [_cases_of_value(value, rotary.PATTERNS) for value in values]
    if values and all(rotations):
        patterns, data, conditions, calls, options = zip(*(c[0] for c in rotations), strict=True)
        joined = prepare(_results, term("tuple", *calls), (), tuple(positions))
        yield _Case(patterns[0], sum(data, ()), sum(conditions, ()), joined, sum(options, ()))
    for pair in itertools.permutations(positions, 2):
        for case in _cases_of_value(term("tuple", *(values[i] for i in pair)), routers.PATTERNS):
            rest = [i for i in positions if i not in pair]
            others = term("tuple", *(values[i] for i in rest))
            order = tuple([*pair, *rest].index(i) for i in positions)
            joined = prepare(_results, term("tuple", case.replacement), others, order)
            yield case._replace(replacement=joined)


@functools.cache
def _formula(function: Any, paths: tuple[Path, ...], is_method: bool) -> Formula | None:
    signature = _signature(function, is_method)
    parameters = tuple(signature.parameters)[is_method:]
    no_more = [term("not", term("input", name)) for name in _MORE if name in parameters]
    cases, covered, inspects_data = [], set(), False
    for conditions, result in paths:
        is_tuple = has_op(result, "tuple")
        for case in _cases_of_tuple(result.args) if is_tuple else _cases_of_value(result):
            needed = (*conditions, *case.conditions)
            if not any(reads_values(condition, x) for condition in needed for x in case.data):
                tensors = case.data or [term("input", name) for name in parameters[:1]]
                checks = (term("call", case.pattern.takes, x) for x in tensors)
                cases.append(case._replace(conditions=(*checks, *needed, *no_more)))
                covered.add(conditions)
                parts = (part for value in (*needed, *case.options) for part in subterms(value))
                inspects_data |= any(part in case.data for part in parts)
    if not cases:
        return None
    # A gated norm whose gate is optional counts as gated.
    first = max(cases, key=lambda case: len(case.data))
    kinds = {first.pattern.kind, first.pattern.kind.removeprefix("gated ")}
    cases = [case for case in cases if case.pattern.kind in kinds]
    return Formula(
        first.pattern.kind,
        first.pattern.name,
        parameters,
        frozenset(x.args[0] for x in first.data),
        len(covered) == len(paths),
        inspects_data,
        function_of(signature, [(case.conditions, case.replacement) for case in cases]),
    )


def _signature(function: Any, is_method: bool) -> inspect.Signature:
    if name := vocabulary.name_of(function):
        defaults = {"input": vocabulary.NEEDED} | vocabulary.PARAMETERS.get(name, {})
        parameter = inspect.Parameter
        known = [
            parameter(n, parameter.POSITIONAL_OR_KEYWORD, default=d) for n, d in defaults.items()
        ]
        more = map(parameter, _MORE, (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD))
        return inspect.Signature([*known, *more])
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    if is_method and parameters and parameters[0].kind is parameters[0].POSITIONAL_OR_KEYWORD:
        parameters[0] = parameters[0].replace(name="self")
    return inspect.Signature(parameters)


def _inputs(function: Any) -> dict[str, Term]:
    return {
        name: term("input", name)
        for name in _signature(function, False).parameters
        if name not in _MORE
    }


def formula_of_function(function: Any) -> Formula | None:
    if not (isinstance(function, FunctionType) or vocabulary.name_of(function)):
        return None
    return _formula(function, tuple(paths_of(function, _inputs(function), None)), False)


def formula_of_method(module: nn.Module, name: str = "forward") -> Formula | None:
    """That of the unpatched method. Its `prepare` takes the module first."""
    cls = original_class(type(module))
    function = getattr(cls, name, None)
    if not isinstance(function, FunctionType) or not function.__code__.co_argcount:
        return None
    inputs = _inputs(function) | {function.__code__.co_varnames[0]: SELF}
    unchanged = term("is", term("attr", cls, name), function)
    paths = paths_of(function, inputs, module)
    return _formula(function, tuple(Path((unchanged, *c), result) for c, result in paths), True)
