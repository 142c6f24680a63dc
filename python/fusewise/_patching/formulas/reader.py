"""Runs a function's source on terms instead of tensors, to learn what it computes.

Local variables and helpers disappear on the way. Whatever might have a side effect ends the
reading. Options, such as `self.eps`, stay terms, so that each call reads them anew.
"""

import ast
import builtins
import functools
import inspect
import math
import operator
import re
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from ..._submodules import runs
from ..source import Unsupported, definition_of
from ..subclass import original_class
from . import vocabulary
from .terms import Term, has_op, term, without_casts

_OPERATORS: dict[type, tuple[str, Any]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Mult: ("mul", operator.mul),
    ast.Div: ("div", operator.truediv),
    ast.FloorDiv: ("//", operator.floordiv),
    ast.Pow: ("pow", operator.pow),
    ast.BitOr: ("either", None),
    ast.USub: ("neg", operator.neg),
    ast.Invert: ("invert", operator.invert),
    ast.Not: ("not", operator.not_),
    ast.Is: ("is", operator.is_),
    ast.IsNot: ("is not", operator.is_not),
    ast.Eq: ("==", operator.eq),
    ast.NotEq: ("!=", operator.ne),
    ast.Lt: ("<", operator.lt),
    ast.LtE: ("<=", operator.le),
    ast.Gt: (">", operator.gt),
    ast.GtE: (">=", operator.ge),
    ast.In: ("in", None),
}
_PURE_FUNCTIONS = (float, int, len, isinstance, math.sqrt)
_MOST_PATHS, _MOST_NESTED_CALLS = 24, 6

SELF = term("input", "self")
Variables = dict[str, Any]


class Path(NamedTuple):
    """One way through a function's branches."""

    conditions: tuple[Term, ...]
    result: Any


def paths_of(function: Any, arguments: Variables, module: nn.Module | None) -> Iterator[Path]:
    """Those that can be read. `module` is what SELF stands for."""
    pending: list[list[bool]] = [[]]
    for _ in range(_MOST_PATHS):
        if not pending:
            return
        choices = pending.pop()
        reader = Reader(module, choices)
        try:
            path = reader.path(function, arguments)
        except Exception:  # Also what the code itself would raise, on a way that it never takes.
            pass
        else:
            yield path
        taken = list(reader.branches.values())
        pending += ([*taken[:i], False] for i in range(len(choices), len(taken)))


def read_pattern(text: str) -> Any:
    """An expression in which the names in capitals are variables."""
    variables: Variables = {name: term("variable", name) for name in re.findall(r"[A-Z_]+\b", text)}
    variables |= {"torch": vocabulary.torch, "F": vocabulary.F, "math": math}
    return Reader(None, []).evaluate(ast.parse(text, mode="eval").body, variables)


def _is_partial(value: Any, function: Any, keywords: tuple[tuple[str, Any], ...]) -> bool:
    return (
        isinstance(value, functools.partial)
        and value.func is function
        and not value.args
        and tuple(value.keywords.items()) == keywords
    )


def is_method(value: Any, function: Any) -> bool:
    return isinstance(value, MethodType) and value.__func__ is function


