"""An activation or a gate, with the linear layers around it."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from ..._ops import functions as ops
from ..._options import Act
from ..._products.autocast import autocast, autocasts
from ..._products.gated_linear import unchecked_gated_linear
from ..._products.gated_mlp import unchecked_gated_mlp
from ..._products.linear_act import in_epilogue, may_run_in_epilogue, route_of
from ..._products.linears import linears
from ..._stock_linear import is_stock_weight
from ..match import Found, fusion
from ..operands import are_floats, converts
from ..read.terms import Term, present
from ..sites import for_training, later
from .activations import ONLY_IN_GATES, activated, activation, op_of
from .gates import gate, takes

# Below this many multiplications the host sets the time, and cuBLAS's own bias costs it least.
_FEW_PRODUCTS = 2**32


def is_matrix(weight: Any) -> bool:
    """Whether a product of ours can take this option. FSDP2 will have gathered a DTensor."""
    value = present(weight)
    if not isinstance(value, Tensor):
        return getattr(weight, "op", None) == "transpose" and is_matrix(weight.args[0])
    return is_stock_weight(value) or is_compiling() or type(value).__name__ == "DTensor"


def require_matrices(found: Found, *names: str) -> None:
    found.require(all(found[name] is None or is_matrix(found[name]) for name in names))


def gated_mlp(x: Any, gate: Any, up: Any, down: Any, options: dict[str, Any]) -> Any:
    if not (are_floats(x, gate, up, down) and gate.ndim == 2):
        return None
    if down.dtype is not x.dtype and not autocasts(x):  # A cast lies between, as in T5.
        return None
    # Factors of different widths would broadcast.
    if gate.shape[0] % 2 if up is None else gate.shape != up.shape:
        return None
    return later(unchecked_gated_mlp, x, gate, up, down, options)


@fusion(
    "F.linear(gate(F.linear(X, W), F.linear(X, V) | None, OPTIONS, DTYPE), DOWN)",
    gate,
    through_casts=False,
)
def _gated_mlp(found: Found) -> Term:
    require_matrices(found, "W", "V", "DOWN")
    options = dict(found["OPTIONS"])
    found.require(options.pop("dim", -1) == -1)
    operands = (found[name] for name in ("X", "W", "V", "DOWN"))
    return found.call(f"gated_mlp({options['act']})", gated_mlp, *operands, options)


@for_training
def gated_linear(
    x: Any, up: Any, weight: Any, bias: Any, options: dict[str, Any], dtype: Any
) -> Any:
    """It only saves memory for backward."""
    if not (takes(x, up, options, dtype) and are_floats(x, weight, bias)):
        return None
    return later(unchecked_gated_linear, x, up, weight, bias, {**options, "out_dtype": dtype})


@fusion("F.linear(gate(X, UP, OPTIONS, DTYPE), W, B)", gate, through_casts=False)
def _gated_linear(found: Found) -> Term:
    require_matrices(found, "W")
    operands = (found[name] for name in ("X", "UP", "W", "B", "OPTIONS", "DTYPE"))
    return found.call(f"gated_linear({found['OPTIONS']['act']})", gated_linear, *operands)


def _layer(x: Any, weight: Any, bias: Any) -> Any:
    """The operands of a linear layer as autocast leaves them, if they fit."""
    if not (are_floats(x, weight, bias) and x.ndim > 0 and weight.ndim == 2):
        return None
    x, weight, bias = autocast(x, weight, bias)
    return (x, weight, bias) if bias.dtype is x.dtype and bias.shape == weight.shape[:1] else None


def linear_act(x: Any, weight: Any, bias: Any, act: Act, beta: float, dtype: Any) -> Any:
    if (layer := _layer(x, weight, bias)) is None or not converts(layer[0].dtype, dtype):
        return None
    if dtype is None or dtype is layer[0].dtype:
        is_small = x.is_cuda and not is_compiling() and x.numel() * len(weight) < _FEW_PRODUCTS
        route = route_of(*layer, act=act, for_inference=_bias_in_product if is_small else None)
        return later(route, *layer, act, beta)
    # Autocast widens some activations.
    return ops.bias_act(F.linear(*layer[:2]), layer[2], act=act, beta=beta, out_dtype=dtype)


def _bias_in_product(x: Tensor, weight: Tensor, bias: Tensor, act: Act, beta: float) -> Tensor:
    op, options = op_of(act, beta)
    return op(F.linear(x, weight, bias), *options)


@fusion(activated("F.linear(X, W, B)"), activation, through_casts=False)
def _linear_act(found: Found) -> Term:
    require_matrices(found, "W")
    found.require(found["B"] is not None and found["ACT"] not in ONLY_IN_GATES)
    operands = (found[name] for name in ("X", "W", "B", "ACT", "BETA", "ACT_DTYPE"))
    return found.call(f"linear_act({found['ACT']})", linear_act, *operands)


@for_training
def mlp(x: Any, weight: Any, bias: Any, act: Act, beta: float, down: Any, down_bias: Any) -> Any:
    """Where the second layer's backward can run the activation's, its input is not kept."""
    if not (are_floats(x, down, down_bias) and x.is_cuda):
        return None
    if (layer := _layer(x, weight, bias)) and may_run_in_epilogue(*layer, down, down_bias):
        return later(_two_layers, *layer, act, beta, *autocast(down, down_bias))
    return None


def _two_layers(x: Tensor, weight: Tensor, bias: Tensor, *others: Any) -> Tensor | None:
    act, beta, down, down_bias = others
    if (y := in_epilogue(x, weight, bias, *others)) is not None:
        return y
    if down.ndim != 2 or down_bias is None or down_bias.shape != down.shape[:1]:
        return None
    hidden = route_of(x, weight, bias, act=act)(x, weight, bias, act, beta)
    return linears(hidden, [down], [down_bias])[0]  # For its column sum.


@fusion(
    "F.linear(linear_act(X, W, B, ACT, BETA, None), DOWN, DOWN_B)", linear_act, through_casts=False
)
def _mlp(found: Found) -> Term:
    require_matrices(found, "DOWN")
    operands = (found[name] for name in ("X", "W", "B", "ACT", "BETA", "DOWN", "DOWN_B"))
    return found.call(f"linear_act({found['ACT']})", mlp, *operands)


GATED, PLAIN, TWO_LAYERS = [_gated_mlp, _gated_linear], [_linear_act], [_mlp]
