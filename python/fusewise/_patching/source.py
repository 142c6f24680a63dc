"""From a function to its syntax tree, and from a changed tree back to a function."""

import __future__

import ast
import functools
import linecache
import re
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
    return re.search(r"(?<!\w)__\w*(?<!__)(?!\w)", ast.unparse(definition)) is not None


@functools.lru_cache(maxsize=8)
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


def rebuilt(function: Any, definition: ast.FunctionDef, values: Mapping[str, Any]) -> FunctionType:
    """A copy of the function, inside copies of its decorators, with another body.

    The body finds `values` as variables of an enclosing function. It shares the original's globals,
    and adds nothing to them.
    """
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    attributes = dict(vars(function))
    if hasattr(function, "__wrapped__"):
        inner = function.__wrapped__
        holders = [name for name, cell in cells.items() if cell == CellType(inner)]
        if not holders:
            raise Unsupported("a decorator hides its code")
        attributes["__wrapped__"] = rebuilt(inner, definition, values)
        cells |= dict.fromkeys(holders, CellType(attributes["__wrapped__"]))
        code = function.__code__
    else:
        cells |= {name: CellType(value) for name, value in values.items()}
        code = _code_of(definition, list(cells), function.__code__)
    closure = tuple(cells[name] for name in code.co_freevars)
    twin = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(twin, name, getattr(function, name))
    vars(twin).update(attributes)
    return twin


def _code_of(definition: ast.FunctionDef, free: list[str], like: CodeType) -> CodeType:
    # Otherwise its own name would become a variable of the scaffold.
    own_name = "pass" if definition.name in free else f"global {definition.name}"
    scaffold: Any = ast.parse(f"def enclosing({', '.join(free)}): {own_name}")
    scaffold.body[0].body.append(definition)
    codes = _code_objects(_compiled(ast.fix_missing_locations(scaffold), like))
    return next(code for code in codes if code.co_name == definition.name)
