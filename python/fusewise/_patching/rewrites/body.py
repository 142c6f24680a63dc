"""A function that is being rewritten: what a pattern may ask about it, and do to it."""

import ast
import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._compat import submodule
from .callees import Callee, Role, Site
from .flow import VIEW_METHODS, Flow


def path_of(node: ast.expr) -> tuple[str, ...] | None:
    """The parts of a dotted name."""
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, name) if path := path_of(owner):
            return (*path, name)
    return None


def has_one_argument(call: ast.Call) -> bool:
    return len(call.args + call.keywords) == 1


class Body:
    def __init__(
        self, definition: ast.FunctionDef, self_name: str, callees: Mapping[Any, Callee | None]
    ) -> None:
        """`self_name` is the parameter that holds the module."""
        self._definition = copy.deepcopy(definition)
        self.flow = Flow(self._definition, self_name)
        self.self_name = self_name
        self.sites: list[Site] = []
        self.values: dict[str, Any] = {}
        """The helpers and constants that the new code names."""
        self.shared: dict[ast.AST, State] = {}
        """For a pattern whose sites have a node in common."""
        self._callees = callees
        self._submodules = {path for path, callee in callees.items() if callee and callee.submodule}
        self._replacements: dict[ast.AST, ast.expr] = {}
        self._claimed: set[ast.AST] = set()
        self._wrappers: dict[ast.AST, ast.expr] = {}
        self._bypasses: dict[ast.AST, tuple[ast.expr, ast.expr]] = {}
        self._muted: set[ast.AST] = set()
        self._released: set[str] = set()
        self._prologue: list[ast.stmt] = []
        names = (node.id for node in ast.walk(definition) if isinstance(node, ast.Name))
        self._taken = {*names, *self.flow.parameters}

    # Questions.

    def callee(self, node: Any, *roles: Role) -> Callee | None:
        """That of a call that no pattern has taken yet, if it has one of these roles."""
        if not isinstance(node, ast.Call) or not node.args or node in self._replacements:
            return None
        callee = self._callees.get(path_of(node.func))
        if callee is None or callee.role not in roles or isinstance(node.args[0], ast.Starred):
            return None
        # Only a function's options may follow the data.
        return callee if callee.submodule is None or has_one_argument(node) else None

    def calls(self, *roles: Role) -> Iterator[tuple[ast.Call, Callee]]:
        for node in self.flow.order:
            if isinstance(node, ast.Call) and (callee := self.callee(node, *roles)):
                yield node, callee

    def operations(self, op: type[ast.operator]) -> Iterator[ast.BinOp]:
        for node in self.flow.order:
            if isinstance(node, ast.BinOp) and isinstance(node.op, op) and self.is_free(node):
                yield node

    def is_free(self, node: ast.AST) -> bool:
        return node not in self._replacements and node not in self._claimed

    def calls_submodule(self, node: ast.AST | None) -> bool:
        return isinstance(node, ast.Call) and path_of(node.func) in self._submodules

    def is_option(self, node: Any) -> bool:
        """Whether it is an attribute of the module, and no tensor."""
        path = path_of(node) if isinstance(node, ast.Attribute) else None
        callee = self._callees.get(path)
        return path is not None and (callee is None or callee.role != "tensor")

    def through_dropouts(
        self, node: ast.expr, consumer: ast.AST, tolerated: tuple[str, ...] = ()
    ) -> Iterator[tuple[ast.expr, list[tuple[ast.Call, Callee]]]]:
        """Each origin that can wait for the consumer, with the dropouts that lie on its way."""
        for origin in self.flow.origins(node, tolerated):
            if not self.flow.is_quiet(origin, consumer):
                continue
            if isinstance(origin, ast.Call) and (dropout := self.callee(origin, "dropout")):
                for earlier, dropouts in self.through_dropouts(origin.args[0], origin, tolerated):
                    yield earlier, [*dropouts, (origin, dropout)]
            else:
                yield origin, []

    def makers(self, node: ast.expr) -> list[ast.expr]:
        """The submodules and operators that made a value, if nothing else here can see it."""
        origins, makers = self.flow.origins(node), []
        if len(origins) != len(self.flow.sources(node)):
            return []
        for origin in origins:
            match origin:
                case ast.Call(ast.Attribute(viewed, method)) if method in VIEW_METHODS:
                    found = self.makers(viewed)
                case ast.Call(callee, given, keywords) if self._may_return_input(callee):
                    found = self.makers(given[0]) if len(given) == 1 and not keywords else []
                case _ if isinstance(origin, ast.BinOp) or self.calls_submodule(origin):
                    found = [origin]
                case _:
                    found = []
            if not found:
                return []
            makers += found
        return makers

    def _may_return_input(self, function: ast.expr) -> bool:
        callee = self._callees.get(path_of(function))
        return callee is not None and callee.may_return_input

    def _role(self, function: ast.expr) -> Role | None:
        callee = self._callees.get(path_of(function))
        return None if callee is None else callee.role

    def exposed(self, call: ast.Call, consumer: ast.AST) -> ast.expr | None:
        """What a call must not share its operand with, if it is to wait for the consumer.

        None if it may not wait, since code in between might change that operand in place.
        """
        names: list[str] | None = []
        if not self.flow.is_quiet(call, consumer):
            may_wait = self.makers(call.args[0]) and not self.handles(call.func, call, consumer)
            names = self.flow.exposed(call, consumer) if may_wait else None
        if names is None:
            return None
        return ast.Tuple(
            [ast.Name(n, ast.Load()) for n in names if n != self.self_name], ast.Load()
        )

    def handles(self, callee: ast.expr, first: ast.AST, second: ast.AST) -> bool:
        """Whether code between the two does more than call it, and so may change its weights."""
        path = path_of(callee)
        for node in self.flow.between(first, second):
            is_callee = isinstance(node, ast.Attribute) and path_of(node) == path
            if is_callee and getattr(self.flow.parent_of(node), "func", None) is not node:
                return True
        return False

    def projects(self, node: ast.expr) -> bool:
        """Whether it is the result of a projection, which no one else has."""
        roles = {self._role(m.func) for m in self.makers(node) if isinstance(m, ast.Call)}
        return roles == {"projection"}

    # Changes.

    def note(self, node: ast.AST, op: str, *callees: Callee) -> None:
        if node in self._muted:
            return
        obstacle = next((callee.obstacle for callee in callees if callee.obstacle), None)
        absorbed = tuple(c.submodule for c in callees if c.submodule and c.formula)
        reason = obstacle and f"no {op} while {obstacle}"
        self.sites.append(Site(op, reason, absorbed, self.flow.branches_around(node)))

    def mute(self, nodes: Iterable[ast.AST]) -> None:
        """Keeps later fusions inside them out of the report, since they are only a fallback."""
        self._muted.update(part for node in nodes for part in ast.walk(node))

    def replace(self, node: ast.expr, helper: Any, *args: Any, keywords: Any = ()) -> None:
        """Puts a call in its place. What is not a node is passed as a constant."""
        call = ast.Call(self._node(helper), [self._node(a) for a in args], list(keywords))
        self._replacements[node] = ast.copy_location(call, node)

    def claim(self, node: ast.expr) -> None:
        """For a node that a replacement has swallowed."""
        self._claimed.add(node)

    def wrap(self, node: ast.expr, helper: Any) -> None:
        """Passes its value through the helper, whatever else happens to it."""
        self._wrappers[node] = self._node(helper)

    def bypass(
        self, steps: dict[ast.expr, Any], last: ast.expr, helper: Any, *args: Any, keywords: Any
    ) -> None:
        """Calls the helper before the first step. Its result, unless None, stands for `last`.

        The steps are then skipped, and give the constants that they map to.
        """
        name = self._fresh("_result")
        result = ast.Name(name, ast.Load())
        call = ast.Call(self._node(helper), [self._node(a) for a in args], list(keywords))
        tested: ast.expr = ast.NamedExpr(ast.Name(name, ast.Store()), call)
        for node, value in (*steps.items(), (last, result)):
            test = ast.Compare(tested, [ast.IsNot()], [ast.Constant(None)])
            self._bypasses[node], tested = (test, self._node(value)), result

    def release(self, names: set[str]) -> None:
        """Sets each variable to None after the last statement that names it."""
        self._released |= names

    def state(self, cls: type, *args: Any) -> "State":
        """A new instance of `cls` for each call of the function."""
        name = self._fresh(f"_{cls.__name__.lower()}")
        value = ast.Call(self._node(cls), [self._node(a) for a in args], [])
        statement = ast.Assign([ast.Name(name, ast.Store())], value)
        self._prologue.append(ast.copy_location(statement, self._definition.body[0]))
        return State(name)

    def _node(self, value: Any) -> ast.expr:
        if isinstance(value, ast.expr):
            return value
        if value is None or isinstance(value, bool | str | tuple):
            return ast.Constant(value)  # type: ignore[arg-type]
        name = next((name for name, known in self.values.items() if known is value), None)
        name = name or self._fresh(f"_{value.__name__.strip('_')}")
        self.values[name] = value
        return ast.Name(name, ast.Load())

    def _fresh(self, stem: str) -> str:
        names = (f"{stem}{number or ''}" for number in range(len(self._taken) + 1))
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name

    def _speed_up_lookups(self) -> None:
        """`self.norm` fails as an ordinary attribute first, which takes as long as a small op."""
        for node in self.flow.order:
            if isinstance(node, ast.Call) and self.calls_submodule(node):
                match node.func:
                    case ast.Attribute(ast.Name("self") as module, name):
                        self.replace(node.func, submodule, module, name)

    def finish(self) -> ast.FunctionDef | None:
        """The new definition, unless nothing changed."""
        if not (self._replacements or self._bypasses):
            return None
        self._speed_up_lookups()
        replacer = _Replacer(self._replacements, self._bypasses, self._wrappers)
        definition = replacer.visit(self._definition)
        definition.body[: bool(ast.get_docstring(definition))] = self._prologue
        _insert_releases(definition.body, self._released)
        definition.decorator_list, definition.returns = [], None
        for node in ast.walk(definition.args):
            if isinstance(node, ast.arg):
                node.annotation = None
        return ast.fix_missing_locations(definition)


