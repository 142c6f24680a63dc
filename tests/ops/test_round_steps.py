"""`round_steps=True` gives what eager PyTorch gives for the written-out expression."""

import functools

import pytest
import torch
import torch.nn.functional as F

import fusewise
from support.bounds import assert_same_bits, bits
from support.op_table import HALVES, Draw, both_implementations, each_dtype
from support.sweeps import finite_inputs

EAGER = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}
each_act = pytest.mark.parametrize("act", EAGER)


def normal(*shapes, dtype, device):
    draw = Draw(device, dtype)
    return [(draw(shape) / 2).requires_grad_() for shape in shapes]


def assert_like_eager(found, expected, inputs):
    assert (bits(found) == bits(expected)).float().mean() >= 0.99
    torch.testing.assert_close(found, expected)
    grad = Draw(found.device, found.dtype, seed=1)(found.shape) / 2
    for ours, eager in zip(
        *(torch.autograd.grad(y, inputs, grad) for y in (found, expected)), strict=True
    ):
        assert (ours == eager).float().mean() >= 0.98


@each_dtype(HALVES)
@each_act
def test_bias_act(act, dtype, backend):
    x, bias = normal((256, 1000), [1000], dtype=dtype, device=backend)
    found = fusewise.bias_act(x, bias, act=act, round_steps=True)
    assert_like_eager(found, EAGER[act](x + bias), [x])


@each_dtype(HALVES)
@each_act
def test_gate(act, dtype, backend):
    a, b = normal((256, 1000), (256, 1000), dtype=dtype, device=backend)
    found = fusewise.gated_act(a, b, act=act, round_steps=True)
    assert_like_eager(found, EAGER[act](a) * b, [a, b])


@pytest.mark.cuda
@each_dtype(HALVES)
@each_act
def test_on_a_gpu_a_gate_has_eagers_bits_for_every_input(act, dtype):
    a = finite_inputs(dtype).cuda()
    b = Draw("cuda", dtype)(a.shape)
    assert torch.equal(fusewise.gated_act(a, b, act=act, round_steps=True), EAGER[act](a) * b)


@both_implementations
@each_dtype(HALVES)
def test_every_step_of_a_gate_whose_activation_is_exact(module, dtype, device):
    x, bias = normal((64, 200), [200], dtype=dtype, device=device)
    options = {"act": "relu", "interleaved": True, "limit": 1.1, "offset": 0.3}
    total = x + bias
    a, b = total[:, ::2].clamp(max=1.1), total[:, 1::2].clamp(-1.1, 1.1)
    # On the CPU, eager would round the offset itself to 16 bits.
    expected = F.relu(a) * (b.float() + 0.3).to(dtype)
    found = module.gated_act(x, None, bias, **options, round_steps=True)
    assert torch.equal(found, expected)
    assert not torch.equal(module.gated_act(x, None, bias, **options), expected)


@each_dtype([torch.float32, torch.float64])
def test_wider_inputs_are_rounded_so_anyway(dtype, device):
    x, bias = normal((8, 200), [200], dtype=dtype, device=device)
    assert_same_bits(
        fusewise.gated_act(x, None, bias, round_steps=True), fusewise.gated_act(x, None, bias)
    )


def test_gated_linear_rounds_in_backward_too(device):
    inputs = a, b, weight = normal(
        (32, 64), (32, 64), (16, 64), dtype=torch.bfloat16, device=device
    )
    found = fusewise.gated_linear(a, b, weight, round_steps=True)
    expected = F.linear(fusewise.gated_act(a, b, round_steps=True), weight)
    gradients = [torch.autograd.grad(y, inputs[:2], torch.ones_like(y)) for y in (found, expected)]
    assert_same_bits((found, *gradients[0]), (expected, *gradients[1]))
