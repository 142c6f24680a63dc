"""Runs statements on terms instead of tensors, to learn what they compute.

Known submodules and helpers disappear on the way, and leave their steps. Whatever might have a side
effect raises `Unsupported`, and is unknown code.
"""

import ast
import builtins
import contextlib
import functools
import inspect
import math
import operator
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._compat.tracing import is_exporting
from ..._products.checks import FLOAT_DTYPES
from . import vocabulary
from .dtypes import is_dtype_of_tensor
from .facts import Facts, holds_state, path_of
from .source import Unsupported, definition_of, enclosed
from .steps import Steps, may_index_tuple
from .terms import (
    METADATA,
    OPERATORS,
    UNKNOWN,
    Term,
    argument_list,
    attribute,
    has_op,
    is_plain,
    may_be_tensor,
    present,
    term,
)

_PURE_FUNCTIONS = (float, int, len, isinstance, min, max, pow, math.sqrt)
_MOST_NESTED_CALLS = 12
# In steps. The blocks of a longer loop share one plan, which is sooner made and stays in the cache.
_LONGEST_UNROLLED = 64

Variables = dict[str, Any]
# Takes the reader, the callee and its arguments. It gives UNKNOWN for a callee that is not its own.
Library = Callable[["Reader", Any, list[Any], Variables], Any]


class Frame(NamedTuple):
    function: FunctionType
    variables: Variables


class Raises(Unsupported):
    """The code would raise on this way, which therefore need not be fast."""


class Keywords(dict[str, Any]):
    """A callee's `**keywords`."""


