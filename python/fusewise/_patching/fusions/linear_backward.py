"""The gradients of linear layers.

Layers of one input, such as Q, K and V, add up its gradient inside their matrix products. A bias
gets its gradient from our column sum, and under autocast a weight gets its own in float32.
"""

from collections import defaultdict
from typing import Any

import torch
from torch.compiler import is_compiling

from ..._products.autocast import autocast_dtype
from ..._products.linears import linears as linear_nodes
from ..._products.plain_autograd import runs_separately
from ..match import Graph
from ..operands import are_floats
from ..read.terms import Term, call, is_step
from ..sites import for_training, later
from .mlp import is_matrix

LABEL = "faster backward of linear layers"


@for_training
def linears(x: Any, *parameters: Any) -> Any:
    """`parameters` are each layer's weight and bias in turn."""
    if is_compiling() or not are_floats(x, *parameters):
        return None
    weights, biases = parameters[::2], parameters[1::2]
    gains = x.requires_grad and len(weights) > 1
    for weight, bias in zip(weights, biases, strict=True):
        if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            return None
        gains = gains or (bias is not None and bias.requires_grad)
        gains = gains or (weight.requires_grad and autocast_dtype(weight) is not weight.dtype)
    if not gains or x.ndim == 0 or runs_separately(x, *parameters):
        return None
    return later(_through_nodes, x, *parameters)


def _through_nodes(x: Any, *parameters: Any) -> Any:
    results = linear_nodes(x, parameters[::2], parameters[1::2])
    return results if len(results) > 1 else results[0]


def fuse(graph: Graph) -> None:
    layers: dict[Term, list[Term]] = defaultdict(list)
    for step in graph.steps:
        if step.op == "linear" and is_matrix(step.args[1]) and not is_step(step.args[2]):
            layers[step.args[0]].append(step)
    for x, steps in layers.items():
        _, weight, bias = steps[0].args
        is_wide = getattr(weight.value, "dtype", None) is torch.float32 and weight.value.is_cuda
        gains = len(steps) > 1 or bias is not None or is_wide
        if gains and not graph.is_overwritten([x], set(steps)):
            parameters = [parameter for step in steps for parameter in step.args[1:]]
            graph.fuse(LABEL, fused := call(linears, x, *parameters), steps, steps)
            assert fused.fusion is not None
            fused.fusion.modules = frozenset(step.module[:-1] for step in steps)  # For the report.
