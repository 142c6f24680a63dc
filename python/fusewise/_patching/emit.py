"""Turns terms back into Python."""

import ast
import dataclasses
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .match import RETURNED, Graph, copy_for_norm
from .read.dtypes import RULES
from .read.source import statements_at
from .read.terms import Term, call, has_op, is_step, term
from .sites import site

_LONGEST_NESTED = 60  # Of an expression that goes inside another, and gets no line of its own.


class Namespace:
    """The names that generated code adds to a function."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.values: dict[str, Any] = {}
        self._taken, self._counts = set(taken), dict[str, int]()
        self._names: dict[int, str] = {}

    def fresh(self, stem: str) -> str:
        while True:
            count = self._counts[stem] = self._counts.get(stem, -1) + 1
            if (name := f"{stem}{count or ''}") not in self._taken:
                self._taken.add(name)
                return name

    def constant(self, value: Any) -> str:
        if value is ...:
            return "..."
        if value is None or type(value) in (bool, int, str) or _is_finite(value):
            return f"({value!r})"
        if id(value) not in self._names:
            stem = getattr(value, "__name__", type(value).__name__).rpartition(".")[2]
            name = self._names[id(value)] = self.fresh(_stem(stem))
            self.values[name] = value
        return self._names[id(value)]

    def expression(self, value: Any, held: dict[int, str] | None = None) -> str:
        """`held` names the variables that hold terms, by key. Each submodule is added to it."""
        if not isinstance(value, Term):
            return self.constant(value)
        if held is not None and value.key in held:
            return held[value.key]
        text = _spell(value, [self.expression(operand, held) for operand in value.operands])
        is_kept = isinstance(value.value, nn.Module) or value.args[1:] == ("__dict__",)
        if held is None or not (is_kept and value.operands):
            return text
        held[value.key] = self.fresh("_module")
        return f"({held[value.key]} := {text})"

    def function(self, name: str, parameters: Iterable[str], body: str) -> Any:
        """One whose body has the names that were made here."""
        text = f"def enclosing({', '.join(self.values)}):\n def {name}({', '.join(parameters)}):\n"
        text += f"{textwrap.indent(body, '  ')}\n return {name}"
        scope: dict[str, Any] = {}
        exec(compile(text, f"<fusewise {name}>", "exec"), globals(), scope)
        return scope["enclosing"](**self.values)


def _is_finite(value: Any) -> bool:
    return type(value) is float and abs(value) < float("inf")


def _stem(name: str) -> str:
    return "_" + ("".join(c for c in name if c.isalnum() or c == "_").strip("_") or "value")


def _spell(value: Term, operands: list[str]) -> str:
    text = value.text.format(*operands)
    return text if value.op == "star" else f"({text})"


@dataclasses.dataclass(eq=False)
class _Line:
    """A step that has run, or an input that has been set aside."""

    step: Term
    operands: list[Any]
    """Lines, and the text of what needs none."""
    conditions: list[Any] = dataclasses.field(default_factory=list)
    fallback: list["_Line"] = dataclasses.field(default_factory=list)
    name: str = ""
    """Empty while it is to go inside the expression that uses it."""
    uses: int = 0

    def replaces(self) -> int:
        """How many steps its fallback has."""
        steps = (line for line in self.fallback if not has_op(line.step, "same"))
        return sum(line.step.is_data + line.replaces() for line in steps)

    def reads(self) -> Iterator["_Line"]:
        """The lines with variables that it reads, also in its fallback."""
        for line in (*self.conditions, *self.operands):
            if isinstance(line, _Line):
                yield from [line] if line.name else line.reads()
        for line in self.fallback:
            yield from line.reads()


class Emitter:
    """Writes one way through a stretch. Each value is dropped after its last use."""

    def __init__(self, graph: Graph, names: Namespace, rebound: Iterable[str]) -> None:
        """`rebound` are the variables that the stretch sets."""
        self._graph, self._names, self._rebound = graph, names, set(rebound)
        self._set_aside: dict[Term, _Line] = {}
        self._alike: dict[int, Term] = {}
        self._lines: list[_Line] = []
        known: dict[Term, _Line] = {}
        self._compute([*graph.outputs.values(), *graph.effects], self._lines, known)
        self._outputs = [self._use(value, self._lines, known) for value in graph.outputs.values()]
        self.fused = [line.step for line in self._lines if line.fallback]
        """The calls of fused ops, but for those in fallbacks."""
        self.step_count = sum(line.step.is_data for line in self._lines)
        self.gain = sum(line.replaces() for line in self._lines)

    def _compute(self, values: list[Any], lines: list[_Line], known: dict[Term, _Line]) -> None:
        """Adds what the values need, in the order of the source."""
        pending, needed = list(values), set()
        while pending:
            if is_step(step := pending.pop()) and step not in known and step not in needed:
                needed.add(step)
                pending += _operands(step)
        for step in sorted(needed, key=lambda step: step.position):
            if step.line:
                self._value(step, lines, known)

    def _use(self, value: Any, lines: list[_Line], known: dict[Term, _Line]) -> Any:
        if isinstance(found := self._value(value, lines, known), _Line):
            found.uses += 1
        return found

    def _value(self, value: Any, lines: list[_Line], known: dict[Term, _Line]) -> Any:
        if has_op(value, "input") and value.args[0] in self._rebound:
            if value not in self._set_aside:
                name = self._names.fresh(_stem(value.args[0]))
                self._set_aside[value] = _Line(value, [], name=name)
            return self._set_aside[value]
        if not is_step(value):
            return self._names.expression(value)
        if callable(value.op) and not value.is_data:  # A dtype or the like is worked out once.
            value = self._alike.setdefault(value.key, value)
        if value in known:
            return known[value]
        if value.fusion and value.fusion.label is None:
            known[value] = self._value(value.fusion.fallback, lines, known)
            return known[value]
        _make_site(value)
        line = _Line(value, [self._use(operand, lines, known) for operand in value.operands])
        if value.fusion:
            line.conditions = [self._use(c, lines, known) for c in value.fusion.conditions]
            self._compute([value.fusion.fallback], line.fallback, dict(known))
            if not line.fallback or line.fallback[-1].step is not value.fusion.fallback:
                inside = known | {each.step: each for each in line.fallback}
                self._value(value.fusion.fallback, line.fallback, inside)
        if has_op(value, "star", slice):
            return line
        known[value] = line
        lines.append(line)
        return line

    def statements(self, last_line: int, spent: Mapping[str, int]) -> list[ast.stmt]:
        """`spent` has the variables that it sets unread, and the lines where the source does."""
        graph, aside = self._graph, list(self._set_aside.values())
        end = _Line(Term("end", (), "", ()), self._outputs)
        self._name([*self._lines, end])
        code = []
        for line in aside:
            variable = line.step.args[0]
            code += statements_at(last_line, f"{line.name}, {variable} = {variable}, None")
        lines = [line for line in self._lines if line.name]
        code += _clearing(spent, self._write(lines, aside, kept=set(end.reads())))
        values = dict(zip(graph.outputs, map(self._text, self._outputs), strict=True))
        returned = values.pop(RETURNED, None)
        if values:
            code += statements_at(last_line, f"{', '.join(values)} = {', '.join(values.values())}")
        if returned:
            return code + statements_at(last_line, f"return {returned}")
        return code + _dropping(last_line, end.reads()) or [ast.Pass()]

    def _name(self, lines: list[_Line]) -> None:
        """Gives a variable to each line, unless only the next one uses it."""
        named: list[_Line] = []
        for line in lines:
            while named and self._goes_inside(named[-1], line):
                named.pop()
            named.append(line)
        for line in named[:-1] if lines[-1].step.op == "end" else named:
            op = line.step.op
            line.name = line.name or self._names.fresh(_stem(getattr(op, "__name__", op)))
            if line.fallback:
                line.fallback[-1].name = line.name
                self._name(line.fallback)

    def _goes_inside(self, line: _Line, user: _Line) -> bool:
        is_simple = not line.fallback and line.step not in self._graph.ordered
        is_only_there = line.uses == 1 and _holds(user, line)
        return is_simple and is_only_there and _length(line) < _LONGEST_NESTED

    def _write(self, lines: list[_Line], owned: list[_Line], kept: set[_Line]) -> list[ast.stmt]:
        last_use = {line: line for line in lines}
        last_use |= {read: line for line in lines for read in line.reads()}
        dropped: dict[_Line, list[_Line]] = {line: [] for line in lines}
        for line in (*owned, *lines):
            if line not in kept and line in last_use:
                dropped[last_use[line]].append(line)
        code: list[ast.stmt] = []
        for line in lines:
            at, value = line.step.line or lines[-1].step.line or 1, self._spelling(line)
            if line.fallback:
                tests = [f"not {self._text(condition)}" for condition in line.conditions]
                tests.append(f"({line.name} := {value}) is None")
                refusal: Any = statements_at(at, f"if {' or '.join(tests)}: pass")[0]
                inside = [each for each in line.fallback if each.name]
                refusal.body = self._write(inside, [], kept={inside[-1]})
                code.append(refusal)
            else:
                code += statements_at(at, f"{line.name} = {value}")
            code += _dropping(at, dropped[line])
        return code

    def _text(self, operand: Any) -> str:
        return operand if isinstance(operand, str) else operand.name or self._spelling(operand)

    def _spelling(self, line: _Line) -> str:
        return _spell(line.step, [self._text(operand) for operand in line.operands])


def _operands(step: Term) -> tuple[Any, ...]:
    if step.fusion is None:
        return step.operands
    if step.fusion.label is None:
        return (step.fusion.fallback,)
    _make_site(step)
    return (*step.operands, *step.fusion.conditions)


def _make_site(step: Term) -> None:
    """The helper's constants go inside the site, with all that dtypes and strides decide."""
    is_site_already = step.operands[:1] != (step.op,)
    if step.fusion is None or is_site_already:
        return
    names, operands, pending = Namespace(), dict[int, Term](), [*reversed(step.operands)]
    while pending:
        if has_op(value := pending.pop(), "tuple", "star", copy_for_norm, *RULES):
            pending += reversed(value.operands)
        elif isinstance(value, Term):
            operands.setdefault(value.key, value)
    parameters = {key: names.fresh("operand") for key in operands}
    body = f"return {names.expression(step, dict(parameters))}"
    helper = names.function(step.op.__name__, parameters.values(), body)
    spelling = call(site(helper), *operands.values())
    step.spelt(spelling.text, *spelling.operands)
    if hasattr(step.op, "is_for_training"):
        conditions = term(torch.is_grad_enabled).now(True), *step.fusion.conditions
        step.fusion = dataclasses.replace(step.fusion, conditions=conditions)


def _holds(user: _Line, line: _Line) -> bool:
    inside = (each for each in (*user.operands, *user.conditions) if isinstance(each, _Line))
    return any(e is line or (has_op(e.step, "star", slice) and _holds(e, line)) for e in inside)


def _length(line: _Line) -> int:
    """Roughly, and as if all its operands that are used once went inside."""
    inner = (o for o in line.operands if isinstance(o, _Line) and o.uses == 1 and not o.fallback)
    return len(line.step.text) + sum(map(_length, inner))


def _clearing(variables: Mapping[str, int], code: list[ast.stmt]) -> list[ast.stmt]:
    """Clears each before the first step that the source has after its line."""
    for name, at in variables.items():
        if later := [place for place, each in enumerate(code) if each.lineno > at]:
            code.insert(later[0], *statements_at(at, f"{name} = None"))
    return code


def _dropping(at: int, lines: Iterable[_Line]) -> list[ast.stmt]:
    names = dict.fromkeys(line.name for line in lines if line.step.is_data)
    return statements_at(at, f"del {', '.join(names)}") if names else []
