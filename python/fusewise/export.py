"""Support for runtimes that have no fusewise."""

from collections.abc import Callable
from typing import Any

from torch._ops import OpOverload

from ._registry import formula_of, public_overloads


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """A table for `ExportedProgram.run_decompositions` that replaces every op with ATen ops."""
    return {op: _decomposition(op) for op in public_overloads()}


def _decomposition(op: OpOverload) -> Callable[..., Any]:
    formula = formula_of(op)
    if not op._schema.is_mutable:
        return formula

    def write(*args: Any, **keywords: Any) -> None:
        formula(*args, **keywords)

    return write
