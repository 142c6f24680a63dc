"""Tensors of more than 2³¹ elements, and strides that overflow 32 bits, in every engine."""

import math

import pytest
import torch

import fusewise
from support.bounds import assert_same_bits, bits
from support.expectations import check, check_gradients, draw_grads, gradients_of
from support.op_table import (
    CASES,
    E4M3,
    arithmetic,
    as_tuple,
    biased,
    float_tensors,
    gated,
    gated_norm,
    has_rows,
    layer_norm,
    loss,
    multi_add,
    norm,
    normalize_sum,
    quantised,
    rotary,
    router,
    unary,
)

ELEMENTS = 2**31 + 2**24
PERIOD = 7


def assert_repeats(long, short):
    for part in bits(long).unflatten(0, (-1, PERIOD)).chunk(16):
        assert (part == bits(short)).all()


def check_repeated(case, width, device, elements):
    """A few rows, repeated, give their own results again and again."""
    short = case.make(device, torch.bfloat16, (PERIOD, 2, width), grad=case.differentiable)
    short_results = as_tuple(check(case, short))
    times = math.ceil(elements / (PERIOD * 2 * width))

    def repeated(x):
        return torch.tile(x.detach(), (times, *[1] * (x.ndim - 1))).requires_grad_(x.requires_grad)

    long = [repeated(x) if has_rows(x) else x for x in short]
    results = as_tuple(case.fused(*long))
    for pair in zip(results, short_results, strict=True):
        assert_repeats(*pair)
    if not case.differentiable:
        return

    # Only the last rows get a gradient, so a sum that misses them is zero.
    short_grads = draw_grads(short_results)
    grads = [torch.zeros_like(result) for result in float_tensors(results)]
    for grad, last in zip(grads, short_grads, strict=True):
        grad[-PERIOD:] = last
    gradients = gradients_of(long, results, grads)
    for gradient in filter(has_rows, gradients):
        assert not any(part.any() for part in gradient[:-PERIOD].chunk(16))
    last = [g[-PERIOD:] if has_rows(g) else g for g in gradients]
    check_gradients(case, short, short_results, short_grads, last)


HUGE = [
    (unary("gelu"), 4096),
    (unary("silu"), 1001),
    (gated("swiglu"), 3420),
    (biased("bias_gelu"), 4096),
    (biased("bias_swish"), 1001),
    (gated("swiglu_oai", "bias"), 2880),
    (arithmetic("mul", "per_row"), 4096),
    (arithmetic("mul", "0d"), 4096),
    (norm("rms_norm"), 128),
    (norm("rms_norm"), 40001),
    (norm("add_rms_norm"), 4096),
    (layer_norm("layer_norm", "weight-bias"), 768),
    (layer_norm("layer_norm", "scale-shift"), 3072),
    (layer_norm("add_layer_norm", "weight-bias-gate", "column"), 1001),
    (gated_norm(), 128),
    (rotary("rope", "", "sample"), 128),
    (rotary("rms_norm_rope", "partial", "sample"), 256),
    (loss(reduction="none"), 151936),
    (loss(reduction="none", softcap=30.0), 50257),
    (router("", "softmax_topk", k=8), 128),
    (multi_add("weights", 2), 4096),
    (normalize_sum(sigmoid=True), 256),
    (router("bias", k=8, groups=8, top_groups=4), 256),
    (quantised("scaled_act", "int32-bias-scale", act="gelu", out_dtype=torch.int8), 4096),
    (quantised("scaled_act", "scale", act="silu", gated=True, out_dtype=E4M3), 1001),
    (quantised("act_quant", act="silu", gated=True), 14336),
    (quantised("act_quant", "up", act="silu", group_size=128), 14336),
]


@pytest.mark.huge
@pytest.mark.parametrize(("case", "width"), HUGE, ids=lambda v: getattr(v, "id", None))
def test_more_elements_than_32_bits_count(case, width):
    check_repeated(case, width, "cuda", ELEMENTS)


@pytest.mark.huge
def test_zeros_but_for_the_last_row():
    x = torch.zeros(149798, 28672, dtype=torch.float16, device="cuda")
    x[-1] = 1
    y = fusewise.swiglu(x)
    assert y[-1].unique().tolist() == [0.73095703125]
    assert not y[:-1].any()


@pytest.mark.huge
def test_one_row_of_more_than_32_bits():
    x = torch.zeros(ELEMENTS + 3, dtype=torch.bfloat16, device="cuda")
    x[-5:] = 2
    factor = torch.full((1,), 3.0, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    y = fusewise.mul(x, factor)
    assert y[-6:].tolist() == [0, 6, 6, 6, 6, 6]
    assert not y[:-5].any()
    assert torch.autograd.grad(y, factor, x)[0].item() == 20


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.huge)])
def test_row_stride_of_2_to_the_31(where):
    # On the CPU, pages that are never touched take no memory.
    memory = torch.empty(2**32 + 2**16, dtype=torch.uint8, device=where)

    def far_apart(x, slot):
        if not has_rows(x):
            return x
        dense = x.detach().contiguous()
        strides = (2**32 // x.itemsize, *dense.stride()[1:])
        view = memory.view(x.dtype).as_strided(x.shape, strides, slot * 4096 // x.itemsize)
        return view.copy_(dense).data.requires_grad_(x.requires_grad)

    for case in CASES:
        dense = case.make(where, torch.float16, (2, 1, 8), grad=case.differentiable)
        inputs = [far_apart(x, slot) for slot, x in enumerate(dense)]
        results = as_tuple(case.fused(*inputs))
        assert_same_bits(results, as_tuple(case.fused(*dense)), case.id)
        if case.differentiable:
            grads = [far_apart(grad, 8 + i) for i, grad in enumerate(draw_grads(results))]
            check_gradients(case, inputs, results, grads, gradients_of(inputs, results, grads))
        if case.has_out:
            out = far_apart(torch.zeros_like(results[0]), 10)
            with torch.no_grad():
                case.fused(*inputs, out=out)
            assert_same_bits(out, results[0], case.id)
