"""How the dimensions of an op's arguments relate: all that the vmap and DTensor rules need.

A call works on a space of `rank` axes. An argument's name says how it lies in that space, so a new
op that uses the usual names needs nothing here, unless it reduces over an axis.
"""

from dataclasses import dataclass
from typing import Any

# 1-D tensors that run along `dim`, or else along the last axis.
_VECTORS = {"bias", "weight", "dequant_scale", "shift", "smooth"}
# Tensors with one value for each row, which do not broadcast against the other operands.
_PER_ROW = {"weights", "row_scale"}
_REDUCED_AXIS = {
    "rms_norm": -1,
    "add_rms_norm": -1,
    "normalize_sum": -1,
    "sigmoid_topk": -1,
    "act_quant": -1,
    "multi_add": -2,
}

Axes = tuple[int, ...]


@dataclass(frozen=True)
class Geometry:
    rank: int
    operands: dict[str, Axes]
    """The tensors that hold the data, with the axis of each of their dimensions."""
    parameters: dict[str, Axes]
    """The vectors, and single scales, which lie along no axis."""
    broadcasts: bool
    """Whether an operand may leave out leading axes."""
    result: Axes
    """The axis of each dimension of a result."""
    units: dict[int, int | None]
    """For axes whose elements are not independent: how many belong together, or None for all."""


def geometry(op: str, arguments: dict[str, Any]) -> Geometry:
    """Of a valid call of `op` or of its backward op. Whatever has an `ndim` stands for a tensor."""
    ranks = {name: value.ndim for name, value in arguments.items() if hasattr(value, "ndim")}
    data = {name: n for name, n in ranks.items() if name not in _VECTORS and name != "scale"}
    rank = max(data.values())
    space = tuple(range(rank))
    dim = arguments.get("dim", -1) % max(rank, 1)
    return Geometry(
        rank=rank,
        operands={
            name: space[:n] if name in _PER_ROW else space[rank - n :] for name, n in data.items()
        },
        parameters={
            name: (dim,) if name in _VECTORS and n == 1 else ()
            for name, n in ranks.items()
            if name not in data
        },
        broadcasts=not _PER_ROW & data.keys(),
        result=space[:-2] + space[-1:] if op == "multi_add" else space,
        units=_units(op, arguments, rank, dim),
    )


def _units(op: str, arguments: dict[str, Any], rank: int, dim: int) -> dict[int, int | None]:
    axis = dim
    unit: int | None = 1
    if op in _REDUCED_AXIS:
        axis, unit = rank + _REDUCED_AXIS[op], arguments.get("group_size")
    packed = "up" in arguments and arguments["up"] is None and arguments.get("gated", True)
    if packed and unit is not None:
        # None is swiglu_oai's default, and stands for True.
        interleaved = arguments.get("interleaved", False) is not False
        return {axis: 2 * unit if interleaved else None}
    return {} if unit == 1 else {axis: unit}
