"""Support for runtimes that have no fusewise."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ._compat import OpOverload, as_composites
from ._ops.registry import formula_of, public_overloads, writes_out


def decompose(
    program: torch.export.ExportedProgram,
    table: Mapping[Any, Callable[..., Any]] | None = None,
) -> torch.export.ExportedProgram:
    """A program in which ATen ops replace every op of fusewise.

    `table` holds further decompositions, such as `torch.export.default_decompositions()`.
    """
    formulas = {op: formula_of(op) for op in public_overloads() if not writes_out(op)}
    # Functionalisation would hide an op that writes to `out` before a table could replace it.
    with as_composites({op: _writer(op) for op in public_overloads() if writes_out(op)}):
        return program.run_decompositions({**dict((table or {}).items()), **formulas})


def _writer(op: OpOverload) -> Callable[..., None]:
    def write(*args: Any, **keywords: Any) -> None:
        formula_of(op)(*args, **keywords)

    return write
