"""Activations against the exact function, on every 16-bit input and a float32 sweep."""

import functools
import math

import pytest
import torch

import fusewise
from support.bounds import activation_bounds, assert_same_bits, assert_within
from support.op_table import ACTS, FLOATS, HALVES, TUNED, UNARY, each, each_dtype, unary
from support.sweeps import every_value, finite_inputs

INF, NAN = math.inf, math.nan


# A case's tests run one after another, so the oracle runs once for all instruction sets.
@functools.lru_cache(maxsize=8)
def expected(case, dtype, result_dtype):
    return activation_bounds(
        case.activation, case.formula, finite_inputs(dtype).double(), result_dtype
    )


@pytest.fixture(scope="module", params=UNARY, ids=lambda case: case.id)
def activation(request):
    return request.param


def value_and_derivative(function, x, **keywords):
    x = x.detach().requires_grad_()
    y = function(x, **keywords)
    return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))[0]


@each_dtype(FLOATS)
def test_value_and_derivative(activation, dtype, backend):
    x = finite_inputs(dtype)
    value, derivative = value_and_derivative(activation.fused, x.to(backend))
    value_bound, derivative_bound = expected(activation, dtype, dtype)
    assert_within(value, value_bound, "value", x=x)
    assert_within(derivative, derivative_bound, "derivative", x=x)


@each_dtype(HALVES)
def test_float32_result_of_16_bit_input(activation, dtype, backend):
    x = finite_inputs(dtype)
    widened = functools.partial(activation.fused, out_dtype=torch.float32)
    value, derivative = value_and_derivative(widened, x.to(backend))
    assert_within(value, expected(activation, dtype, torch.float32)[0], "value", x=x)
    assert_within(derivative, expected(activation, dtype, dtype)[1], "derivative", x=x)


@each_dtype(TUNED)
@pytest.mark.parametrize("act", ACTS)
def test_act_keeps_its_accuracy_behind_a_bias_and_in_a_gate(act, dtype, backend):
    x = finite_inputs(dtype)[:: 1 if dtype in HALVES else 3]
    value_bound, derivative_bound = _act_bounds(act, dtype)
    x = x.to(backend)
    for function in (
        lambda x: fusewise.bias_act(x, torch.zeros_like(x), act=act),
        lambda x: fusewise.gated_act(x, torch.ones_like(x), act=act),
    ):
        value, derivative = value_and_derivative(function, x)
        assert_within(value, value_bound, "value", x=x)
        assert_within(derivative, derivative_bound, "derivative", x=x)


@functools.cache
def _act_bounds(act, dtype):
    x = finite_inputs(dtype)[:: 1 if dtype in HALVES else 3]
    return activation_bounds(act, unary(act).formula, x.double(), dtype)


RECTIFIER = [0, INF, NAN], [0, 1, NAN]

# Values and derivatives at -∞, ∞ and NaN.
LIMITS = {
    "abs": ([INF, INF, NAN], [-1, 1, 0]),
    "sign": ([-1, 1, 0], [0, 0, 0]),
    "neg": ([INF, -INF, NAN], [-1, -1, -1]),
    "step": ([0, 1, 0], [0, 0, 0]),
    "square": ([INF, INF, NAN], [-INF, INF, NAN]),
    "sqrt": ([NAN, INF, NAN], [NAN, 0, NAN]),
    "exp": ([0, INF, NAN], [0, INF, NAN]),
    "log": ([NAN, INF, NAN], [0, 0, NAN]),
    "sin": ([NAN] * 3, [NAN] * 3),
    "cos": ([NAN] * 3, [NAN] * 3),
    "tanh": ([-1, 1, NAN], [0, 0, NAN]),
    "sigmoid": ([0, 1, NAN], [0, 0, NAN]),
    "relu": ([0, INF, NAN], [0, 1, 1]),
    "relu2": ([0, INF, NAN], [0, INF, NAN]),
    "relu6": ([0, 6, NAN], [0, 0, None]),
    "hardsigmoid": ([0, 1, NAN], [0, 0, 0]),
    "hardswish": ([0, INF, NAN], [0, 1, None]),
    **dict.fromkeys(["softplus", "mish", "silu", "swish", "quick_gelu", "gelu"], RECTIFIER),
}


def limits_of(case):
    """None stands where torch's own kernels disagree with one another."""
    if case.name == "leaky_relu":
        slope = case.options.get("negative_slope", 0.01)
        return [-INF if slope else 0, INF, NAN], [slope, 1, None]
    if case.name == "elu":
        return [-case.options.get("alpha", 1), INF, NAN], [0, 1, None]
    if case.name in LIMITS:
        return LIMITS[case.name]
    found = value_and_derivative(case.reference, torch.tensor([-INF, INF, NAN]).double())
    return [t.tolist() for t in found]


@each_dtype(FLOATS)
@each([*UNARY, unary("leaky_relu", negative_slope=0.0)])
def test_infinities_and_nan(case, dtype, backend):
    x = torch.tensor([-INF, INF, NAN], dtype=dtype, device=backend)
    for function in (case.fused, case.reference):
        for found, limits in zip(value_and_derivative(function, x), limits_of(case), strict=True):
            limits = torch.tensor([v for v in limits if v is not None], dtype=dtype)
            torch.testing.assert_close(
                found[: len(limits)].cpu(), limits, rtol=0, atol=0, equal_nan=True
            )


@each_dtype(HALVES)
@each(UNARY)
def test_every_nan_is_treated_alike(case, dtype, backend):
    x = every_value(dtype)
    x = x[x.isnan()].to(backend)
    usual = value_and_derivative(case.fused, torch.full_like(x, NAN))
    for found, wanted in zip(value_and_derivative(case.fused, x), usual, strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


KINKS = {
    "abs": {0: 0},
    "relu": {0: 0},
    "relu2": {0: 0},
    "step": {0: 0},
    "relu6": {0: 0, 6: 0},
    "leaky_relu": {0: 0.01},
    "elu": {0: 1},
    "hardsigmoid": {-3: 0, 3: 0},
    "hardswish": {-3: 0, 3: 1},
}


@each_dtype(FLOATS)
@pytest.mark.parametrize("name", KINKS)
def test_derivative_at_kinks(name, dtype, backend):
    x, slopes = torch.tensor(list(KINKS[name].items()), dtype=dtype, device=backend).T
    for module in (fusewise, fusewise.reference):
        assert torch.equal(value_and_derivative(getattr(module, name), x)[1], slopes)


@each_dtype(FLOATS)
@pytest.mark.parametrize("name", ["abs", "neg", "square", "sqrt", "sin", "tanh", "sign"])
def test_signed_zeros(name, dtype, backend):
    x = torch.tensor([0.0, -0.0], dtype=dtype)
    assert_same_bits(getattr(fusewise, name)(x.to(backend)).cpu(), getattr(torch, name)(x))
