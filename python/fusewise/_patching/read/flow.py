"""What the statements after a stretch do with its variables."""

import ast
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from .terms import METADATA
from .vocabulary import ALIASES

Names = frozenset[str]
_LOOPS = (ast.For, ast.While)


@functools.lru_cache(maxsize=4096)
def names_read(node: ast.AST) -> Names:
    found = {n.id for n in _names(node) if not isinstance(n.ctx, ast.Store)}
    targets = (n.target for n in ast.walk(node) if isinstance(n, ast.AugAssign))
    return frozenset(found | {target.id for target in targets if isinstance(target, ast.Name)})


def names_set(node: ast.AST) -> Names:
    return frozenset(name.id for name in stores_in(node))


def stores_in(node: ast.AST) -> list[ast.Name]:
    return [name for name in _names(node) if not isinstance(name.ctx, ast.Load)]


def _names(node: ast.AST) -> Iterator[ast.Name]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Name))


def set_again(statements: Sequence[ast.stmt], stores: Iterable[ast.Name]) -> dict[str, int]:
    """The earlier variables that these replace, each with the line by which they have."""
    earlier = {name.id for name in stores if name.lineno < statements[0].lineno}
    return {
        name: statement.end_lineno or statement.lineno
        for statement in statements
        for name in sorted(names_set(statement) & earlier)
    }


