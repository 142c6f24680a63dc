"""A linear layer with a bias, the activation after it, and a linear layer after that.

self.down(self.act(self.up(x)))
→   project_activation(self.down, activate_later(self.act, project_later(self.up, x)))
"""

import ast
from typing import Any

import torch
import torch.nn.functional as F

import fusewise

from ..._products.common import autocast
from ..._products.linear_act import in_epilogue
from ..formulas.activations import ONLY_IN_GATES
from ..formulas.neighbours import Projected
from ..operands import is_dense_float
from .body import Body
from .callees import Prepare, projected
from .functions import run
from .passing import Activated, pass_through
from .projections import project_with_bias


def rewrite(body: Body) -> None:
    consumers = _consumers(body)
    for call, activation in list(body.calls("activation")):
        if activation.name in ONLY_IN_GATES:
            continue
        for origin in body.flow.origins(call.args[0]):
            projection = body.callee(origin, "projection")
            if not (isinstance(origin, ast.Call) and projection and projection.has_bias):
                continue
            if body.flow.is_quiet(origin, call) and body.is_free(call):
                body.replace(origin, project_later, projection.prepare, origin.func, origin.args[0])
                down, dropouts = consumers.get(call, (None, []))
                waits = down is not None and not _feeds_activation(body, down)
                inspects = activation.formula is None or activation.formula.inspects_data
                args = activation.prepare, inspects, call.func, *call.args
                helper = activate_later if waits else activate
                body.replace(call, helper, *args, keywords=call.keywords)
                body.note(call, "linear_act", activation, projection._replace(formula=None))
                if down is not None and waits:
                    _hand_on(body, down, dropouts)


def _consumers(body: Body) -> dict[ast.expr, tuple[ast.Call, list[ast.Call]]]:
    """For each input of a linear layer with a bias: that layer, and the dropouts on the way."""
    return {
        origin: (down, [dropout for dropout, _ in dropouts])
        for down, projection in body.calls("projection")
        if projection.has_bias and projection.obstacle is None and projection.formula is None
        for origin, dropouts in body.through_dropouts(down.args[0], down)
    }


def _feeds_activation(body: Body, projection: ast.Call) -> bool:
    """Then it is the first layer of the next `linear_act`."""
    calls = body.calls("activation")
    return any(projection in body.flow.origins(call.args[0]) for call, _ in calls)


def _hand_on(body: Body, down: ast.Call, dropouts: list[ast.Call]) -> None:
    for dropout in dropouts:
        body.replace(dropout, pass_through, dropout.func, dropout.args[0])
    if body.is_free(down):
        body.replace(down, project_activation, down.func, down.args[0])
        body.note(down, "bias gradient")


def project_later(prepare: Prepare, projection: Any, x: Any) -> Any:
    call = prepare(projection, x) if is_dense_float(x) and x.ndim > 0 else None
    return projection(x) if call is None else call


def activate_later(
    prepare: Prepare, inspects_data: bool, activation: Any, z: Any, /, *args: Any, **keywords: Any
) -> Any:
    if isinstance(z, Projected) and z.bias is not None:
        # Autocast decides the product's dtype, and for some activations the result's.
        x, weight, bias = autocast(*z)
        # Unless the formula inspects its operand, x will do, although it has another width.
        like = x.new_empty(()).expand(*x.shape[:-1], weight.shape[0]) if inspects_data else x
        call = prepare(activation, like, *args, **keywords)
        if call is not None and bias.dtype is x.dtype:
            if call.dtype is x.dtype:
                return Activated(x, weight, bias, call.name, call.beta)
            options = {"act": call.name, "beta": call.beta, "out_dtype": call.dtype}
            return fusewise.bias_act(F.linear(x, weight), bias, **options)
    z = z.run() if isinstance(z, Projected) else z
    if isinstance(activation, torch.nn.Module):
        return activation(z)
    return run(prepare, activation, z, *args, **keywords)


def activate(*args: Any, **keywords: Any) -> Any:
    y = activate_later(*args, **keywords)
    return y.run() if isinstance(y, Activated) else y


def project_activation(projection: Any, x: Any) -> Any:
    if isinstance(x, Activated):
        down = projected(projection, x.x) if torch.is_grad_enabled() else None
        if down is not None and (y := in_epilogue(*x, down.weight, down.bias)) is not None:
            return y
        x = x.run()
    return project_with_bias(projected, projection, x)