def _insert_releases(statements: list[ast.stmt], names: set[str]) -> None:
    last = statements[-1]
    for index, statement in reversed(list(enumerate(statements))):
        dead = names & {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        names = names - dead
        if dead and statement is not last:
            targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in sorted(dead)]
            release = ast.Assign(targets, ast.Constant(None))
            statements.insert(index + 1, ast.copy_location(release, statement))


class State(NamedTuple):
    variable: str

    @property
    def node(self) -> ast.expr:
        return ast.Name(self.variable, ast.Load())

    def method(self, name: str) -> ast.expr:
        return ast.Attribute(self.node, name, ast.Load())


@dataclass
class _Replacer(ast.NodeTransformer):
    replacements: dict[ast.AST, ast.expr]
    bypasses: dict[ast.AST, tuple[ast.expr, ast.expr]]
    wrappers: dict[ast.AST, ast.expr]

    def visit(self, node: ast.AST) -> Any:
        new: Any = self.generic_visit(self.replacements.get(node, node))
        if node in self.bypasses:
            test, value = self.bypasses[node]
            new = ast.copy_location(ast.IfExp(self.visit(test), value, new), node)
        if node in self.wrappers:
            return ast.copy_location(ast.Call(self.wrappers[node], [new], []), node)
        return new
