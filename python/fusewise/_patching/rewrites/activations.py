"""A linear layer with a bias, and the activation after it.

self.act(self.linear(x))   →   activate(self.act, project_later(self.linear, x))
"""

import ast
from typing import Any

import torch
import torch.nn.functional as F

import fusewise

from ..._products.common import autocasts
from ..._products.linear_act import unchecked_linear_act
from ..formulas.activations import ONLY_IN_GATES
from ..formulas.neighbours import Projected
from ..operands import is_dense_float
from .body import Body
from .callees import Prepare
from .functions import run


def rewrite(body: Body) -> None:
    for call, activation in list(body.calls("activation")):
        if activation.name in ONLY_IN_GATES:
            continue
        for origin in body.flow.origins(call.args[0]):
            projection = body.callee(origin, "projection")
            if not (isinstance(origin, ast.Call) and projection and projection.has_bias):
                continue
            if body.flow.is_quiet(origin, call) and body.is_free(call):
                body.replace(origin, project_later, projection.prepare, origin.func, origin.args[0])
                args = activation.prepare, call.func, *call.args
                body.replace(call, activate, *args, keywords=call.keywords)
                body.note(call, "linear_act", activation, projection._replace(formula=None))


def project_later(prepare: Prepare, projection: Any, x: Any) -> Any:
    call = prepare(projection, x) if is_dense_float(x) and x.ndim > 0 else None
    return projection(x) if call is None else call


def activate(prepare: Prepare, activation: Any, z: Any, /, *args: Any, **keywords: Any) -> Any:
    if isinstance(z, Projected) and (bias := z.bias) is not None:
        x, weight = z.x, z.weight
        if torch.is_grad_enabled() or autocasts(x):
            # Autocast decides the product's dtype, and for some activations the result's.
            product = F.linear(x, weight)
            if (call := prepare(activation, product, *args, **keywords)) is not None:
                options = {"act": call.name, "beta": call.beta, "out_dtype": call.dtype}
                return fusewise.bias_act(product, bias, **options)
            z = product + bias.to(product.dtype)
        else:
            like = x.new_empty(()).expand(*x.shape[:-1], weight.shape[0])
            call = prepare(activation, like, *args, **keywords)
            if call is not None and call.dtype is x.dtype is bias.dtype:
                return unchecked_linear_act(x, weight, bias, call.name, call.beta)
    z = z.run() if isinstance(z, Projected) else z
    if isinstance(activation, torch.nn.Module):
        return activation(z)
    return run(prepare, activation, z, *args, **keywords)
