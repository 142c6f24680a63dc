"""The loop over a model's blocks, where the add that ends one joins the first norm of the next.

A block has a second version that takes its input as two addends, and gives its result as two:

    for block in self.blocks:           addend = None
        h = block(h, mask)         →    for block in self.blocks:
    h = self.norm(h)                        h, addend = call_block(block, h, addend, mask)
                                        if addend is not None:
                                            h = h + addend
                                        h = self.norm(h)

The sum is made before any other code can run.
"""

import ast
import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .emit import Namespace
from .match import RETURNED, Graph
from .read.flow import Names, names_read
from .read.source import statements_at
from .read.steps import Steps
from .read.terms import has_op, term


def with_joined_loops(
    body: Sequence[ast.stmt],
    names: Namespace,
    captured: Names,
    caller_for: Callable[[ast.expr], Any],
) -> list[ast.stmt]:
    """`caller_for` takes the list of blocks, and gives `call_block` if they can be joined."""
    result: list[ast.stmt] = []
    for statement in body:
        loop = _Loop.of(statement)
        if loop and loop.stream not in captured and (caller := caller_for(loop.container)):
            result += loop.joined(names.fresh("_addend"), names.constant(caller))
        else:
            result.append(statement)
    return result


class _Loop:
    def __init__(self, loop: ast.For, block: str, container: ast.expr) -> None:
        self._loop, self._block, self.container = loop, block, container
        calls = filter(None, map(self._stream_of, ast.walk(loop)))
        self.stream: str = next(calls, "")

    @classmethod
    def of(cls, statement: ast.stmt) -> "_Loop | None":
        match statement:
            case ast.For(ast.Name(block), container, _, []) | ast.For(
                ast.Tuple([ast.Name(), ast.Name(block)]),
                ast.Call(ast.Name("enumerate"), [container], []),
                _,
                [],
            ):
                loop = cls(statement, block, _whole(container))
                if loop.stream and all(map(loop._may_run_between, statement.body)):
                    return loop
        return None

    def _stream_of(self, node: ast.AST) -> str | None:
        """The h of `h = block(h, ...)`, where the other arguments are at hand."""
        match node:
            case ast.Assign([ast.Name(h)], ast.Call(ast.Name(callee), [ast.Name(x), *args], named)):
                if (callee, x) == (self._block, h) and _are_quiet([*args, *named], h):
                    return h
        return None

    def _may_run_between(self, statement: ast.stmt) -> bool:
        head = statement.test if isinstance(statement, ast.If) else statement
        return self._stream_of(statement) == self.stream or _are_quiet([head], self.stream)

    def joined(self, addend: str, caller: str) -> list[ast.stmt]:
        loop = copy.copy(self._loop)
        loop.body = self._joined(loop.body, addend, caller)
        start = statements_at(loop.lineno, f"{addend} = None")
        return [*start, loop, *summing(loop.end_lineno or 0, self.stream, addend)]

    def _joined(self, body: list[ast.stmt], addend: str, caller: str) -> list[ast.stmt]:
        result, h = [], self.stream
        for original in body:
            statement: Any = copy.copy(original)
            if not self._may_run_between(statement):
                result += summing(statement.lineno, h, addend)
            elif isinstance(statement, ast.If):
                statement.body = self._joined(statement.body, addend, caller)
                statement.orelse = self._joined(statement.orelse, addend, caller)
            elif self._stream_of(statement):
                call = statement.value
                text = f"{h}, {addend} = {caller}({self._block}, {h}, {addend})"
                (statement,) = statements_at(statement.lineno, text)
                statement.value.args += call.args[1:]
                statement.value.keywords = call.keywords
            result.append(statement)
        return result


def _whole(blocks: ast.expr) -> ast.expr:
    match blocks:
        case ast.Subscript(whole, ast.Slice()) | ast.Call(ast.Attribute(whole, "values"), [], []):
            return whole
    return blocks


def _are_quiet(nodes: Sequence[ast.AST], stream: str) -> bool:
    """Whether they call and change nothing, stay in the loop, and have no need of the sum."""
    kinds = (ast.Call, ast.Return, ast.Raise, ast.With, ast.AugAssign)
    for part in (part for node in nodes for part in ast.walk(node)):
        is_stream = isinstance(part, ast.Name) and part.id == stream
        stores = isinstance(part, ast.Attribute | ast.Subscript) and type(part.ctx) is not ast.Load
        if is_stream or stores or isinstance(part, kinds):
            return False
    return True


def summing(line: int, stream: str, addend: str) -> list[ast.stmt]:
    text = f"if {addend} is not None:\n {stream} = {stream} + {addend}\n {addend} = None"
    return statements_at(line, text)


def taking_addends(definition: ast.FunctionDef, addend: str) -> ast.FunctionDef | None:
    """A block's forward in its second version, given a definition that it may change."""
    parameters, (*body, last) = definition.args, definition.body
    returns = [n for statement in body for n in ast.walk(statement) if isinstance(n, ast.Return)]
    if len(parameters.args) < 2 or parameters.posonlyargs or returns:
        return None
    if not isinstance(last, ast.Return) or not last.value or not names_read(last):
        return None
    both = ast.copy_location(ast.Tuple([last.value, ast.Constant(None)], ast.Load()), last)
    last = ast.copy_location(ast.Return(both), last)
    definition.body = [*summing(definition.lineno, parameters.args[1].arg, addend), *body, last]
    parameters.args.insert(1, ast.arg(addend))
    return definition


def return_addends(graph: Graph, steps: Steps) -> bool:
    """Leaves the last add of a block to its caller, and says whether there was one."""
    result: Any = graph.outputs.get(RETURNED)
    total: Any = result.args[0] if has_op(result, "tuple") else None
    if not has_op(total, "add") or graph.users[total] != [result]:
        return False
    steps.require_type(total.args[1], Tensor)  # The caller would take None for no addend.
    graph.outputs[RETURNED] = term("tuple", *total.args)
    return True