class Reader:
    def __init__(self, frame: Frame, libraries: Sequence[Library], choices: Sequence[bool]) -> None:
        """A variable of the frame that has no value there is an input. For choices, see `Steps`."""
        self.facts, self.steps = Facts(), Steps(choices)
        self.modules_called: list[tuple[str, ...]] = []
        self._frames, self._libraries = [frame], libraries
        self.outermost = frame.function

    # Statements.

    def run(self, statements: Sequence[ast.stmt]) -> tuple[Any] | None:
        """What they return, if they do."""
        for statement in statements:
            if len(self._frames) == 1:
                self.steps.line = statement.lineno
            if returned := self._run(statement):
                return returned
        return None

    def _run(self, statement: ast.stmt) -> tuple[Any] | None:
        match statement:
            case ast.Return(value):
                return (self.evaluate(value),)
            case ast.If(test, body, otherwise):
                return self.run(body if self.decide(test) else otherwise)
            case ast.Assert(test) if self.decide(test):
                pass
            case ast.Assert() | ast.Raise():
                raise Raises
            case ast.For(target, container, body, []):
                start = len(self.steps.all)
                for item in self._items(self.evaluate(container)):
                    if len(self.steps.all) - start > _LONGEST_UNROLLED:
                        raise Unsupported("its loop is long")
                    self._assign(target, item)
                    if returned := self.run(body):
                        return returned
            case ast.Assign(targets, value):
                result = self.evaluate(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self.evaluate(value))
            case ast.AugAssign(ast.Name(name) as target, op, value):
                old, other = self.evaluate(target), self.evaluate(value)
                new = self._operation(op, old, other)
                if may_be_tensor(old) or has_op(old, "list") or present(new) is UNKNOWN:
                    in_place = term(
                        getattr(operator, f"i{OPERATORS[type(op)].function}"), old, other
                    )
                    new = self.steps.overwrite(old, new, in_place)
                self._frames[-1].variables[name] = new
            case ast.FunctionDef(name, decorator_list=[]):
                self._frames[-1].variables[name] = self._inner_function(statement)
            case ast.Expr(value):
                self.evaluate(value)
            case ast.Pass():
                pass
            case _:
                raise Unsupported(f"it has a statement of type {type(statement).__name__}")
        return None

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self._frames[-1].variables[name] = value
            case ast.Subscript(container, index):
                args = self.evaluate(container), self.evaluate(index), value
                self.steps.overwrite(args[0], term("assigned", *args), term(_set_item, *args))
            case ast.Tuple([ast.Starred(leading), last]) if not may_be_tensor(value):
                items = self._item(value, term(slice, None, -1, None))
                self._assign(leading, self.steps.add(term("list", term("star", items))))
                self._assign(last, self._item(value, -1))
            case ast.Tuple(targets) | ast.List(targets):
                for each, item in zip(targets, self._unpacked(value, len(targets)), strict=True):
                    self._assign(each, item)
            case _:
                raise Unsupported("it stores a value")

    def _unpacked(self, value: Any, count: int) -> list[Any]:
        if has_op(value, "tuple") or present(value) is not UNKNOWN:
            return self._items(value)
        return self.steps.unpack(value, count)

    def _items(self, value: Any) -> list[Any]:
        if has_op(value, "tuple", "list") and not any(has_op(v, "star") for v in value.args):
            return list(value.args)
        if isinstance(present(value), nn.ModuleList | nn.Sequential):
            return [self.facts.item(value, name) for name in self.facts.names_in(value)]
        if type(present(value)) in (tuple, list, torch.Size):
            count = self.facts.constant(self._call_function(len, [value], {}))
            return [self._item(value, index) for index in range(count)]
        raise Unsupported("it loops over what is not known beforehand")

    def _inner_function(self, node: ast.FunctionDef) -> FunctionType:
        outer: Any = self._frames[-1].function
        for code in outer.__code__.co_consts:
            is_it = isinstance(code, CodeType) and code.co_firstlineno == node.lineno
            if is_it and not (code.co_freevars or node.args.defaults or node.args.kwonlyargs):
                return FunctionType(code, outer.__globals__)
        raise Unsupported("it defines a closure")

    # Expressions.

    def decide(self, test: ast.expr) -> bool:
        match test:
            case ast.BoolOp(op, parts):
                return (all if isinstance(op, ast.And) else any)(map(self.decide, parts))
            case ast.UnaryOp(ast.Not(), operand):
                return not self.decide(operand)
        return self.is_true(self.evaluate(test))

    def is_true(self, value: Any) -> bool:
        if isinstance(value, Keywords):
            return bool(value)
        return self.steps.branch(value) if present(value) is UNKNOWN else self.facts.decide(value)

    def evaluate(self, node: ast.expr | None) -> Any:
        def each(*nodes: ast.expr | None) -> list[Any]:
            return [self.evaluate(part) for part in nodes]

        match node:
            case None:
                return None
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.steps.current(self._variable(name))
            case ast.Attribute(owner, name):
                return self.attribute(self.evaluate(owner), name)
            case ast.Subscript(container, index):
                return self._item(*each(container, index))
            case ast.Tuple(items):
                return _tuple(self._arguments(items))
            case ast.List(items):
                return self.steps.add(term("list", *self._arguments(items)))
            case ast.Slice(start, stop, step):
                return term(slice, *each(start, stop, step))
            case ast.IfExp(test, body, otherwise):
                return self.evaluate(body if self.decide(test) else otherwise)
            case ast.UnaryOp(ast.Not(), operand):
                return not self.decide(operand)
            case ast.BoolOp(op, [*leading, last]):
                for value in map(self.evaluate, leading):
                    if self.is_true(value) == isinstance(op, ast.Or):
                        return value
                return self.evaluate(last)
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [right]):
                # A list would be a step, which options could not decide.
                right = ast.Tuple(right.elts) if isinstance(right, ast.List) else right
                return self.contains(*each(left, right)) == isinstance(op, ast.In)
            case ast.UnaryOp(op, operand):
                return self._operation(op, *each(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._operation(op, *each(left, right))
            case ast.Call(ast.Name("any" | "all" as name), [ast.GeneratorExp() as tests], []):
                if (function := self._variable(name)) in (any, all):
                    return function(self._truths(tests))
            case ast.Call(ast.Attribute(ast.Call(ast.Name("super"), []), name), args, keywords):
                method, own = self._inherited(name)
                return self.call(method, [own, *self._arguments(args)], self._keywords(keywords))
            case ast.Call(ast.Attribute(owner, name), args, keywords):
                receiver = self.evaluate(owner)
                return self._call_method(
                    receiver, name, self._arguments(args), self._keywords(keywords)
                )
            case ast.Call(callee, args, keywords):
                return self.call(
                    self.evaluate(callee), self._arguments(args), self._keywords(keywords)
                )
        raise Unsupported(f"it has an expression of type {type(node).__name__}")

    def _truths(self, node: ast.GeneratorExp) -> Iterator[bool]:
        """Those of `(test for name in items)`."""
        match node.generators:
            case [ast.comprehension(ast.Name(name), container, [])]:
                function, variables = frame = self._frames[-1]
                for item in self._items(self.evaluate(container)):
                    self._frames[-1] = Frame(function, variables | {name: item})
                    truth = self.decide(node.elt)
                    self._frames[-1] = frame
                    yield truth
            case _:
                raise Unsupported("it has a generator with a filter or several loops")

    def _variable(self, name: str) -> Any:
        function, variables = self._frames[-1]
        code = function.__code__
        if name in variables:
            return variables[name]
        if len(self._frames) == 1 and name in self.steps.variables:
            return self.steps.input(name)
        if name in (*code.co_varnames, *code.co_cellvars):
            raise Unsupported(f"it reads {name} before it is set")
        if name in code.co_freevars:
            cell: Any = (function.__closure__ or ())[code.co_freevars.index(name)]
            if isinstance(cell.cell_contents, ModuleType | FunctionType):
                return cell.cell_contents
            if is_plain(cell.cell_contents):
                return attribute(cell, "cell_contents", cell.cell_contents)
        elif name in function.__globals__:
            value, home = function.__globals__[name], sys.modules.get(function.__module__)
            if isinstance(value, ModuleType):
                return value
            if home is not None and vars(home) is function.__globals__:
                return self.facts.attribute(home, name)
        elif hasattr(builtins, name):
            return getattr(builtins, name)
        raise Unsupported(f"it reads {name}")

    def attribute(self, owner: Any, name: str, default: Any = UNKNOWN) -> Any:
        holder = present(owner)
        if has_op(owner, "topk") and name in ("values", "indices"):
            return self._item(owner, int(name == "indices"))
        if holder is UNKNOWN or isinstance(holder, Tensor):
            if name == "T" and getattr(holder, "ndim", None) == 2:
                return self.steps.add(term("t", owner).spelt("{0}.T", owner))
            if name not in METADATA or not may_be_tensor(owner):
                raise Unsupported(f"it reads {name}")
            if holder is not UNKNOWN and name in ("dtype", "ndim"):
                return attribute(owner, name, getattr(holder, name))
            return self.steps.metadata(owner, name)
        found = self.facts.optional_attribute(owner, name)
        if isinstance(found, property):
            return self._inline(found.fget, [owner], {})
        if found is UNKNOWN and default is UNKNOWN:
            raise Unsupported(f"it reads {name}, which is not there")
        return default if found is UNKNOWN else found

    def _item(self, container: Any, index: Any) -> Any:
        holder = present(container)
        if has_op(container, "tuple") and type(index) is int:
            with contextlib.suppress(Unsupported):
                return self._items(container)[index]
        if holder is UNKNOWN or isinstance(holder, Tensor) or has_op(index, slice):
            if isinstance(holder, nn.Module):
                raise Unsupported("it slices a list of modules")
            if may_be_tensor(container):
                kinds = (tuple, list, dict, Tensor) if may_index_tuple(index) else Tensor
                self.steps.require_type(container, kinds)
            return self.steps.add(term("getitem", container, index))
        if isinstance(container, Term):
            return self.facts.item(container, index)
        return container[self.facts.constant(index)]

    def contains(self, item: Any, container: Any) -> bool:
        holder = present(container)
        if isinstance(container, Keywords):
            return self.facts.constant(item) in container
        if isinstance(holder, nn.ModuleDict):
            return self.facts.constant(item) in self.facts.names_in(container)
        is_of_name = has_op(container, str) and type(item) is str
        if is_of_name and not any(item in str(dtype) for dtype in FLOAT_DTYPES):
            # A test for rare dtypes, such as `"float8" in str(x.dtype)`, is worth no branch.
            self.steps.require_float(container.args[0])
            return False
        found = term("in", item, container)
        # A weight's dtype is asked in each call, so that one plan serves before and after a cast.
        is_option = is_plain(present(item)) and not is_dtype_of_tensor(item)
        if is_option and type(holder) in (tuple, list, dict, set, str):
            found.now(present(item) in holder)
        return self.is_true(found)

    def _operation(self, op: ast.AST, *operands: Any) -> Any:
        if type(op) not in OPERATORS:
            raise Unsupported(f"it has the operator {type(op).__name__}")
        name, python_name, _ = OPERATORS[type(op)]
        values = [present(operand) for operand in operands]
        compute, result = getattr(operator, python_name), term(name, *operands)
        if name in ("is", "is not"):
            if None in operands and any(map(self.steps.is_tensor, operands)):
                return name == "is not"
            is_known = not any(value is UNKNOWN for value in values)
        else:
            is_known = all(map(is_plain, values))
        if is_known:
            result.now(compute(*values))
            return result if any(isinstance(o, Term) for o in operands) else result.value
        if result.is_data:
            if any(has_op(operand, "tuple", "list") for operand in operands):
                raise Unsupported("it joins sequences")
            self._assume_stock_method(f"__{python_name}__")
        return self.steps.add(result)

    # Calls.

    def _arguments(self, nodes: list[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                values.append(self.evaluate(node))
            elif has_op(items := self.evaluate(node.value), "tuple", "list"):
                values += items.args
            else:
                self.steps.require_type(items, (tuple, list))
                values.append(term("star", items, is_data=False))
        return values

    def _keywords(self, nodes: list[ast.keyword]) -> Variables:
        values: Variables = {}
        for node in nodes:
            value = self.evaluate(node.value)
            more = value if isinstance(value, Keywords) else {node.arg or "**": value}
            if more.keys() & values.keys():
                raise Unsupported("it passes a keyword twice")
            values |= more
        return values

    def _inherited(self, name: str) -> tuple[Any, Term]:
        """The function that `super().name` is, and the module that it is called on."""
        function, variables = self._frames[-1]
        own = variables[function.__code__.co_varnames[0]]
        self.facts.assume_type(own)
        classes = type(own.value).__mro__
        later = classes[classes.index(enclosed(function, "__class__")) + 1 :]
        base = next(cls for cls in later if name in vars(cls))
        if not isinstance(vars(base)[name], FunctionType):
            raise Unsupported("it calls code that cannot be read")
        return self.facts.of_class(base, name), own

    def _call_method(self, receiver: Any, name: str, args: list[Any], keywords: Variables) -> Any:
        if isinstance(receiver, Keywords) and name == "get":
            return receiver.get(*map(self.facts.constant, args))
        if not may_be_tensor(receiver):
            found = self._ask_libraries(attribute(receiver, name), args, keywords)
            if found is not UNKNOWN:
                return found
            return self.call(self.attribute(receiver, name), args, keywords)
        if name.removesuffix("_") not in vocabulary.METHODS:
            raise Unsupported(f"it calls {name}")
        self.steps.require_type(receiver, Tensor)
        self._assume_stock_method(name)
        text = f"{{0}}.{name}({argument_list(1, args, keywords)})"
        step = vocabulary.torch_call(name.removesuffix("_"), [receiver, *args], keywords)
        if name.endswith("_"):
            spelling = term("tuple").spelt(text, receiver, *args, *keywords.values())
            return self.steps.overwrite(receiver, step, spelling)
        if step.is_data:
            step.spelt(text, receiver, *args, *keywords.values())
        return self.steps.add(step)

    def _assume_stock_method(self, name: str) -> None:
        if not vocabulary.is_torchs_own(self.facts.of_class(Tensor, name)):
            raise Unsupported(f"Tensor.{name} has been replaced")

    def _ask_libraries(self, callee: Any, args: list[Any], keywords: Variables) -> Any:
        results = (library(self, callee, args, keywords) for library in self._libraries)
        return next((result for result in results if result is not UNKNOWN), UNKNOWN)

    def call(self, callee: Any, args: list[Any], keywords: Variables) -> Any:
        function = present(callee)
        if function is UNKNOWN:
            if (found := self._ask_libraries(callee, args, keywords)) is not UNKNOWN:
                return found
            raise Unsupported("it calls something that is not known beforehand")
        if isinstance(function, nn.Module):
            if (found := self._ask_libraries(callee, args, keywords)) is not UNKNOWN:
                return found
            self.facts.assume_unwatched(callee)
            with self._inside(callee):
                if not self.facts.calls_forward(type(function)):
                    raise Unsupported("it calls a module that has a __call__ of its own")
                return self.call(self.attribute(callee, "forward"), args, keywords)
        if has_op(callee, "method"):
            owner = callee.args[:1] if isinstance(function, MethodType) else ()
            function, args = getattr(function, "__func__", function), [*owner, *args]
        elif isinstance(function, MethodType):
            # The module keeps one of its own methods, or a submodule's, under another name.
            owner = attribute(callee, "__self__", function.__self__)
            self.facts.assume_type(callee)
            self.facts.assume_same(attribute(callee, "__func__", function.__func__))
            function, args = function.__func__, [owner, *args]
        elif isinstance(function, functools.partial) and not function.args:
            given = attribute(callee, "keywords", function.keywords)
            self.facts.assume_type(callee)
            self.facts.assume(term("not", attribute(callee, "args")))
            self.facts.assume(term("==", term(tuple, given), tuple(function.keywords)))
            keywords = {name: self.facts.item(given, name) for name in function.keywords} | keywords
            return self.call(attribute(callee, "func", function.func), args, keywords)
        elif holds_state(callee):
            raise Unsupported("it calls a closure")
        elif inspect.isroutine(function) or isinstance(function, type):
            self.facts.assume_same(callee)
        else:
            self.facts.assume_type(callee)
            raise Unsupported("it calls an object")
        if (found := self._ask_libraries(function, args, keywords)) is not UNKNOWN:
            return found
        return self._call_function(function, args, keywords)

    @contextlib.contextmanager
    def _inside(self, module: Term) -> Iterator[None]:
        outer = self.steps.module
        self.steps.module = path_of(module) or outer
        yield
        self.modules_called.append(self.steps.module)
        self.steps.module = outer

    def _call_function(self, function: Any, args: list[Any], keywords: Variables) -> Any:
        if name := vocabulary.name_of(function):
            return self._call_torch(function, name, args, keywords)
        if function in (getattr, hasattr) and not keywords and present(args[0]) is not UNKNOWN:
            owner, name, *default = args[0], self.facts.constant(args[1]), *args[2:]
            if function is hasattr:
                return self.attribute(owner, name, default=NotImplemented) is not NotImplemented
            return self.attribute(owner, name, *default)
        if function is slice and not keywords:
            return term(slice, *args)
        if function is list and len(args) == 1:
            return self.steps.add(term("list", *self._items(args[0])))
        is_name = function is str and len(args) == 1 and is_dtype_of_tensor(args[0])
        if (is_name or function in _PURE_FUNCTIONS) and not keywords:
            return self._call_pure(function, args)
        name = f"{getattr(function, '__module__', '')}:{getattr(function, '__name__', '')}"
        if re.fullmatch(r"(transformers|diffusers)\..*:is_\w+_available", name) and not args:
            return function()
        return self._inline(function, args, keywords)

    def _call_pure(self, function: Any, args: list[Any]) -> Any:
        if function is len and (has_op(args[0], "tuple") or isinstance(args[0], Keywords)):
            return len(args[0] if isinstance(args[0], Keywords) else self._items(args[0]))
        result, values = term(function, *args), [present(argument) for argument in args]
        if function is isinstance:
            is_known = not any(value is UNKNOWN for value in values)
        else:
            is_known = all(is_plain(v) or type(v) in (list, dict) for v in values)
            if not is_known and function is not len and any(map(may_be_tensor, args)):
                raise Unsupported("it reads a tensor's value")
        if not is_known:
            return self.steps.add(result)
        result.now(function(*values))
        return result if any(isinstance(argument, Term) for argument in args) else result.value

    def _call_torch(self, function: Any, name: str, args: list[Any], keywords: Variables) -> Any:
        if isinstance(function, FunctionType):
            self.facts.assume_code(function)
        step = vocabulary.torch_call(name, args, keywords)
        text = f"{{0}}({argument_list(1, args, keywords)})"
        if step.is_data:
            step.spelt(text, function, *args, *keywords.values())
        x = step.args[0]
        if step.is_data:
            self.steps.require_type(x, (tuple, list) if step.op in ("cat", "stack") else Tensor)
        if name == "dropout":
            _, p, training, in_place = step.args
            # An exported graph must keep the dropout, since it may be switched to training.
            exports = term(is_exporting).now(is_exporting())
            if not (self.is_true(p) and (self.is_true(training) or self.is_true(exports))):
                return x
            if self.is_true(in_place):
                raise Unsupported("it works in place")
            return self.steps.add_effect(step)
        if step.op == "attention":  # It may draw random numbers.
            return self.steps.add_effect(step)
        if name in ("relu", "silu"):
            pure = term(name, x, False, is_data=True).spelt("{0}({1})", function, x)
            if self.is_true(step.args[1]):
                return self.steps.overwrite(x, pure, step)
            step = step if isinstance(step.args[1], bool) else pure
        return self.steps.add(step)

    def _inline(self, function: Any, args: list[Any], keywords: Variables) -> Any:
        if (
            isinstance(function, FunctionType)
            and args
            and has_op(args[-1], "star")
            and not keywords
        ):
            # As many as there are parameters left, or else the original code runs.
            items, count = args[-1].args[0], function.__code__.co_argcount - len(args) + 1
            if has_op(items, "input") and not function.__code__.co_flags & inspect.CO_VARARGS:
                args = [*args[:-1], *self.steps.unpack(items, count)]
        is_unpacked = "**" in keywords or any(has_op(argument, "star") for argument in args)
        is_lazy = inspect.isgeneratorfunction(function)
        if not isinstance(function, FunctionType) or is_unpacked or is_lazy:
            raise Unsupported("it calls code that cannot be read")
        if len(self._frames) > _MOST_NESTED_CALLS:
            raise Unsupported("its calls are nested too deeply")
        self.facts.assume_code(function)
        body = definition_of(function).body
        self._frames.append(Frame(function, _bound(function, args, keywords)))
        returned = self.run(body)
        self._frames.pop()
        return returned[0] if returned else None


def _bound(function: FunctionType, args: list[Any], keywords: Variables) -> Variables:
    """Without the function's annotations and `__signature__`, which need not match its code."""
    code = function.__code__
    bare = FunctionType(code, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    bound = inspect.signature(bare).bind(*args, **keywords)
    bound.apply_defaults()
    variables = dict(bound.arguments)
    for name, parameter in bound.signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            variables[name] = _tuple(variables[name])
        elif parameter.kind is parameter.VAR_KEYWORD:
            variables[name] = Keywords(variables[name])
    return variables


def _tuple(items: Sequence[Any]) -> Term:
    result, values = term("tuple", *items), tuple(map(present, items))
    if all(is_plain(value) or isinstance(value, type) for value in values):
        result.now(values)
    return result


def _set_item(tensor: Any, index: Any, value: Any) -> Any:
    tensor[index] = value
    return tensor
