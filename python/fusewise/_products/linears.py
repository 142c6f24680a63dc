"""Several linear layers of one input. Its gradient is added up inside the matrix products."""

from collections.abc import Sequence

from torch import Tensor

from .._extension import linears_node
from .autocast import autocast, autocasts


def linears(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Tensor]:
    """Each result has a node of its own. Only for eager mode: ask `runs_separately` first."""
    if autocasts(x):
        x, *cast = autocast(x, *weights, *biases)
        weights, biases = cast[: len(weights)], cast[len(weights) :]
    return linears_node(x, weights, biases)
