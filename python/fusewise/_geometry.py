"""How the dimensions of an op's arguments relate: all that the vmap and DTensor rules need."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Geometry:
    operands: tuple[str, ...]
    """The tensors that broadcast against each other, to `rank` dimensions."""
    vectors: tuple[str, ...]
    """The 1-D tensors that run along `dim`."""
    rank: int
    dim: int
    """Counted from the front."""
    packed: bool
    """Whether `dim` holds both inputs of a gate."""


def geometry(arguments: dict[str, Any]) -> Geometry:
    """From an op's arguments by name, in which whatever has an `ndim` stands for a tensor."""
    tensors = [name for name, value in arguments.items() if hasattr(value, "ndim")]
    operands = tuple(name for name in tensors if name not in ("bias", "out"))
    rank = max(arguments[name].ndim for name in operands)
    dim = arguments.get("dim", -1)
    return Geometry(
        operands=operands,
        vectors=("bias",) if "bias" in tensors else (),
        rank=rank,
        dim=dim + rank if dim < 0 else dim,
        packed="up" in arguments and arguments["up"] is None,
    )
