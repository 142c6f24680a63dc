"""Gradients that are summed in the kernel, at sizes that reach each way of summing."""

import itertools

import pytest
import torch

import fusewise
from support.bounds import Bounded, assert_within, rounding, ulp
from support.expectations import check
from support.layouts import LAYOUTS
from support.op_table import FLOATS, HALVES, Draw, arithmetic, biased, each, each_dtype, gated

# With few rows one block or thread finishes a sum; with many, slices are added in a second pass.
ROWS_AND_WIDTHS = [(1, 64), (2, 1), (7, 8), (130, 12), (700, 72), (2100, 13), (3, 4104), (2, 20001)]


def leaves(draw, *shapes):
    return [draw(shape).requires_grad_() for shape in shapes]


@each_dtype(FLOATS)
@each([biased("bias_gelu"), gated("swiglu_oai", "bias"), gated("gated_act", "bias", swap=True)])
def test_bias_along_the_last_dimension(case, dtype, backend):
    for shape in ROWS_AND_WIDTHS:
        check(case, case.make(backend, dtype, shape, grad=True))


@each_dtype(FLOATS)
@pytest.mark.parametrize("kept", ["columns", "rows", "nothing"])
def test_layer_scale_row_factors_and_scalars(kept, dtype, backend):
    draw = Draw(backend, dtype)
    for rows, width in [*ROWS_AND_WIDTHS, (2, 40000)]:
        factor = {"columns": (width,), "rows": (rows, 1), "nothing": (1,)}[kept]
        check(arithmetic("mul"), leaves(draw, (rows, width), factor))


@each_dtype()
@pytest.mark.parametrize("channels_last", [False, True])
def test_channel_bias(channels_last, dtype, backend):
    case = biased("bias_act", act="relu2", dim=1)
    for shape in [(1, 3, 5, 7), (4, 16, 7, 7), (3, 8, 24, 24), (40, 8, 4, 4), (2, 3, 111, 111)]:
        x, bias = case.make(backend, dtype, shape, grad=True)
        check(case, [LAYOUTS["channels_last"](x) if channels_last else x, bias])


@each_dtype(HALVES)
@pytest.mark.parametrize("gate_dtype", [None, torch.float32])
def test_diffusion_transformer_gate(dtype, gate_dtype, backend):
    draw = Draw(backend, dtype)
    for batch, tokens, width in [(1, 9, 32), (3, 300, 72), (2, 5, 21)]:
        modulation = draw((batch, 6 * width), gate_dtype)
        shift, gate = (m[:, None].requires_grad_() for m in modulation.chunk(6, dim=1)[1:3])
        residual, x = leaves(draw, *[(batch, tokens, width)] * 2)
        check(arithmetic("addcmul"), [residual, gate, x], out_dtype=dtype)
        check(arithmetic("addcmul"), [shift, x, gate])


@each([arithmetic("div"), arithmetic("maximum"), arithmetic("sub"), gated("swiglu", "up")])
def test_every_broadcast_of_two_operands(case, device):
    draw, shape = Draw(device), (2, 3, 5, 8)
    # Along each dimension: both move, only the first does, or only the second.
    for moving in itertools.product([(1, 1), (1, 0), (0, 1)], repeat=len(shape)):
        shapes = [[size ** m[i] for size, m in zip(shape, moving, strict=True)] for i in (0, 1)]
        check(case, [draw.positive(s).requires_grad_() for s in shapes])


def test_three_operands_summed_three_ways(backend):
    draw = Draw(backend, torch.bfloat16)
    for shapes in itertools.permutations([(6, 1, 1), (9, 1), (16,)]):
        check(arithmetic("addcmul", value=0.5), leaves(draw, *shapes))


def test_dimensions_that_cannot_be_merged(backend):
    draw = Draw(backend, torch.float16)
    check(arithmetic("mul"), leaves(draw, (2, 3, 2, 2, 3, 2, 2, 2, 8), (2, 1, 2, 1, 3, 1, 2, 1, 8)))
    check(arithmetic("mul"), leaves(draw, (2, 1, 2, 1, 3, 1, 2, 1, 3), (3, 1, 2, 1, 2, 1, 2, 1)))


def test_expanded_input_gets_a_full_gradient(backend):
    draw = Draw(backend)
    check(arithmetic("mul"), [draw((9, 16)), draw((16,)).expand(9, 16).requires_grad_()])


@each_dtype(HALVES)
def test_float32_bias_gets_an_unrounded_sum(dtype, backend):
    draw = Draw(backend, dtype)
    x, grad, bias = draw((300, 24)), draw((300, 24)), draw((24,), torch.float32).requires_grad_()
    fusewise.bias_act(x, bias, act="identity").backward(grad)
    terms = grad.cpu().double()
    error = rounding(torch.float32, 300) * terms.abs().sum(0) + ulp(terms.sum(0), torch.float32)
    assert_within(bias.grad, Bounded(terms.sum(0), error))
