"""Where the value of each variable of a function comes from, and what runs in between."""

import ast
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..source import Unsupported

VIEW_METHODS: tuple[str, ...] = (
    "view",
    "reshape",
    "transpose",
    "unflatten",
    "unsqueeze",
    "squeeze",
    "chunk",
)
# These may return their input too.
VIEW_METHODS += ("to", "type_as", "float", "half", "bfloat16", "contiguous")
_PURE_METHODS = (*VIEW_METHODS, "size", "dim", "tanh", "clone")
_PURE_FUNCTIONS = ("isinstance", "hasattr", "len")
_QUIET = (
    *(ast.Name, ast.Constant, ast.Tuple, ast.List, ast.Slice, ast.Starred, ast.keyword),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp),
    *(ast.Assign, ast.AnnAssign, ast.If, ast.Return, ast.Expr, ast.Pass),
)
# These run at some later time, and see the variables as they are then.
_CLOSURES = (ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.GeneratorExp)
# These do not run their parts once each, from left to right.
_UNORDERED = (ast.Dict, ast.ListComp, ast.SetComp, ast.DictComp)


@dataclass(eq=False)
class Binding:
    """One assignment to a variable."""

    value: ast.expr | None = None
    """None for a parameter, a loop variable, a part of a tuple and the like."""
    unpacked: ast.expr | None = None
    """The tuple that it is a part of."""
    position: int = -1
    readers: list[ast.Name] = field(default_factory=list)


@dataclass(eq=False)
class Branch:
    test: ast.expr | None
    when: bool


Variables = dict[str, frozenset[Binding]]


