"""The unary ops, and an activation after a bias."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._options import Act, Approximate
from ._checks import checked
from ._common import DType, Out, along, clamp, evaluate, rectifier, step_rounding

__all__ = [
    "abs",
    "bias_act",
    "bias_gelu",
    "bias_swish",
    "cos",
    "elu",
    "exp",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "log",
    "mish",
    "neg",
    "quick_gelu",
    "relu",
    "relu2",
    "relu6",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "softplus",
    "sqrt",
    "square",
    "step",
    "swish",
    "tanh",
]


def _swish(x: Tensor, beta: float) -> Tensor:
    return rectifier(lambda v: v * torch.sigmoid(beta * v), x)


def _hardswish(x: Tensor) -> Tensor:
    inner = torch.where(x.abs() >= 3, 0, x)
    return torch.where(x >= 3, x, inner * (inner + 3) / 6)


# 1 + erf and 1 + tanh would cancel for negative x.
def _gelu(x: Tensor) -> Tensor:
    return 0.5 * x * torch.erfc(-math.sqrt(0.5) * x)


def _gelu_tanh(x: Tensor) -> Tensor:
    return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


ACTS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "relu2": lambda x: x.relu().square(),
    "sigmoid": torch.sigmoid,
    "silu": lambda x: _swish(x, 1.0),
    "quick_gelu": lambda x: _swish(x, 1.702),
    "gelu": lambda x: rectifier(_gelu, x, saturated=100),
    "gelu_tanh": lambda x: rectifier(_gelu_tanh, x, saturated=100),
}
GELU_ACTS = {"none": "gelu", "tanh": "gelu_tanh"}


def activation(act: str, beta: float) -> Callable[[Tensor], Tensor]:
    return (lambda x: _swish(x, beta)) if act == "swish" else ACTS[act]


@checked
def abs(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """|x|."""
    return evaluate(torch.abs, (x,), out_dtype, out)


@checked
def sign(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """-1, 0 or 1; 0 for NaN."""
    return evaluate(torch.sign, (x,), out_dtype, out)


@checked
def neg(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """-x."""
    return evaluate(torch.neg, (x,), out_dtype, out)


@checked
def step(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """1 where x > 0, else 0. Its derivative is 0."""
    return evaluate(lambda v: v.sign().relu(), (x,), out_dtype, out)


@checked
def square(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """x²."""
    return evaluate(torch.square, (x,), out_dtype, out)


@checked
def sqrt(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """√x."""
    return evaluate(torch.sqrt, (x,), out_dtype, out)


@checked
def exp(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """eˣ."""
    return evaluate(torch.exp, (x,), out_dtype, out)


@checked
def log(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """The natural logarithm."""
    return evaluate(torch.log, (x,), out_dtype, out)


@checked
def sin(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """The sine."""
    return evaluate(torch.sin, (x,), out_dtype, out)


@checked
def cos(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """The cosine."""
    return evaluate(torch.cos, (x,), out_dtype, out)


@checked
def tanh(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """The hyperbolic tangent."""
    return evaluate(torch.tanh, (x,), out_dtype, out)


@checked
def sigmoid(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """σ(x) = 1 / (1 + e⁻ˣ)."""
    return evaluate(torch.sigmoid, (x,), out_dtype, out)


@checked
def relu(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """max(x, 0)."""
    return evaluate(torch.relu, (x,), out_dtype, out)


@checked
def relu2(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """relu(x)²."""
    return evaluate(ACTS["relu2"], (x,), out_dtype, out)


@checked
def relu6(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """x clamped to [0, 6]."""
    return evaluate(lambda v: clamp(v, 0, 6), (x,), out_dtype, out)


@checked
def leaky_relu(
    x: Tensor, negative_slope: float = 0.01, *, out_dtype: DType = None, out: Out = None
) -> Tensor:
    """x where x > 0, else negative_slope · x."""
    return evaluate(
        lambda v: F.leaky_relu(v, negative_slope) if negative_slope else v.relu(),
        (x,),
        out_dtype,
        out,
    )


@checked
def elu(x: Tensor, alpha: float = 1.0, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """x where x > 0, else alpha · (eˣ - 1)."""
    return evaluate(lambda v: F.elu(v, alpha), (x,), out_dtype, out)


@checked
def hardsigmoid(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """relu6(x + 3) / 6."""
    return evaluate(lambda v: clamp(v + 3, 0, 6) / 6, (x,), out_dtype, out)


@checked
def hardswish(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """x · hardsigmoid(x)."""
    return evaluate(_hardswish, (x,), out_dtype, out)


@checked
def softplus(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """log(1 + eˣ), and x above 20."""
    return evaluate(F.softplus, (x,), out_dtype, out)


@checked
def mish(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """x · tanh(softplus(x))."""
    return evaluate(lambda v: rectifier(F.mish, v), (x,), out_dtype, out)


@checked
def silu(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """x · σ(x)."""
    return evaluate(ACTS["silu"], (x,), out_dtype, out)


@checked
def swish(x: Tensor, beta: float = 1.0, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """x · σ(beta · x), for a positive beta."""
    return evaluate(activation("swish", beta), (x,), out_dtype, out)


@checked
def quick_gelu(x: Tensor, *, out_dtype: DType = None, out: Out = None) -> Tensor:
    """x · σ(1.702 x)."""
    return evaluate(ACTS["quick_gelu"], (x,), out_dtype, out)


@checked
def gelu(
    x: Tensor, approximate: Approximate = "none", *, out_dtype: DType = None, out: Out = None
) -> Tensor:
    """x · Φ(x), or its tanh form with `approximate="tanh"`."""
    return evaluate(ACTS[GELU_ACTS[approximate]], (x,), out_dtype, out)


def _biased(act: str, beta: float, bias: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda x: activation(act, beta)(x + bias)


@checked
def bias_act(
    x: Tensor,
    bias: Tensor,
    *,
    act: Act = "gelu",
    beta: float = 1.0,
    dim: int = -1,
    out_dtype: DType = None,
    round_steps: bool = False,
    out: Out = None,
) -> Tensor:
    """act(x + bias), with a 1-D bias along `dim`. The bias never widens the result.

    `act` is "identity", "relu", "relu2", "sigmoid", "silu", "swish" (with `beta`), "gelu",
    "gelu_tanh" or "quick_gelu". `round_steps` rounds x + bias to x's dtype, as eager does.
    """
    step, function = step_rounding(round_steps, x), activation(act, beta)
    return evaluate(lambda v: function(step(v + along(bias, dim, v))), (x,), out_dtype, out)


@checked
def bias_gelu(
    x: Tensor,
    bias: Tensor,
    *,
    approximate: Approximate = "none",
    out_dtype: DType = None,
    out: Out = None,
) -> Tensor:
    """gelu(x + bias), with one bias for each column."""
    return evaluate(_biased(GELU_ACTS[approximate], 1.0, bias), (x,), out_dtype, out)


@checked
def bias_swish(
    x: Tensor, bias: Tensor, *, beta: float = 1.0, out_dtype: DType = None, out: Out = None
) -> Tensor:
    """swish(x + bias, beta), with one bias for each column."""
    return evaluate(_biased("swish", beta, bias), (x,), out_dtype, out)
