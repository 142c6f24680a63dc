"""How the dimensions of a call's tensors relate: all that the vmap and DTensor rules need.

A call works on a space of `rank` axes, and an input's declared role says how it lies in that space.
"""

from dataclasses import dataclass
from typing import Any

from .._schemas.declarations import Declaration

Axes = tuple[int, ...]


@dataclass(frozen=True)
class Geometry:
    rank: int
    operands: dict[str, Axes]
    """The tensors that differ from row to row, with the axis of each of their dimensions."""
    parameters: dict[str, Axes]
    """The per-column tensors, and single scales, which lie along no axis."""
    missing: dict[str, int]
    """How many leading axes each operand leaves out."""
    broadcasts: bool
    """Whether any operand may decide the result's size along an axis."""
    result: Axes
    """The axis of each dimension of a result."""
    units: dict[int, int | None]
    """For axes whose elements are not independent: how many belong together, or None for all."""


def geometry(op: Declaration, arguments: dict[str, Any]) -> Geometry:
    """Of a valid call. Whatever has an `ndim` stands for a tensor."""
    ranks = {name: arguments[name].ndim for name in op.inputs if hasattr(arguments[name], "ndim")}
    rank = max(ranks[name] for name in op.data if name in ranks)
    space = tuple(range(rank))
    is_image = op.reduced_axis == 1
    dim = arguments.get("dim", 1 if is_image else -1) % max(rank, 1)
    operands: dict[str, Axes] = {}
    parameters: dict[str, Axes] = {}
    for name, n in ranks.items():
        match op.inputs[name]:
            case "data" | "broadcast" | "broadcast_to":
                operands[name] = space[rank - n :]
            case "per_row" | "index":
                operands[name] = space[:n]
            case "per_column":
                parameters[name] = (dim,) * n
            case "per_tensor":
                parameters[name] = ()
    return Geometry(
        rank=rank,
        operands=operands,
        parameters=parameters,
        missing={
            name: 0 if op.inputs[name] in ("per_row", "index") else rank - ranks[name]
            for name in operands
        },
        broadcasts=all(op.inputs[name] == "broadcast" for name in operands),
        result=tuple(axis for axis in space if op.keepdim or axis != rank + op.reduced_axis),
        units=dict.fromkeys(space[1:]) if is_image else _units(op, arguments, rank, dim),
    )


def _units(
    op: Declaration, arguments: dict[str, Any], rank: int, dim: int
) -> dict[int, int | None]:
    axis = dim
    unit: int | None = 1
    if op.reduced_axis:
        axis, unit = rank + op.reduced_axis, arguments.get("group_size")
    packed = op.has_gate and arguments["up"] is None and arguments.get("gated", True)
    if packed and unit is not None:
        # None is swiglu_oai's default, and stands for True.
        interleaved = arguments.get("interleaved", False) is not False
        return {axis: 2 * unit if interleaved else None}
    return {} if unit == 1 else {axis: unit}
