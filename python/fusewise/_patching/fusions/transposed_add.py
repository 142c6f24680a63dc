"""The add that ends a block whose residual stream is transposed, as after a convolution."""

from typing import Any

from torch import Tensor

from ..._ops import functions as ops
from ..._products.relaid import gains
from ..match import Graph
from ..operands import are_floats, converts
from ..read.terms import has_op
from .add_norm import add_norm


def _plus(stream: Tensor, branch: Any) -> Any:
    if stream.is_contiguous() or not gains(stream):
        return stream + branch
    fits = branch is not None and are_floats(stream, branch) and branch.shape == stream.shape
    return (
        ops.add(stream, branch)
        if fits and converts(stream.dtype, branch.dtype)
        else stream + branch
    )


def fuse(graph: Graph) -> None:
    """It stays an add, which the loop over the blocks may yet take."""
    for step in graph.steps:
        stream = step.args[0] if step.op == "add" and step.operands == step.args else None
        if stream and has_op(stream, "getitem") and has_op(stream.args[0], add_norm):
            step.spelt("{0}({1}, {2})", _plus, *step.args)