class Reader:
    def __init__(self, module: nn.Module | None, choices: Sequence[bool]) -> None:
        """The first branches go as `choices` says, and the later ones are taken."""
        self.conditions: list[Term] = []
        self.branches: dict[Term, bool] = {}
        self._module, self._choices = module, choices
        self._maybe_in_place: list[Term] = []
        self._functions: list[FunctionType] = []

    def path(self, function: Any, arguments: Variables) -> Path:
        result = self.run(function, arguments)
        for step in self._maybe_in_place:
            if step != without_casts(result):
                self.conditions.append(term("not", step.args[1]))
        path = Path(tuple(self.conditions), result)
        hash(path)  # Constants that can change, such as lists, raise.
        return path

    def run(self, function: Any, arguments: Variables) -> Any:
        if name := vocabulary.name_of(function):
            return vocabulary.torch_call(name, list(arguments.values()), {})
        if not isinstance(function, FunctionType) or len(self._functions) > _MOST_NESTED_CALLS:
            raise Unsupported("it calls code that cannot be read")
        self._functions.append(function)
        returned = self._block(definition_of(function).body, dict(arguments))
        self._functions.pop()
        return returned[0] if returned else None

    # Statements.

    def _block(self, statements: list[ast.stmt], variables: Variables) -> tuple[Any] | None:
        """What it returns, if it does."""
        for statement in statements:
            match statement:
                case ast.Return(ast.expr() as value):
                    return (self.evaluate(value, variables),)
                case ast.If(test, body, otherwise):
                    branch = body if self._decide(test, variables) else otherwise
                    if returned := self._block(branch, variables):
                        return returned
                case ast.Assert(test) if self._decide(test, variables):
                    pass
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, self.evaluate(value, variables), variables)
                case ast.AugAssign(ast.Name(name) as target, op, value):
                    new = self.evaluate(ast.BinOp(target, op, value), variables)
                    self._overwrite(name, new, variables)
                case ast.Expr(ast.Call(ast.Attribute(ast.Name(name) as target, method), args, [])):
                    if not method.endswith("_"):
                        raise Unsupported("it calls something for its effect")
                    call = ast.Call(ast.Attribute(target, method[:-1]), args, [])
                    self._overwrite(name, self.evaluate(call, variables), variables)
                case ast.Expr(ast.Constant()) | ast.Pass():
                    pass
                case _:
                    raise Unsupported(f"it has a statement of type {type(statement).__name__}")
        return None

    def _assign(self, target: ast.expr, value: Any, variables: Variables) -> None:
        match target:
            case ast.Name(name):
                variables[name] = value
            case ast.Subscript(ast.Name(name), index):
                new = term("setitem", variables.get(name), self.evaluate(index, variables), value)
                self._overwrite(name, new, variables)
            case ast.Tuple([ast.Starred(leading), last]):
                self._assign(leading, _item(value, term("slice", None, -1, None)), variables)
                self._assign(last, _item(value, -1), variables)
            case ast.Tuple(targets):
                for position, each in enumerate(targets):
                    self._assign(each, _item(value, position), variables)
            case _:
                raise Unsupported("it stores a value")

    def _overwrite(self, name: str, new: Any, variables: Variables) -> None:
        """An op in place, on a tensor that the function made and that no other name can see."""
        old = variables.get(name)
        memory = _memory_of(old)
        others = (value for other, value in variables.items() if other != name)
        is_own = isinstance(memory, Term) and memory.op not in ("input", "attr", "global")
        if not is_own or len(self._functions) > 1 or any(_holds(v, memory) for v in others):
            raise Unsupported("it works in place")
        variables[name] = term("to", new, term("attr", old, "dtype"))

    def _decide(self, test: ast.expr, variables: Variables) -> bool:
        if isinstance(test, ast.BoolOp):
            combine = all if isinstance(test.op, ast.And) else any
            return combine(self._decide(part, variables) for part in test.values)
        condition = self.evaluate(test, variables)
        if not isinstance(condition, Term):
            return bool(condition)
        if condition not in self.branches:
            position = len(self.branches)
            choice = self._choices[position] if position < len(self._choices) else True
            self.branches[condition] = choice
            self.conditions.append(condition if choice else term("not", condition))
        return self.branches[condition]

    # Expressions.

    def evaluate(self, node: ast.expr | None, variables: Variables) -> Any:
        def each(*nodes: ast.expr | None) -> list[Any]:
            return [self.evaluate(part, variables) for part in nodes]

        match node:
            case None:
                return None
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return variables[name] if name in variables else self._outer_variable(name)
            case ast.Attribute(owner, name):
                return _attribute(self.evaluate(owner, variables), name)
            case ast.Subscript(container, index):
                return _item(*each(container, index))
            case ast.Tuple(items) | ast.List(items):
                return term("tuple", *each(*items))
            case ast.Starred(items):
                return term("star", *each(items))
            case ast.Slice(start, stop, step):
                return term("slice", *each(start, stop, step))
            case ast.IfExp(test, body, otherwise):
                return self.evaluate(
                    body if self._decide(test, variables) else otherwise, variables
                )
            case ast.UnaryOp(op, operand):
                return _operation(op, *each(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _operation(op, *each(left, right))
            case ast.Call(callee, args, keywords) if all(k.arg for k in keywords):
                named = {str(k.arg): self.evaluate(k.value, variables) for k in keywords}
                return self._call(self.evaluate(callee, variables), each(*args), named)
        raise Unsupported(f"it has an expression of type {type(node).__name__}")

    def _outer_variable(self, name: str) -> Any:
        function = self._functions[-1]
        if name in function.__code__.co_freevars:
            value = inspect.getclosurevars(function).nonlocals[name]
            if isinstance(value, ModuleType | FunctionType):
                return value
        elif name in function.__globals__:
            value, home = function.__globals__[name], sys.modules.get(function.__module__)
            if isinstance(value, ModuleType):
                return value
            if home is not None and vars(home) is function.__globals__:
                return term("global", home, name)
        elif hasattr(builtins, name):
            return getattr(builtins, name)
        raise Unsupported(f"it reads {name}")

    # Calls.

    def _current(self, value: Any) -> Any:
        """The object that a term stands for now. That of a tensor is not known."""
        if not isinstance(value, Term):
            return value
        try:
            if value == SELF:
                return self._module
            if value.op in ("attr", "global"):
                return getattr(self._current(value.args[0]), value.args[1])
            if value.op == "getitem":
                return self._current(value.args[0])[self._current(value.args[1])]
        except (AttributeError, LookupError, TypeError):
            pass
        raise Unsupported("it calls something that is not known beforehand")

    def _assume(self, callee: Any, check: Any, *expected: Any) -> None:
        if isinstance(callee, Term):
            self.conditions.append(term("call", check, callee, *expected))

    def _is_part_of_module(self, value: Any) -> bool:
        try:
            return isinstance(self._current(value), nn.Module | ModuleType)
        except Unsupported:
            return False

    def _call(self, callee: Any, args: list[Any], keywords: Variables) -> Any:
        if has_op(callee, "attr") and not self._is_part_of_module(callee.args[0]):
            return vocabulary.torch_call(callee.args[1], [callee.args[0], *args], keywords)
        function: Any = self._current(callee)
        if has_op(callee, "getitem") and has_op(callee.args[0], "global"):
            # A table of activations, which may make a new module each time.
            self._assume(callee.args[1], operator.eq, self._current(callee.args[1]))
            callee = function

        if isinstance(function, nn.Module):
            cls, original = type(function), original_class(type(function))
            self._assume(callee, runs, cls, cls.forward)
            self._assume(term("attr", original, "forward"), operator.is_, original.forward)
            function, args = original.forward, [callee, *args]
        elif isinstance(function, MethodType):
            if not has_op(callee, "attr") or function.__self__ is not self._current(callee.args[0]):
                raise Unsupported("it calls a method of another object")
            self._assume(callee, is_method, function.__func__)
            function, args = function.__func__, [callee.args[0], *args]
        elif isinstance(function, functools.partial) and not function.args:
            self._assume(callee, _is_partial, function.func, tuple(function.keywords.items()))
            keywords, function = function.keywords | keywords, function.func
        elif re.fullmatch(r"is_\w+_available", getattr(function, "__name__", "")) and not args:
            return function()
        else:
            self._assume(callee, operator.is_, function)
        return self._call_function(function, args, keywords)

    def _call_function(self, function: Any, args: list[Any], keywords: Variables) -> Any:
        if name := vocabulary.name_of(function):
            result = vocabulary.torch_call(name, args, keywords)
            if name in ("relu", "silu") and result.args[1] is not False:
                self._maybe_in_place.append(result)
            return result
        if any(function is pure for pure in _PURE_FUNCTIONS) and not keywords:
            is_constant = not any(isinstance(argument, Term) for argument in args)
            return function(*args) if is_constant else term("call", function, *args)
        if any(has_op(argument, "star") for argument in args):
            raise Unsupported("it unpacks arguments")
        try:
            bound = inspect.signature(function, follow_wrapped=False).bind(*args, **keywords)
        except (TypeError, ValueError) as error:
            raise Unsupported("it makes a call that cannot be read") from error
        bound.apply_defaults()
        return self.run(function, bound.arguments)


def _operation(op: ast.AST, *operands: Any) -> Any:
    if type(op) not in _OPERATORS:
        raise Unsupported(f"it has the operator {type(op).__name__}")
    name, compute = _OPERATORS[type(op)]
    if compute and not any(isinstance(operand, Term) for operand in operands):
        return compute(*operands)
    return term(name, *operands)


def _attribute(owner: Any, name: str) -> Any:
    if has_op(owner, "topk") and name in ("values", "indices"):
        return _item(owner, int(name == "indices"))
    if isinstance(owner, ModuleType):
        is_fixed = owner.__name__.partition(".")[0] in ("torch", "math")
        value = getattr(owner, name)
        return value if is_fixed or isinstance(value, ModuleType) else term("global", owner, name)
    if isinstance(owner, nn.Module):
        return getattr(owner, name)
    return term("attr", owner, name)


def _item(container: Any, index: Any) -> Any:
    items = container.args if has_op(container, "tuple") else ()
    if isinstance(index, int) and abs(index) < len(items):  # noqa: SIM102
        if not any(has_op(item, "star") for item in items):
            return items[index]
    return term("getitem", container, index)


def _memory_of(value: Any) -> Any:
    """The term that made the memory which a value may be a view of."""
    while has_op(value, "to", "contiguous", *vocabulary.VIEWS) and not has_op(
        value.args[0], "topk"
    ):
        value = value.args[0]
    return value


def _holds(value: Any, memory: Term) -> bool:
    if has_op(value, "tuple"):
        return any(_holds(item, memory) for item in value.args)
    return _memory_of(value) == memory or (has_op(value, "topk") and value == memory.args[0])
