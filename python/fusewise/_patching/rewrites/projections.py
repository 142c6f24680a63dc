"""The gradients of linear layers.

For projections of one input, such as Q, K and V, the first call computes them all, as one node of
autograd's graph. Its backward adds up the input's gradient inside the matrix products. A layer with
a bias gets such a node too, since that sums the bias's gradient faster.
"""

import ast
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._compat import submodules_of, version_of
from ..._products.common import runs_separately
from ..._products.linears import linears
from ..._submodules import project
from ..formulas.neighbours import Projected
from ..operands import is_dense_float
from .body import Body
from .callees import Prepare, projected


def rewrite(body: Body) -> None:
    groups = defaultdict(list)
    for call, projection in body.calls("projection"):
        is_linear = projection.formula is None and "." not in str(projection.submodule)
        if is_linear and isinstance(call.args[0], ast.Name):
            groups[body.flow.sources(call.args[0])].append((call, projection))
    for (first, projection), *others in groups.values():
        group = [(first, projection)]
        for call, callee in others:
            if body.flow.runs_straight(first, call) and not body.handles(call.func, first, call):
                group.append((call, callee))
        names = tuple(dict.fromkeys(callee.submodule for _, callee in group))
        if len(names) < 2:
            continue
        shared = body.state(SharedInput, ast.Name(body.self_name, ast.Load()), names)
        for call, _ in group:
            body.replace(call, shared.method("project"), call.func, call.args[0])
        if not any(callee.obstacle for _, callee in group):
            body.note(first, "shared input gradient")
    for call, projection in list(body.calls("projection")):
        if projection.has_bias and projection.obstacle is None:
            body.replace(call, project_with_bias, projection.prepare, call.func, call.args[0])
            body.note(call, "bias gradient")
    if any(site.op for site in body.sites):
        for call, _ in list(body.calls("projection")):
            body.replace(call, project, call.func, call.args[0])


def project_with_bias(prepare: Prepare, projection: Any, x: Any) -> Any:
    trains = torch.is_grad_enabled() and not is_compiling() and is_dense_float(x) and x.ndim > 0
    call = prepare(projection, x) if trains else None
    if call is None or call.bias is None or not call.bias.requires_grad or runs_separately(*call):
        return project(projection, x)
    return linears(x, [call.weight], [call.bias])[0]


class SharedInput:
    def __init__(self, module: nn.Module, names: tuple[str, ...]) -> None:
        self._module, self._names = module, names if isinstance(module, nn.Module) else ()
        self._ready: list[tuple[nn.Module, Any, Tensor]] = []
        self._input: tuple[Tensor, int] | None = None

    def project(self, projection: Any, x: Any) -> Any:
        if self._names and torch.is_grad_enabled() and not is_compiling():
            self._project_all(x)
            if self._ready and self._ready[-1][0] is projection:  # Nothing can have changed yet.
                return self._ready.pop()[2]
        if self._input is not None and self._ready:
            (expected, state, y), (source, version) = self._ready.pop(), self._input
            is_same = projection is expected and x is source and version_of(x) == version
            if is_same and torch.is_grad_enabled() and _state(projected(projection, x)) == state:
                return y
        return project(projection, x)

    def _project_all(self, x: Any) -> None:
        submodules, names, self._names = submodules_of(self._module), self._names, ()
        if not (is_dense_float(x) and x.requires_grad and x.ndim > 0) or runs_separately(x):
            return
        projections, states, weights, biases = [], [], [], []
        for name in names:
            projection: Any = submodules.get(name)
            if (call := projected(projection, x)) is None:
                return
            projections.append(projection)
            states.append(_state(call))
            weights.append(call.weight)
            biases.append(call.bias)
        results = linears(x, weights, biases)
        self._ready = list(zip(projections, states, results, strict=True))[::-1]
        self._input = x, version_of(x)


def _state(call: Projected | None) -> Any:
    """It differs once the layer has got a hook, or a parameter has been replaced or changed."""
    if call is None:
        return None
    _, weight, bias = call
    return id(weight), version_of(weight), id(bias), bias is None or version_of(bias)
