"""Support for runtimes that have no fusewise."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ._ops.registry import formula_of, public_overloads, writes_out


def decompose(
    program: torch.export.ExportedProgram,
    table: Mapping[Any, Callable[..., Any]] | None = None,
) -> torch.export.ExportedProgram:
    """A program in which ATen ops replace every op of fusewise.

    `table` holds further decompositions, such as `torch.export.default_decompositions()`.
    """
    formulas = {op: formula_of(op) for op in public_overloads() if not writes_out(op)}
    return program.run_decompositions({**dict((table or {}).items()), **formulas})
