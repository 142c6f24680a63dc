"""A linear layer with a bias, and the activation after it.

self.act(self.linear(x))   →   activate(self.act, project_later(self.linear, x))
"""

import ast
from typing import Any

import torch
import torch.nn.functional as F

import fusewise

from ..._products.common import autocasts
from ..._products.linear_act import linear_act
from ..formulas.activations import ONLY_IN_GATES
from ..formulas.neighbours import Projected
from ..operands import is_dense_float
from .body import Body
from .callees import Prepare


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
    call = prepare(projection, x) if is_dense_float(x) else None
    return projection(x) if call is None else call


def activate(prepare: Prepare, activation: Any, z: Any, /, *args: Any, **keywords: Any) -> Any:
    if isinstance(z, Projected):
        casts = autocasts(z.x.device) and z.x.dtype is not torch.float64
        dtype = torch.get_autocast_dtype(z.x.device.type) if casts else z.x.dtype
        like = z.x.new_empty((), dtype=dtype).expand(*z.x.shape[:-1], z.weight.shape[0])
        call = prepare(activation, like, *args, **keywords)
        if call is not None and call.dtype is dtype:
            return linear_act(*z, act=call.name, beta=call.beta)
        if call is not None and z.bias is not None:  # Autocast widens this activation's result.
            options = {"act": call.name, "beta": call.beta, "out_dtype": call.dtype}
            return fusewise.bias_act(F.linear(z.x, z.weight), z.bias, **options)
        z = z.run()
    call = (
        None
        if isinstance(activation, torch.nn.Module)
        else prepare(activation, z, *args, **keywords)
    )
    return activation(z, *args, **keywords) if call is None or call.in_place else call.run()