class Flow:
    def __init__(self, function: ast.FunctionDef, self_name: str) -> None:
        self._self_name = self_name
        self.order: list[ast.AST] = []
        """The nodes, each after its operands."""
        self.reaching: dict[ast.Name, frozenset[Binding]] = {}
        """The assignments whose value a read may see. Globals have none."""
        self._positions: dict[ast.AST, int] = {}
        self._blocks: dict[ast.AST, tuple[object, ...]] = {}
        self._visible: dict[ast.AST, Variables] = {}
        self._parents = {child: node for node in ast.walk(function) for child in _children(node)}
        self._block: tuple[object, ...] = ()
        self._bindings: dict[ast.AST, Binding] = defaultdict(Binding)
        self._unbound = Binding()
        self._untracked = _untracked_names(function)

        parameters = [a for a in ast.walk(function.args) if isinstance(a, ast.arg)]
        self.parameters = {a.arg: self._bindings[a] for a in parameters}
        variables = {node.id: frozenset([self._unbound]) for node in _stores(function)}
        variables |= {name: frozenset([binding]) for name, binding in self.parameters.items()}
        self._variables: Variables = variables
        for statement in function.body:
            self._visit(statement)

    # Questions.

    def sources(self, node: ast.expr) -> frozenset[ast.expr | Binding]:
        """The expressions that may have made the value, or the bindings that have none."""
        if not isinstance(node, ast.Name) or not self.reaching.get(node):
            return frozenset([node])
        return frozenset().union(
            *(
                self.sources(b.value) if b.value and b.position < self._positions[node] else [b]
                for b in self.reaching[node]
            )
        )

    def origins(self, node: ast.expr, tolerated: tuple[str, ...] = ()) -> list[ast.expr]:
        """Those sources whose value goes nowhere else, but to reads of the `tolerated` attributes.

        So they may make a stand-in for it, which only `node` will get.
        """
        if not isinstance(node, ast.Name):
            return [node]
        found = []
        for binding in sorted(self.reaching.get(node, ()), key=lambda b: b.position):
            others = [r for r in binding.readers if r is not node]
            is_private = self.is_tracked(node) and all(
                self._tolerates(r, node, tolerated) for r in others
            )
            if binding.value and is_private and self.leads_to(binding.value, node):
                found += self.origins(binding.value, tolerated)
        return found

    def _tolerates(self, reader: ast.Name, node: ast.Name, tolerated: tuple[str, ...]) -> bool:
        """Any attribute but the dtype runs the stand-in, whose operands may change after `node`."""
        attribute = self.attribute_of(reader)
        return attribute in tolerated and (attribute == "dtype" or self.leads_to(reader, node))

    def is_tracked(self, name: ast.Name) -> bool:
        return name.id not in self._untracked

    def parent_of(self, node: ast.AST) -> ast.AST | None:
        return self._parents.get(node)

    def attribute_of(self, node: ast.expr) -> str | None:
        """`dtype` for the x of `x.dtype`."""
        parent = self.parent_of(node)
        return parent.attr if isinstance(parent, ast.Attribute) else None

    def uses(self, source: ast.expr | Binding) -> list[ast.expr]:
        """The expressions that may have its value, but for those that a variable merely copies."""
        names = [name for name in self.reaching if name in self._positions]
        holders = [source] if isinstance(source, ast.expr) else []
        holders += [name for name in names if name is not source and source in self.sources(name)]
        copies = {binding.value for binding in self._bindings.values()}
        unseen = [name for name in self.reaching if name not in self._positions]
        unseen = [
            n for n in unseen if any(b is source or b.value in holders for b in self.reaching[n])
        ]
        return [holder for holder in holders if holder not in copies] + list(unseen)

    def leads_to(self, first: ast.AST, second: ast.AST) -> bool:
        """Whether the second comes later, with no loop, `with` or `try` around only one of them."""
        if first not in self._positions or not self._positions[first] < self._positions[second]:
            return False
        a, b = ([p for p in self._blocks[n] if isinstance(p, ast.stmt)] for n in (first, second))
        return a == b

    def always_leads_to(self, first: ast.AST, second: ast.AST) -> bool:
        """The same, with no branch around only the second."""
        if not self.leads_to(first, second):
            return False
        return self._blocks[first][: len(self._blocks[second])] == self._blocks[second]

    def runs_straight(self, first: ast.AST, second: ast.AST) -> bool:
        """Whether both run or neither, with no statement between that is there for its effect.

        Nor may `.data` be read between them, since a change through it leaves no trace.
        """
        breaks = ast.Return | ast.Raise | ast.Break | ast.Continue | ast.Expr
        return (
            self.leads_to(first, second)
            and self._blocks[first] == self._blocks[second]
            and not any(
                isinstance(node, breaks) or getattr(node, "attr", None) == "data"
                for node in self.between(first, second)
            )
        )

    def branches_around(self, node: ast.AST) -> tuple[Branch, ...]:
        return tuple(part for part in self._blocks[node] if isinstance(part, Branch))

    def is_quiet(self, first: ast.AST, second: ast.AST) -> bool:
        """Whether nothing between the two can change a tensor."""
        return all(_is_quiet(node, self._self_name) for node in self.between(first, second))

    def detours(self, first: ast.AST, second: ast.AST) -> list[ast.If] | None:
        """The `if`s between the two that are not quiet, provided that all else is."""
        gap = self.between(first, second)
        loud, detours = {node for node in gap if not _is_quiet(node, self._self_name)}, []
        for node in reversed(gap):
            if isinstance(node, ast.If) and node.test in gap:
                inside = loud & {part for statement in node.body for part in ast.walk(statement)}
                detours += [node] * bool(inside)
                loud -= inside
        return None if loud else detours

    def exposed(self, first: ast.AST, second: ast.AST) -> list[str] | None:
        """The variables of the first's time that what is not quiet may get, if that is known."""
        gap, names = self.between(first, second), []
        while gap and _is_quiet(gap[-1], self._self_name):
            gap.pop()
        for node in gap:
            if isinstance(node, _CLOSURES + _UNORDERED):
                return None
            if not isinstance(node, ast.Name):
                continue
            at_first = self._visible[first].get(node.id, frozenset())
            if at_first & self.reaching.get(node, frozenset()):
                if self._unbound in at_first or not self.is_tracked(node):
                    return None
                names.append(node.id)
        return list(dict.fromkeys(names))

    def between(self, first: ast.AST, second: ast.AST) -> list[ast.AST]:
        return self.order[self._positions[first] + 1 : self._positions[second]]

    # The walk.

    def _visit(self, node: ast.AST) -> None:
        match node:
            case ast.Name(_, ast.Load()):
                self._read(node)
            case ast.Name():
                self._assign(node, None)
            case ast.Assign(targets, value):
                self._visit(value)
                for target in targets:
                    self._assign(target, value if len(targets) == 1 else None)
            case ast.AnnAssign(target, _, value):
                if value is not None:
                    self._visit(value)
                    self._assign(target, value)
            case ast.AugAssign(ast.Name(name) as target, _, value):
                self._visit(ast.Name(name, ast.Load()))
                self._visit(value)
                self._assign(target, None)
            case ast.If(test, body, otherwise):
                self._visit(test)
                self._branches(test, body, otherwise)
            case ast.IfExp(test, body, otherwise):
                self._visit(test)
                self._branches(test, [body], [otherwise])
            case ast.BoolOp(_, [first, *rest]) | ast.Compare(first, [_, _, *_], rest):
                self._visit(first)
                self._branches(None, *([part] for part in rest))
            case _ if isinstance(node, _CLOSURES + _UNORDERED):
                for load in _loads(node):
                    self._read(load)
            case ast.stmt() if hasattr(node, "body") or isinstance(node, ast.Match):
                self._irregular(node)
            case _:
                for child in _children(node):
                    self._visit(child)
        self._positions[node], self._blocks[node] = len(self.order), self._block
        self._visible[node] = self._variables
        self.order.append(node)

    def _read(self, name: ast.Name) -> None:
        self.reaching[name] = self._variables.get(name.id, frozenset())
        for binding in self.reaching[name]:
            binding.readers.append(name)

    def _assign(
        self, target: ast.expr, value: ast.expr | None, whole: ast.expr | None = None
    ) -> None:
        match target:
            case ast.Name(name):
                binding = self._bindings[target]
                binding.value, binding.unpacked, binding.position = value, whole, len(self.order)
                self._variables = self._variables | {name: frozenset([binding])}
            case ast.Tuple(parts) | ast.List(parts):
                values = value.elts if isinstance(value, ast.Tuple) else []
                is_pairwise = not any(isinstance(p, ast.Starred) for p in [*parts, *values])
                for index, part in enumerate(parts):
                    paired = values[index] if is_pairwise and len(values) == len(parts) else None
                    self._assign(part, paired, value)
            case _:
                self._visit(target)

    def _branches(self, test: ast.expr | None, *branches: Iterable[ast.AST]) -> None:
        before, outer, ends = self._variables, self._block, []
        for number, branch in enumerate(branches):
            self._variables, self._block = before, (*outer, Branch(test, number == 0))
            for node in branch:
                self._visit(node)
            ends.append(self._variables)
        self._block = outer
        self._variables = {name: frozenset().union(*(end[name] for end in ends)) for name in before}

    def _irregular(self, statement: ast.stmt) -> None:
        """A loop, `with`, `try` or `match`: any assignment in it may reach any of its parts."""
        anywhere = dict(self._variables)
        for store in _stores(statement):
            anywhere[store.id] |= {self._bindings[store]}
        outer = self._block
        for _, part in ast.iter_fields(statement):
            self._variables, self._block = anywhere, (*outer, statement, object())
            for node in part if isinstance(part, list) else [part]:
                if isinstance(node, ast.excepthandler | ast.match_case):
                    self._variables = anywhere
                if isinstance(node, ast.AST):
                    self._visit(node)
        self._variables, self._block = anywhere, outer


