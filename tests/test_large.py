"""Sizes at which the engines split their work: many threads, many blocks, a ragged end."""

import pytest
import torch

import fusewise
from bounds import assert_same_bits
from expectations import check, draw_grads, gradients_of
from layouts import laid_out
from op_table import arithmetic, biased, each, each_dtype, gated, unary

PERIOD = 1009


@each_dtype()
@pytest.mark.parametrize("count", [2**20, 2**20 + 1, 2**21 + 7])
@each([unary("silu"), gated("swiglu", "up"), arithmetic("addcmul")])
def test_long_flat_tensor_repeats_a_short_one(case, count, dtype, device, set_threads):
    set_threads(2)

    def tile(x):
        return x.detach().repeat(count // PERIOD + 1)[:count]

    short = case.make(device, dtype, (PERIOD,), grad=True)
    result = case.fused(*short)
    grads = draw_grads(result)
    expected = [tile(t) for t in (result, *gradients_of(short, result, grads))]
    long = [tile(x).requires_grad_() for x in short]
    result = case.fused(*long)
    assert_same_bits([result, *gradients_of(long, result, [tile(grads[0])])], expected)


@each([biased("bias_gelu"), gated("swiglu_oai", "bias"), arithmetic("mul", "per_row")])
@pytest.mark.parametrize("shape", [(70001, 8), (3, 200003), (515, 1032)])
def test_many_rows_and_wide_rows(case, shape, device, set_threads):
    set_threads(3)
    check(case, case.make(device, torch.bfloat16, shape, grad=True))


def test_transposed_operand(device):
    case = arithmetic("sub")
    a, b = case.make(device, torch.float16, (1025, 1031))
    assert_same_bits(fusewise.sub(a, laid_out(b, [0, 1])), a - b)
