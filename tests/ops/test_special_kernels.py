"""The kernels that a GPU has for some layouts alone give what the general ones do."""

import pytest
import torch

import fusewise
from support.model_checks import assert_close, randn
from support.op_table import FLOATS, HALVES, each_dtype

pytestmark = pytest.mark.cuda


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
        assert torch.equal(op(*operands, out=transposed(torch.empty_like(expected))), expected)


@each_dtype(HALVES)
@pytest.mark.parametrize("shape", [(2, 8), (100, 136), (5000, 768), (300_000, 8)], ids=str)
def test_the_gradient_of_a_bias(dtype, shape):
    grad = randn(*shape, device="cuda", dtype=dtype)
    bias = grad[0].clone().requires_grad_()
    fusewise.add(grad, bias).backward(grad)
    assert_close(bias.grad, grad.double().sum(0).to(dtype))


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

    def misaligned(x):
        return torch.cat([x.new_ones(1), x.flatten()])[1:].view(x.shape)

    for found, expected in zip(gradients(lambda x: x), gradients(misaligned), strict=True):
        assert torch.equal(found, expected)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_a_norm_of_a_large_transposed_tensor(name):
    x = randn(2, 300, 256, device="cuda", dtype=torch.bfloat16)
    found = getattr(fusewise, name)(transposed(x))
    assert found.mT.is_contiguous()
    assert torch.equal(found, getattr(fusewise, name)(x))
