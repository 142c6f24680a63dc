"""The kernels that a GPU has for some layouts alone give what the general ones do."""

from functools import partial

import pytest
import torch

import fusewise
from support.layouts import laid_out
from support.model_checks import assert_close, randn
from support.op_table import FLOATS, HALVES, each_dtype

pytestmark = pytest.mark.cuda
misaligned = partial(laid_out, offset=1)


def transposed(x):
    return x.mT.contiguous().mT


@each_dtype(FLOATS)
@pytest.mark.parametrize(
    "shape", [(3, 256, 136), (2, 197, 200), (1, 1500, 77), (400, 200)], ids=str
)
@pytest.mark.parametrize("name", ["add", "mul", "add3", "addcmul"])
def test_arithmetic_across_layouts(dtype, shape, name):
    op, count = getattr(fusewise, name), 2 if name in ("add", "mul") else 3
    a, b, c = (randn(*shape, seed=seed, device="cuda", dtype=dtype) for seed in range(3))
    for others in ([b, c], [b, c[..., :1]], [b.float(), c[..., :1, :]]):
        operands = [a, *others[: count - 1]]
        expected = op(*operands)
        assert torch.equal(op(transposed(a), *operands[1:]), expected)
        assert torch.equal(op(a, *map(transposed, operands[1:])), expected)
        assert torch.equal(op(*operands, out=transposed(torch.zeros_like(expected))), expected)


@each_dtype(HALVES)
@pytest.mark.parametrize("shape", [(2, 8), (100, 136), (5000, 768), (300_000, 8)], ids=str)
def test_the_gradient_of_a_bias(dtype, shape):
    grad = randn(*shape, device="cuda", dtype=dtype)
    bias = grad[0].clone().requires_grad_()
    fusewise.add(grad, bias).backward(grad)
    assert_close(bias.grad, grad.double().sum(0).to(dtype))


@each_dtype(HALVES)
@pytest.mark.parametrize(
    "shape",
    [(1, 8200, 520), (3, 2731, 768), (64, 100, 1152), (2, 700, 7168), (2, 15001, 768)],
    ids=str,
)
@pytest.mark.parametrize("kind", ["plain", "modulated", "added", "gated", "in place"])
def test_layer_norm_of_many_dense_rows(dtype, shape, kind):
    x, residual = (randn(*shape, seed=seed, device="cuda", dtype=dtype) for seed in range(2))
    weight, bias = randn(2, shape[-1], seed=2, device="cuda")
    gate, scale, shift = randn(shape[0], 3, shape[-1], seed=3, device="cuda", dtype=dtype).split(
        1, 1
    )
    norm = {
        "plain": lambda x: [fusewise.layer_norm(x, weight, bias)],
        "modulated": lambda x: [fusewise.layer_norm(x, scale=scale, shift=shift)],
        "added": lambda x: fusewise.add_layer_norm(x, residual, weight, bias),
        "gated": lambda x: fusewise.add_layer_norm(
            x, residual, gate=gate, scale=scale, shift=shift
        ),
        "in place": lambda x: [fusewise.layer_norm(x, weight, out=x)],
    }[kind]
    expected = norm(misaligned(x))
    assert all(map(torch.equal, norm(x), expected))


@each_dtype(HALVES)
@pytest.mark.parametrize("width", [520, 768, 1152, 4096, 8192])
@pytest.mark.parametrize("rows", [1, 3, 4100])
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm"])
def test_a_norms_backward_of_dense_rows(dtype, width, rows, name):
    def gradients(place):
        data = [
            randn(rows, width, seed=i, device="cuda", dtype=dtype)
            for i in range(1 + ("add" in name))
        ]
        vectors = [randn(width, seed=5 + i, device="cuda") for i in range(1 + ("layer" in name))]
        inputs = [x.requires_grad_() for x in (*data, *vectors)]
        results = getattr(fusewise, name)(*inputs)
        results = results if "add" in name else [results]
        grads = [
            place(randn(rows, width, seed=8 + i, device="cuda", dtype=dtype))
            for i in range(len(results))
        ]
        return torch.autograd.grad(results, inputs, grads)

    for found, expected in zip(gradients(lambda x: x), gradients(misaligned), strict=True):
        assert torch.equal(found, expected)


@each_dtype(HALVES)
@pytest.mark.parametrize(
    "shape", [(2, 3, 520), (3, 700, 1152), (5, 1, 768), (2, 300, 5120)], ids=str
)
@pytest.mark.parametrize("skipped", [0, 1])
def test_layer_norms_backward_with_a_modulation_for_each_sample(dtype, shape, skipped):
    def gradients(place):
        samples, tokens, width = shape
        x = randn(samples, skipped + tokens, width, device="cuda", dtype=dtype)[:, skipped:]
        both = randn(samples, 1, 2 * width, seed=1, device="cuda", dtype=dtype)
        x, scale, shift = inputs = [t.detach().requires_grad_() for t in (x, *both.chunk(2, -1))]
        y = fusewise.layer_norm(x, scale=scale, shift=shift)
        return torch.autograd.grad(
            y, inputs, place(randn(*shape, seed=2, device="cuda", dtype=dtype))
        )

    for found, expected in zip(gradients(lambda x: x), gradients(misaligned), strict=True):
        assert torch.equal(found, expected)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_a_norm_of_a_large_transposed_tensor(name):
    x = randn(2, 300, 256, device="cuda", dtype=torch.bfloat16)
    found = getattr(fusewise, name)(transposed(x))
    assert found.mT.is_contiguous()
    assert torch.equal(found, getattr(fusewise, name)(x))
