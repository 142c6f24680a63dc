"""Ties a hand-written fusion to the code of a library that it stands in for.

A probe shows that two functions agree for the options that it tried. This shows that there are no
others: the code may have no option and no constant that the fusion was not written for.
"""

import ast
from collections.abc import Collection
from types import FunctionType
from typing import Any

from ..read.facts import Obstacle
from ..read.source import definition_of


def require_known(
    function: Any, known: Collection[Any], *, parameters: bool = False, constants: bool = True
) -> None:
    """`known` holds attributes of `self`, constants, and if asked for, names of parameters."""
    definition = definition_of(function)
    used: list[Any] = [
        a.arg for a in ast.walk(definition.args) if isinstance(a, ast.arg) and parameters
    ]
    for statement in definition.body[bool(ast.get_docstring(definition)) :]:
        for node in ast.walk(statement):
            match node:
                case ast.Attribute(ast.Name("self"), name):
                    used.append(name)
                case ast.Constant(value) if constants and value not in (None, ..., 0, 1, 2):
                    used.append(value)
    for word in used:
        if word not in known:
            raise Obstacle(f"{function.__name__} uses {word!r}, which is new to fusewise")


def is_defined_in(function: Any, module: str, name: str | None = None) -> bool:
    """By its own globals and code, since a wrapper has the names of what it wraps."""
    is_there = isinstance(function, FunctionType) and function.__globals__.get("__name__") == module
    return is_there and name in (None, function.__code__.co_name)
