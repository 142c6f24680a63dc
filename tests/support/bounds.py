"""The documented error bounds of the activations, and the assertions that hold results to them."""

import math
from typing import NamedTuple

import torch

FLUSHED_BELOW = 2.0**-100
ORACLE_UNDERFLOW = 2.0**-1022

# No bound is documented for float64. It gets float32's, in units of 64 of its own ulp, which
# leaves room for the oracle's rounding and none for a step computed in float32.
FLOAT64_UNIT = 2.0**-46

# An activation that is in none of these sets gets the widest bound.
EXACT = {"identity", "relu", "relu6", "abs", "sign", "neg", "step"}
WITHOUT_EXPONENTIAL = EXACT | {"square", "sqrt", "log", "sin", "cos", "relu2", "leaky_relu"}
WITHOUT_EXPONENTIAL |= {"hardsigmoid", "hardswish"}
UNCONDITIONED = WITHOUT_EXPONENTIAL | {"exp", "tanh", "elu"}
# In float32 these have no term for their condition number either, unless a case is `conditioned`.
VALUE_ULPS = {"sigmoid": 4, "silu": 4, "softplus": 4, "mish": 5, "gelu": 8}
DERIVATIVE_ULPS = {"sigmoid": 8, "tanh": 8, "softplus": 8, "elu": 8}


class Bounded(NamedTuple):
    exact: torch.Tensor  # In float64.
    error: torch.Tensor  # How far from it a result may be.


def ulp(exact, dtype):
    info = torch.finfo(dtype)
    magnitude = exact.abs().clamp(info.tiny, info.max)
    power = (magnitude.view(torch.int64) & (0x7FF << 52)).view(torch.float64)
    return power * (FLOAT64_UNIT if dtype == torch.float64 else info.eps)


def rounding(dtype, terms=1):
    """The error of arithmetic on the way to a result of `dtype`, relative to its terms."""
    unit = FLOAT64_UNIT if dtype == torch.float64 else 2.0**-23
    return 4 * unit * math.log2(max(terms, 2))


def with_derivatives(function, x):
    """f, f' and f''."""
    x = x.detach().requires_grad_()
    found = [function(x)]
    for _ in range(2):
        last, slope = found[-1], None
        if last.requires_grad:
            (slope,) = torch.autograd.grad(last.sum(), x, create_graph=True, allow_unused=True)
        found.append(torch.zeros_like(x) if slope is None else slope)
    return [f.detach() for f in found]


def activation_bounds(name, function, x, dtype, x_error=0.0, conditioned=False):
    """The value and the derivative at a float64 x, which may itself be off by `x_error`."""
    value, slope, curvature = with_derivatives(function, x)
    own = rounding(dtype) * x.abs()
    short = dtype.itemsize == 2

    def bounded(exact, ulps, next_derivative, conditioning):
        error = ulps * ulp(exact, dtype) if name not in EXACT else torch.zeros_like(exact)
        error += ((conditioning + x_error) * next_derivative.abs()).nan_to_num(0, 0)
        if name not in WITHOUT_EXPONENTIAL:
            error = torch.where(exact.abs() < FLUSHED_BELOW, error.maximum(exact.abs()), error)
            error += ORACLE_UNDERFLOW
        return Bounded(exact, error)

    if short:
        return bounded(value, 1, slope, 0), bounded(slope, 1, curvature, own)
    tight = dtype == torch.float32 and not conditioned
    unconditioned = name in UNCONDITIONED or (tight and name in VALUE_ULPS)
    value_bound = bounded(value, VALUE_ULPS.get(name, 4), slope, 0 if unconditioned else own)
    if tight and name in DERIVATIVE_ULPS:
        return value_bound, bounded(slope, DERIVATIVE_ULPS[name], curvature, 0)
    return value_bound, bounded(slope, 16, curvature, own)


def outside(actual, expected):
    """Where `actual` breaks its bound. It may overflow if the bound reaches past its dtype."""
    exact, error = expected
    got = actual.detach().cpu().double()
    overflowed = got.isinf() & (got.sign() * exact + error > torch.finfo(actual.dtype).max)
    within = (got - exact).abs() <= error
    return ~(within | overflowed | (got == exact) | (got.isnan() & exact.isnan()))


def assert_none(wrong, what, **shown):
    """Fails with the values of `shown` at the first few places that are `wrong`."""
    if not wrong.any():
        return
    places = wrong.nonzero()
    lines = [f"{what}: wrong in {len(places)} of {wrong.numel()} places"]
    for place in map(tuple, places[:: math.ceil(len(places) / 5)].tolist()):
        values = [f"{key} {t.expand(wrong.shape)[place].item()!r}" for key, t in shown.items()]
        lines.append(f"  at {place}: {', '.join(values)}")
    raise AssertionError("\n".join(lines))


def assert_within(actual, expected, what="result", **shown):
    assert actual.shape == expected.exact.shape, f"{what} has shape {actual.shape}"
    wrong = outside(actual, expected)
    assert_none(wrong, what, **shown, got=actual, exact=expected.exact, allowed=expected.error)


def bits(x):
    kind = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize]
    return x.detach().view(kind)


def assert_same_bits(actual, expected, what="result"):
    """Any NaN stands for any other. Takes tensors, or sequences of them."""
    if not isinstance(actual, torch.Tensor):
        for i, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same_bits(*pair, f"{what} {i}")
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    if not torch.equal(bits(actual), bits(expected)):
        both_nan = actual.float().isnan() & expected.float().isnan()
        assert_none((bits(actual) != bits(expected)) & ~both_nan, what, got=actual, not_=expected)
