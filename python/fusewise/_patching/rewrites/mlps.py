"""A whole gated MLP without biases.

    self.down(self.act(self.gate(x)) * self.up(x))
    →   y if (y := whole_mlp(x, ...)) is not None else self.down(...)

The expression stays as the other branch, where the other patterns rewrite it.
"""

import ast
from typing import Any

from torch import Tensor

from ..._products.common import autocasts
from ..._products.gated_mlp import unchecked_gated_mlp
from ..._submodules import does_nothing, weights_without_bias
from ..operands import is_dense_float
from .body import Body
from .callees import Callee, Prepare
from .flow import Binding

_IN_HALVES = ("2, -1", "2, dim=-1", "chunks=2, dim=-1")


def rewrite(body: Body) -> None:
    for down, _ in body.calls("projection"):
        for is_left in (True, False):
            mlp = _Match(body)
            if mlp.read(down, is_left) and mlp.runs_alone(down):
                mlp.fuse(down)
                break


class _Match:
    """Reads an MLP backwards, from its last projection."""

    x: ast.Name
    activation: tuple[ast.Call, Callee]

    def __init__(self, body: Body) -> None:
        self.body, self.flow = body, body.flow
        self.projections: dict[ast.Call, Callee] = {}
        """Down, gate and, unless that is packed, up."""
        self.dropouts: dict[ast.Call, Callee] = {}
        self.assigned: dict[ast.expr, Any] = {}
        """The values of its variables, each with what the variable gets in its place."""
        self.swap = False

    def read(self, down: ast.Call, is_left: bool) -> bool:
        """`is_left` is whether the activation is the left factor."""
        product = self._value(self._input(down))
        while isinstance(product, ast.Call) and (dropout := self.body.callee(product, "dropout")):
            self.dropouts[product] = dropout
            product = self._value(product.args[0])
        if not (isinstance(product, ast.BinOp) and isinstance(product.op, ast.Mult)):
            return False
        factors = [self._value(product.left), self._value(product.right)]
        call, up = factors if is_left else factors[::-1]
        activation = self.body.callee(call, "activation")
        if not (isinstance(call, ast.Call) and activation and activation.formula):
            return False
        options = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
        are_fixed = all(isinstance(option, ast.Constant) for option in options)
        # The activation is asked what it is before its operand exists.
        if activation.formula.inspects_data or not are_fixed:
            return False
        self.activation, gate = (call, activation), self._value(call.args[0])
        if isinstance(gate, ast.Name) and isinstance(up, ast.Name):
            x = other = self._input(self._packed(gate, up))
        else:
            x, other = self._input(gate), self._input(up)
        if not (isinstance(x, ast.Name) and isinstance(other, ast.Name)):
            return False
        self.x = x
        return x.id == other.id and self.flow.reaching[x] == self.flow.reaching[other]

    def _binding(self, node: ast.expr | None) -> Binding | None:
        """That of a variable which is read here and nowhere else."""
        if isinstance(node, ast.Name) and self.flow.is_tracked(node):
            match [*self.flow.reaching[node]]:
                case [binding] if binding.readers == [node]:
                    return binding
        return None

    def _value(self, node: ast.expr | None) -> ast.expr | None:
        while (binding := self._binding(node)) and binding.value:
            node = binding.value
            self.assigned[node] = None
        return node

    def _input(self, call: ast.expr | None) -> ast.expr | None:
        """That of a linear layer without a bias."""
        linear = self.body.callee(call, "projection")
        if not (isinstance(call, ast.Call) and linear) or linear.formula or linear.has_bias:
            return None
        self.projections[call] = linear
        return call.args[0]

    def _packed(self, gate: ast.Name, up: ast.Name) -> ast.expr | None:
        """What the two are the halves of."""
        a, b = self._binding(gate), self._binding(up)
        if not (a and b and a.unpacked and a.unpacked is b.unpacked):
            return None
        match self.flow.parent_of(a.unpacked):
            case ast.Assign(
                [ast.Tuple([ast.Name(), ast.Name(second)])],
                ast.Call(ast.Attribute(whole, "chunk"), args, keywords),
            ) if ", ".join(map(ast.unparse, [*args, *keywords])) in _IN_HALVES:
                self.assigned[a.unpacked], self.swap = (None, None), gate.id == second
                return self._value(whole)
        return None

    def _steps(self, down: ast.Call) -> list[ast.expr]:
        return sorted([*self.assigned, down], key=self.flow.order.index)

    def runs_alone(self, down: ast.Call) -> bool:
        """Whether its steps follow each other, with only lookups in between."""
        flow, steps = self.flow, self._steps(down)
        if not all(flow.runs_straight(step, down) for step in steps[:-1]):
            return False
        own = {node for step in steps for node in ast.walk(step)}
        for node in flow.between(steps[0], down):
            match node:
                case ast.Assign(_, ast.Tuple(values)) if own.issuperset(values):
                    pass
                case ast.Assign(_, value) if value in own:
                    pass
                case ast.Name() | ast.Tuple() | ast.Attribute(ctx=ast.Load()):
                    pass
                case _ if node not in own:
                    return False
        # A further projection of x shares a node with these two, which would then run twice.
        others = (call for call, _ in self.body.calls("projection") if call not in own)
        return all(flow.sources(call.args[0]) != flow.sources(self.x) for call in others)

    def fuse(self, down: ast.Call) -> None:
        call, activation = self.activation
        modules = (
            ast.Tuple([each.func for each in calls], ast.Load())
            for calls in (self.projections, self.dropouts)
        )
        args = self.x, *modules, self.swap, activation.prepare, call.func, *call.args[1:]
        steps = self._steps(down)
        skipped = {step: self.assigned[step] for step in steps[:-1]}
        self.body.bypass(skipped, down, whole_mlp, *args, keywords=call.keywords)
        callees = activation, *self.projections.values(), *self.dropouts.values()
        if not any(callee.obstacle for callee in callees):
            self.body.note(down, f"gated_mlp({activation.name})", activation)
            self.body.mute(steps)


def whole_mlp(
    x: Any,
    projections: tuple[Any, ...],
    dropouts: tuple[Any, ...],
    swap: bool,
    prepare: Prepare,
    activation: Any,
    /,
    *args: Any,
    **keywords: Any,
) -> Tensor | None:
    """None if the steps must run one by one."""
    weights = weights_without_bias(projections)
    if weights is None or not is_dense_float(x):
        return None
    if dropouts and not all(map(does_nothing, dropouts)):
        return None
    # x has the dtype of the activation's operand, unless autocast decides that and the product's.
    call = prepare(activation, x, *args, **keywords)
    if call is None or not (call.dtype is x.dtype or autocasts(x)):
        return None
    down, gate, up = weights[0], weights[1], weights[2] if len(weights) == 3 else None
    # Factors of different widths broadcast.
    if gate.ndim != 2 or (gate.shape[0] % 2 if up is None else gate.shape != up.shape):
        return None
    options = {"act": call.name, "beta": call.beta, "swap": swap}
    return unchecked_gated_mlp(x, gate, up, down, options)