def _children(node: ast.AST) -> list[ast.AST]:
    markers = ast.expr_context | ast.operator | ast.unaryop | ast.cmpop
    return [child for child in ast.iter_child_nodes(node) if not isinstance(child, markers)]


def _loads(node: ast.AST) -> list[ast.Name]:
    return [n for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]


def _stores(node: ast.AST) -> list[ast.Name]:
    return [
        n for n in ast.walk(node) if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)
    ]


def _untracked_names(function: ast.FunctionDef) -> set[str]:
    """Those that are read or bound in ways that the walk does not follow."""
    names: set[str] = set()
    for node in (inner for statement in function.body for inner in ast.walk(statement)):
        match node:
            case (
                ast.Yield()
                | ast.YieldFrom()
                | ast.Name("locals" | "eval" | "exec")
                | ast.Call(ast.Name("vars"), [])
            ):
                raise Unsupported("its code yields, or looks at its own variables")
            case ast.Global(declared) | ast.Nonlocal(declared):
                names.update(declared)
            case ast.NamedExpr(ast.Name(name)) | ast.Name(name, ast.Del()):
                names.add(name)
            case ast.alias(name, alias):
                names.add(alias or name.partition(".")[0])
            case _ if isinstance(node, _CLOSURES):
                names.update(name.id for name in _loads(node))
        if isinstance(bound := getattr(node, "name", None), str):
            names.add(bound)
    return names


def _is_quiet(node: ast.AST, self_name: str) -> bool:
    match node:
        case ast.Call(ast.Attribute(ast.Name(owner))) if owner in ("self", self_name):
            return False
        case ast.Call(ast.Attribute(_, method), _, keywords):
            return method in _PURE_METHODS and all(k.arg not in ("out", None) for k in keywords)
        case ast.Call(ast.Name(function)):
            return function in _PURE_FUNCTIONS
        case ast.Attribute(ctx=context) | ast.Subscript(ctx=context):
            return isinstance(context, ast.Load)
    return isinstance(node, _QUIET)