def root_of(node: Any) -> str | None:
    """The variable at the start of `a.b[0].c`, or of a view such as `a.view(-1)`."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(_, name) if name in METADATA:
            return None
        case ast.Attribute(owner) | ast.Subscript(owner):
            return root_of(owner)
        case ast.Call(ast.Attribute(owner, method)) if method in (*ALIASES, "view", "detach"):
            return root_of(owner)
    return None


def is_quiet(node: ast.AST, module: str, keywords: str | None) -> bool:
    """Whether it only looks at other variables than the module. `keywords` is the `**` one."""
    for part in ast.walk(node):
        match part:
            case ast.Call(ast.Name("len" | "isinstance")):
                pass
            case ast.Call(ast.Attribute(ast.Name(name), "get")) if name == keywords:
                pass
            case ast.Call() | ast.comprehension():
                return False
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                return False
    return module not in names_read(node)


def live_before(statements: Sequence[ast.stmt], live: Names) -> Names:
    """The variables that may be read before they are set, if `live` are those at the end."""
    for statement in reversed(statements):
        match statement:
            case ast.If(test, body, otherwise):
                live = names_read(test) | live_before(body, live) | live_before(otherwise, live)
            case ast.For(_, head, body, otherwise) | ast.While(head, body, otherwise):
                live |= names_read(head) | live_before(body, live) | live_before(otherwise, live)
            case ast.Return():
                live = names_read(statement)
            case ast.Assign(targets):
                live = live.difference(*map(names_set, targets)) | names_read(statement)
            case _:
                live |= names_read(statement)
    return live


class Later(NamedTuple):
    """What comes after a point in a function."""

    statements: tuple[ast.stmt, ...]
    """Those that are sure to come next, if nothing returns."""
    live_at_end: Names
    live: Names
    """The variables that may still be read."""
    always_live: Names
    """Those that a closure, a handler or a jump may read at any time."""

    @classmethod
    def at_return(cls, captured: Names) -> "Later":
        """Only closures come then, as a hook or a checkpoint does in backward."""
        return cls((), captured, captured, captured)

    def before(self, statement: ast.stmt) -> "Later":
        live = live_before([statement], self.live) | self.always_live
        return self._replace(statements=(statement, *self.statements), live=live)

    def inside(self, statement: ast.stmt) -> "Later":
        """At the end of the blocks of a statement that this follows."""
        if isinstance(statement, ast.If):
            return self
        live, always = self.live, self.always_live
        if not isinstance(statement, ast.With):
            live = live | self.before(statement).live
            jumps = any(isinstance(n, ast.Break | ast.Continue) for n in ast.walk(statement))
            always = live if jumps or not isinstance(statement, _LOOPS) else always
        return Later((), live, live, always)

    def only_rejoins(self, residuals: Iterable[str], branch: Iterable[str]) -> bool:
        """Whether the residuals are used only to be added to what is made from the branch."""
        left = _rejoin(self.statements, set(residuals), set(branch))
        return left is not None and not left & (self.live_at_end | self.always_live)

    def only_returns_logits(self, name: str) -> bool:
        """As `logits` of an output or a dict, or in a tuple that is only returned."""
        allowed: set[ast.AST] = set()
        nodes = [node for statement in self.statements for node in ast.walk(statement)]
        kept = frozenset().union(*(names_read(node) for node in nodes if _uses_values(node)))
        for node in nodes:
            match node:
                case ast.Return(ast.Call(ast.Name(), _, keywords)):
                    allowed.update(k.value for k in keywords if str(k.arg).endswith("logits"))
                case ast.Return(ast.Dict(keys, values)):
                    pairs = zip(keys, values, strict=True)
                    allowed.update(v for k, v in pairs if getattr(k, "value", None) == "logits")
                case ast.Return(ast.Tuple([_, _, *_] as items)):
                    allowed.update(items)
                case ast.Assign([ast.Name(result)], ast.BinOp(ast.Tuple([first]), ast.Add())):
                    allowed.update([] if result in kept else [first])
        reads = {node for node in nodes if isinstance(node, ast.Name) and node.id == name}
        return reads <= allowed and name not in self.live_at_end | self.always_live


def _uses_values(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript | ast.Attribute | ast.Call)


def _rejoin(statements: Sequence[ast.stmt], residuals: set[str], branch: set[str]) -> Any:
    """The variables that hold a residual afterwards, or None if one has had another use."""
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(target)], ast.Name(source)) if source in residuals:
                residuals = residuals | {target}
            case ast.If(test, body, otherwise):
                ends = [_rejoin(block, residuals, branch) for block in (body, otherwise)]
                if None in ends or not _only_adds(test, residuals, branch):
                    return None
                residuals = ends[0] | ends[1]
            case _:
                if not _only_adds(statement, residuals, branch):
                    return None
                if isinstance(statement, ast.Return):
                    return set()
                if isinstance(statement, ast.Assign):
                    residuals = residuals.difference(*map(names_set, statement.targets))
                if names_read(statement) & branch:
                    branch |= names_set(statement)
        if not residuals:
            break
    return residuals


def _only_adds(node: ast.AST, residuals: set[str], branch: set[str]) -> bool:
    if not names_read(node) & residuals:
        return True
    allowed: set[ast.AST] = set()
    for part in ast.walk(node):
        match part:
            case ast.BinOp(left, ast.Add(), right):
                allowed.update(
                    a for a, b in ((left, right), (right, left)) if names_read(b) & branch
                )
            case ast.Attribute(tensor, name) if name in (*METADATA, "size"):
                allowed.add(tensor)
            case ast.AugAssign(ast.Name(name)) if name in residuals:
                return False
    reads = (n for n in _names(node) if n.id in residuals and not isinstance(n.ctx, ast.Store))
    return allowed.issuperset(reads)


def children_in_place(module: nn.Module) -> Names:
    """Such as an `nn.ReLU(inplace=True)`."""
    children = module.named_children()
    return frozenset(name for name, child in children if vars(child).get("inplace") is True)


class Overwrites:
    """Where a function changes a variable's tensor in place, or that of a view of it."""

    def __init__(self, body: Sequence[ast.stmt], in_place: Names) -> None:
        """`in_place` has the names of the submodules that work so."""
        self._nodes: list[Any] = [node for statement in body for node in ast.walk(statement)]
        self._loops = [node for node in self._nodes if isinstance(node, _LOOPS)]
        self._writes = [
            (name, node) for node in self._nodes for name in _written_by(node, in_place) if name
        ]
        self._aliases = [
            (source, names_set(target))
            for node in self._nodes
            if isinstance(node, ast.Assign) and (source := root_of(node.value))
            for target in node.targets
        ]

    def after(self, line: int, also: Iterable[str] = ()) -> Names:
        """The variables whose tensors may change from this line on, as may those of `also`."""
        loops = (loop for loop in self._loops if loop.lineno <= line <= (loop.end_lineno or 0))
        line = min((line, *(loop.lineno for loop in loops)))
        names = {*also, *(name for name, node in self._writes if node.end_lineno >= line)}
        count = 0
        while len(names) > count:
            count = len(names)
            for source, targets in self._aliases:
                if source != "self" and names & {source, *targets}:
                    names |= {source, *targets}
        return frozenset(names)

    def reach_a_callee(self, also: Iterable[str]) -> bool:
        """Whether a tensor is passed to a call, and may change afterwards."""
        if not (self._writes or also):
            return False
        for node in self._nodes:
            if isinstance(node, ast.Call) and root_of(node.func) not in ("torch", "F", "len"):
                passed = {
                    root_of(x) for x in (*node.args, *(k.value for k in node.keywords if k.arg))
                }
                if passed & self.after(node.lineno, also):
                    return True
        return False


def _written_by(node: Any, in_place: Names) -> list[str | None]:
    match node:
        case ast.AugAssign(_, _, ast.Tuple() | ast.List() | ast.JoinedStr()):
            return []
        case ast.AugAssign(ast.Subscript(_, ast.Constant(str()))) | ast.Subscript(
            _, ast.Constant(str())
        ):
            return []
        case ast.AugAssign(target) | (ast.Subscript(ctx=ast.Store()) as target):
            return [] if root_of(target) == "self" else [root_of(target)]
        case ast.Call(ast.Attribute(owner, name), args) if name[-1] == "_" and name[0] != "_":
            return [
                root_of(owner),
                *map(root_of, args[:1] if root_of(owner) in ("torch", "F") else ()),
            ]
        case ast.Call(ast.Attribute(_, name), [x]) if name in in_place:
            return [root_of(x)]
        case ast.Call(ast.Attribute(_, name), [x, *_, ast.Constant(True)]) if name.endswith("lu"):
            return [root_of(x)]
        case ast.Call(_, args, keywords):
            written = [k.value for k in keywords if k.arg == "out"]
            written += args[:1] if any(k.arg == "inplace" for k in keywords) else []
            return list(map(root_of, written))
    return []
