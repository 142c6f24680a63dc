"""The arithmetic ops against torch: promotion, 0-d tensors, numbers and special values."""

import itertools
import math

import pytest
import torch

import fusewise
from support.bounds import assert_same_bits
from support.expectations import check
from support.op_table import FLOATS, HALVES, Draw, arithmetic, each_dtype
from support.sweeps import every_value

WITH_NUMBERS = ["add", "sub", "mul", "div"]
BINARY = [*WITH_NUMBERS, "maximum", "minimum"]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, math.inf, -math.inf, math.nan]


def special_pairs(dtype, device):
    values = torch.tensor(SPECIAL, dtype=dtype, device=device)
    return [x.contiguous() for x in torch.meshgrid(values, values, indexing="ij")]


@each_dtype(FLOATS)
@pytest.mark.parametrize("name", BINARY)
def test_same_bits_as_torch(name, dtype, backend):
    draw = Draw(backend, dtype)
    a, b = draw((33, 67)), draw((33, 67))
    assert_same_bits(getattr(fusewise, name)(a, b), getattr(torch, name)(a, b))


@each_dtype(FLOATS)
@pytest.mark.parametrize("name", BINARY)
def test_signed_zeros_infinities_and_nan(name, dtype, backend):
    a, b = special_pairs(dtype, backend)
    ours, theirs = getattr(fusewise, name)(a, b), getattr(torch, name)(a, b)
    if name in ("maximum", "minimum"):
        # Which of two unlike zeros torch gives depends on the device and on the position.
        unlike = (a == 0) & (b == 0) & (a.signbit() != b.signbit())
        ours, theirs = torch.where(unlike, ours.abs(), ours), torch.where(unlike, 0, theirs)
    assert_same_bits(ours, theirs)


@each_dtype(FLOATS)
@pytest.mark.parametrize("name", BINARY)
def test_gradients_at_ties_zeros_and_nan(name, dtype, backend):
    inputs = [x.requires_grad_() for x in special_pairs(dtype, backend)]
    grad = torch.full_like(inputs[0], 3)
    ours, theirs = (
        torch.autograd.grad(getattr(module, name)(*inputs), inputs, grad)
        for module in (fusewise, torch)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", [*BINARY, "addcmul"])
def test_promotion(name, device):
    draw, count = Draw(device), 3 if name == "addcmul" else 2
    operands = list(itertools.product(FLOATS, [(), (3,)]))
    for chosen in itertools.product(operands, repeat=count):
        inputs = [draw(shape, dtype) for dtype, shape in chosen]
        expected = getattr(torch, name)(*[x.cpu() for x in inputs]).dtype
        assert getattr(fusewise, name)(*inputs).dtype == expected, chosen


@each_dtype(FLOATS, "other")
@pytest.mark.parametrize("name", BINARY)
def test_0d_cpu_tensor_goes_with_any_device(name, other, device):
    x = Draw(device, torch.bfloat16)((5, 24)).requires_grad_()
    scalar = torch.tensor(0.3, dtype=other, requires_grad=True)
    for inputs in ([x, scalar], [scalar, x]):
        result = check(arithmetic(name), inputs)
        assert (result.device, result.dtype) == (x.device, x.dtype)
        assert torch.autograd.grad(getattr(fusewise, name)(*inputs).sum(), scalar)[0].is_cpu


@each_dtype(FLOATS)
@pytest.mark.parametrize("name", WITH_NUMBERS)
def test_numbers(name, dtype, device):
    x = Draw(device, dtype).positive((5, 24)).requires_grad_()
    for number in (3, -0.1, 1e-3, True):
        for inputs in ([x, number], [number, x]):
            function = getattr(fusewise, name)
            as_floats = [float(v) if v is number else v for v in inputs]
            assert_same_bits(function(*inputs), check(arithmetic(name), as_floats))


def test_number_is_not_rounded_to_16_bits(device):
    x = torch.full((8,), 2.0**-10, dtype=torch.float16, device=device)
    assert fusewise.mul(x, 2.0**20).tolist() == [1024] * 8
    assert fusewise.mul(x, torch.tensor(2.0**20, device=device)).tolist() == [1024] * 8


def test_scalar_overload(device):
    x = torch.ones(2, device=device)
    assert torch.ops.fusewise.sub.Scalar(x, 3).tolist() == [-2, -2]
    assert torch.ops.fusewise.div(x, 0).tolist() == [math.inf, math.inf]


@each_dtype(HALVES)
def test_widening_product_is_exact(dtype, backend):
    a = every_value(dtype)
    b = a[torch.randperm(len(a), generator=torch.Generator().manual_seed(0))]
    product = fusewise.mul(a.to(backend), b.to(backend), out_dtype=torch.float32)
    assert_same_bits(product.cpu(), (a.double() * b.double()).float())


@each_dtype(HALVES)
def test_every_tie_and_subnormal_is_rounded_like_a_cast(dtype, backend):
    values = every_value(dtype).float()
    midpoints = values[:-1] / 2 + values[1:] / 2
    x = torch.cat([midpoints.nextafter(midpoints * side) for side in (0, 1, 2)] + [values])
    assert_same_bits(fusewise.mul(x.to(backend), 1, out_dtype=dtype).cpu(), x.to(dtype))


def test_addcmul_rounds_once(backend):
    one_up = torch.full((9,), 1 + 2**-7, dtype=torch.bfloat16, device=backend)
    result = fusewise.addcmul(-(2 * one_up - 1), one_up, one_up)
    assert result.tolist() == [2**-14] * 9


def test_same_tensor_twice(device):
    x = Draw(device)((4, 8)).requires_grad_()
    (gradient,) = torch.autograd.grad(fusewise.addcmul(x, x, x).sum(), x)
    torch.testing.assert_close(gradient, 1 + 2 * x.detach())
