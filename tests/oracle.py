"""The ops as plain formulas that share no code with fusewise. In float64 they are the oracle.

They compute in the dtype they are given, and hold for finite inputs. Neither they nor their
autograd derivatives cancel in the tails.
"""

import math

import torch
import torch.nn.functional as F

import fusewise


def sigmoid(x):
    """Autograd gives torch.sigmoid the derivative y(1 - y), which cancels for large x."""
    e = torch.exp(torch.where(x < 0, x, -x))
    return torch.where(x < 0, e, 1) / (1 + e)


def tanh(x):
    return torch.where(x.abs() < 1, torch.tanh(x), 2 * sigmoid(2 * x) - 1)


def swish(x, beta=1.0):
    return x * sigmoid(beta * x)


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return swish(x, 2 * math.sqrt(2 / math.pi) * (1 + 0.044715 * x * x))
    return x * torch.special.erfc(-x / math.sqrt(2)) / 2


def clamp(x, low, high):
    """Passes no gradient at a bound, whatever the version of torch."""
    return torch.where(x <= low, low, torch.where(x >= high, high, x))


def hardsigmoid(x):
    return torch.where(x <= -3, 0, torch.where(x >= 3, 1, (x + 3) / 6))


def hardswish(x):
    return torch.where(x <= -3, 0, torch.where(x >= 3, x, x * (x + 3) / 6))


_ACTIVATIONS = {
    "abs": torch.abs,
    "sign": torch.sign,
    "neg": torch.neg,
    "step": lambda x: torch.sign(torch.relu(x)),
    "square": torch.square,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "log": torch.log,
    "sin": torch.sin,
    "cos": torch.cos,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "identity": torch.clone,
    "relu": torch.relu,
    "relu2": lambda x: torch.relu(x) ** 2,
    "relu6": lambda x: clamp(x, 0, 6),
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "hardsigmoid": hardsigmoid,
    "hardswish": hardswish,
    "softplus": F.softplus,
    "mish": lambda x: x * tanh(F.softplus(x)),
    "silu": swish,
    "swish": swish,
    "quick_gelu": lambda x: swish(x, 1.702),
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, "tanh"),
}


def activation(name, **options):
    """An op or an `act` by name. One that is not listed above is held to its reference formula."""
    formula = _ACTIVATIONS.get(name) or getattr(fusewise.reference, name, None)
    formula = formula or fusewise.reference._activations.ACTS[name]
    return lambda x: formula(x, **options)


def act_of(act=None, beta=1.0, **_):
    return activation(act or "identity", **({"beta": beta} if act == "swish" else {}))


def add_bias(x, bias=None, dim=-1, **_):
    return x if bias is None else (x.movedim(dim, -1) + bias).movedim(-1, dim)


def bias_act(x, bias, **options):
    return act_of(**options)(add_bias(x, bias, **options))


def gate_operands(x, up=None, bias=None, *, interleaved=False, swap=False, dim=-1, **_):
    if up is None:
        x = add_bias(x, bias, dim).movedim(dim, -1)
        half = x.shape[-1] // 2
        a, b = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
        x, up = a.movedim(-1, dim), b.movedim(-1, dim)
    return (up, x) if swap else (x, up)


def gate_factors(a, b, *, limit=None, limit_after=False, offset=0.0, **options):
    act = act_of(**options)
    if limit is None:
        return act(a), b + offset
    activated = clamp(act(a), -math.inf, limit) if limit_after else act(clamp(a, -math.inf, limit))
    return activated, clamp(b, -limit, limit) + offset


def gated_act(*inputs, **options):
    activated, linear = gate_factors(*gate_operands(*inputs, **options), **options)
    return activated * linear


def addcmul(x, a, b, value=1.0):
    return x + value * a * b


def biased_sigmoid(x, bias):
    p = sigmoid(x)
    return p, p + bias
