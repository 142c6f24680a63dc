"""Support for runtimes that have no fusewise."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import OpOverload

from ._ops.registry import formula_of, public_overloads


def decompose(
    program: torch.export.ExportedProgram,
    table: Mapping[Any, Callable[..., Any]] | None = None,
) -> torch.export.ExportedProgram:
    """A program in which ATen ops replace every op of fusewise.

    `table` holds further decompositions, such as `torch.export.default_decompositions()`.
    """
    formulas = {op: formula_of(op) for op in public_overloads() if not op._schema.is_mutable}
    with _writers_as_composites():
        return program.run_decompositions({**dict((table or {}).items()), **formulas})


@contextmanager
def _writers_as_composites() -> Iterator[None]:
    """Functionalisation would hide an op that writes to `out` before a table could replace it."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    writers = [op for op in public_overloads() if op._schema.is_mutable]
    for op in writers:
        op.py_impl(key)(_writer(op))
    try:
        yield
    finally:
        for op in writers:
            del op.py_kernels[key]
            op._dispatch_cache.clear()


def _writer(op: OpOverload) -> Callable[..., None]:
    def write(*args: Any, **keywords: Any) -> None:
        formula_of(op)(*args, **keywords)

    return write
