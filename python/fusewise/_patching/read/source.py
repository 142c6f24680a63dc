"""From a function to its syntax tree, and from a changed tree back to a function."""

import __future__

import ast
import copy
import functools
import linecache
import warnings
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any


class Unsupported(Exception):
    """The message says why something is left as it is."""


def innermost(function: Any) -> FunctionType:
    """The function inside all its decorators."""
    while isinstance(function, FunctionType) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    if not isinstance(function, FunctionType):
        raise Unsupported("its code is not a Python function")
    return function


def definition_of(function: FunctionType) -> ast.FunctionDef:
    """A tree that is known to compile to the function's code. It is shared: do not change it."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if not text or code.co_name == "<lambda>":
        raise Unsupported("its source is not available")
    if (definition := _verified_definition(code, text)) is None:
        raise Unsupported("its source is not the code that is loaded")
    if _has_private_names(definition):
        raise Unsupported("its code has names that are private to its class")
    return definition


@functools.cache
def _has_private_names(definition: ast.FunctionDef) -> bool:
    """The compiler renames `self.__x` after the class around it."""
    fields = ("id", "attr", "arg", "name")
    names = (getattr(node, field, None) for node in ast.walk(definition) for field in fields)
    return any(name and name.startswith("__") and not name.endswith("__") for name in names)


@functools.lru_cache(maxsize=32)
def _parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except SyntaxError:
        return ast.Module([], [])


@functools.cache
def _verified_definition(code: CodeType, text: str) -> ast.FunctionDef | None:
    statements = _parsed(text).body
    for outer in statements:
        if not _first_line(outer) <= code.co_firstlineno <= (outer.end_lineno or 0):
            continue
        # A call on an imported name has bytecode of its own. Notebooks compile statements singly.
        for unit in ([*_imports(statements), outer], [outer]):
            if code in _code_objects(_compiled(ast.Module(unit, []), code)):
                functions = (n for n in ast.walk(outer) if isinstance(n, ast.FunctionDef))
                return next((f for f in functions if _first_line(f) == code.co_firstlineno), None)
    return None


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def _imports(nodes: list[Any]) -> Iterator[ast.stmt]:
    """Those at the top level of a file, conditional ones too."""
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield node
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            yield from _imports(list(ast.iter_child_nodes(node)))


def _compiled(tree: ast.Module, like: CodeType) -> CodeType:
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return compile(tree, like.co_filename, "exec", flags, dont_inherit=True)


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def redecorated(decorated: Any, inner: FunctionType) -> FunctionType:
    """Copies of a function's decorators, around another function."""
    if not hasattr(decorated, "__wrapped__"):
        return inner
    cells = _cells(decorated)
    holders = [name for name, cell in cells.items() if cell == CellType(decorated.__wrapped__)]
    if not holders:
        raise Unsupported("a decorator hides its code")
    wrapped = redecorated(decorated.__wrapped__, inner)
    twin = _twin(decorated, decorated.__code__, cells | dict.fromkeys(holders, CellType(wrapped)))
    vars(twin)["__wrapped__"] = wrapped
    return twin


def rebuilt(
    function: FunctionType,
    definition: ast.FunctionDef,
    values: Mapping[str, Any],
    filename: str | None = None,
) -> FunctionType:
    """A copy of the function with another definition.

    That finds `values` as variables of an enclosing function. It shares the original's globals,
    and adds nothing to them.
    """
    cells = _cells(function) | {name: CellType(value) for name, value in values.items()}
    # Otherwise its own name would become a variable of the scaffold.
    own_name = "pass" if definition.name in cells else f"global {definition.name}"
    scaffold: Any = ast.parse(f"def enclosing({', '.join(cells)}): {own_name}")
    scaffold.body[0].body.append(definition)
    codes = _code_objects(_compiled(ast.fix_missing_locations(scaffold), function.__code__))
    code = next(code for code in codes if code.co_name == definition.name)
    return _twin(function, code.replace(co_filename=filename or code.co_filename), cells)


def with_body(definition: ast.FunctionDef, body: list[ast.stmt]) -> ast.FunctionDef:
    """A definition with the same parameters, and without decorators and annotations."""
    twin = copy.copy(definition)
    twin.args = copy.deepcopy(definition.args)
    twin.body, twin.decorator_list, twin.returns = body, [], None
    for node in ast.walk(twin.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return twin


def statements_at(line: int, text: str) -> list[ast.stmt]:
    """Parses generated code, which tracebacks will show as that line of the original."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt | ast.expr | ast.keyword):
            node.lineno = node.end_lineno = line
            node.col_offset = node.end_col_offset = 0
    return tree.body


def enclosed(function: FunctionType, name: str) -> Any:
    """The value of a variable of the enclosing function, or None."""
    cell = _cells(function).get(name)
    return cell and cell.cell_contents


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _twin(function: FunctionType, code: CodeType, cells: Mapping[str, CellType]) -> FunctionType:
    closure = tuple(cells[name] for name in code.co_freevars)
    twin = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__module__, twin.__qualname__ = function.__module__, function.__qualname__
    # Not the annotations, which Python 3.14 would evaluate.
    twin.__doc__ = function.__doc__
    vars(twin).update(vars(function))
    return twin
