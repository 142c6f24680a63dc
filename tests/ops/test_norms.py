"""rms_norm and add_rms_norm, beyond what every op is tested for."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import fusewise
from support.bounds import Bounded, assert_same_bits, assert_within, rounding, ulp
from support.expectations import check, draw_grads, gradients_of
from support.layouts import LAYOUTS, assert_guards_intact, guarded, laid_out
from support.op_table import (
    FLOATS,
    HALVES,
    NORMS,
    Draw,
    as_tuple,
    both_implementations,
    each,
    each_dtype,
    norm,
)

WIDTHS = [1, 2, 7, 8, 64, 100, 128, 264, 1000, 1024, 2049, 3584, 4096, 5120, 8192, 8200]
WIDTHS += [16384, 16391, 32768, 65544, 131072]


@each_dtype()
@pytest.mark.parametrize("width", WIDTHS)
def test_row_widths(width, dtype, backend):
    case = norm("add_rms_norm")
    inputs = case.make(backend, dtype, (2 if width > 5000 else 5, width), grad=True)
    y, h = check(case, inputs)
    assert_same_bits(fusewise.rms_norm(h, inputs[2]), y)
    misaligned = [laid_out(x, gaps=[3], offset=1) for x in inputs]
    results = case.fused(*misaligned)
    assert_same_bits(results, (y, h))
    grads = draw_grads(results)
    usual = gradients_of(inputs, case.fused(*inputs), grads)
    assert_same_bits(gradients_of(misaligned, results, grads)[:2], usual[:2])


@each(NORMS)
@pytest.mark.parametrize("shape", [(3001, 40), (301, 1032), (2, 20000)])
def test_many_rows_and_wide_rows(case, shape, device, set_threads):
    set_threads(3)
    check(case, case.make(device, torch.bfloat16, shape, grad=True))


@pytest.mark.parametrize("width", [8, 128, 4096, 20000])
def test_row_is_the_same_in_any_batch(width, backend):
    x, weight = norm("rms_norm").make(backend, torch.float32, (3, width))
    alone = fusewise.rms_norm(x[:1], weight)
    for rows in (2, 33, 2**21 // width):
        batch = fusewise.rms_norm(x[:1].repeat(rows, 1), weight)
        assert_same_bits(batch, alone.expand(rows, width))


@each_dtype()
def test_heads_of_a_fused_projection(dtype, backend):
    draw = Draw(backend, dtype)
    q, k, _ = draw((2, 5, 1024)).split([512, 256, 256], dim=-1)
    for heads in (q.unflatten(-1, (4, 128)), k.unflatten(-1, (2, 128)).transpose(1, 2)):
        weight = draw((128,)).requires_grad_()
        y = check(norm("rms_norm"), [heads.requires_grad_(), weight])
        assert_same_bits(y, fusewise.rms_norm(heads.contiguous(), weight))


def test_dense_permutation_carries_over(device):
    x = Draw(device)((2, 5, 4, 16)).transpose(1, 2)
    assert fusewise.rms_norm(x).stride() == x.stride()
    assert [r.stride() for r in fusewise.add_rms_norm(x, x)] == [x.stride()] * 2


@each_dtype()
def test_against_torch(dtype, device):
    x, weight = norm("rms_norm").make(device, dtype, (9, 320))
    expected = F.rms_norm(x.float(), [320], weight.float(), eps=1e-6).to(dtype)
    torch.testing.assert_close(fusewise.rms_norm(x, weight), expected)


@both_implementations
def test_rounding(module, backend):
    x = torch.tensor([1, 2], dtype=torch.bfloat16, device=backend)
    weight = torch.full_like(x, 0.8984375)
    assert module.rms_norm(x, weight).tolist() == [0.56640625, 1.1328125]
    assert module.rms_norm(x, weight, round_before_weight=True).tolist() == [0.5703125, 1.140625]


@each_dtype(HALVES)
def test_round_before_weight_is_a_norm_and_then_a_product(dtype, backend):
    x, weight = norm("rms_norm").make(backend, dtype, (9, 323))
    rounded = fusewise.rms_norm(x, weight, round_before_weight=True)
    assert_same_bits(rounded, fusewise.rms_norm(x) * weight)


def test_offset_is_added_in_float32(backend):
    x = torch.ones(16, dtype=torch.bfloat16, device=backend)
    y = fusewise.rms_norm(x, x / 1024, eps=0.0, weight_offset=1.0, out_dtype=torch.float32)
    torch.testing.assert_close(y, torch.full_like(y, 1 + 2**-10))


@each_dtype(FLOATS)
@each([case for case in NORMS if case.name == "add_rms_norm"])
def test_y_is_the_norm_of_h(case, dtype, backend):
    inputs = case.make(backend, dtype, (5, 203))
    for out_dtype in (None, torch.float32):
        y, h = case.fused(*inputs, out_dtype=out_dtype)
        assert h.dtype == dtype
        assert_same_bits(y, fusewise.rms_norm(h, inputs[2], **case.options, out_dtype=out_dtype))


@both_implementations
def test_three_addends_are_rounded_once(module, backend):
    one = torch.ones(9, dtype=torch.bfloat16, device=backend)
    _, h = module.add_rms_norm(one, one / 256, None, one / 256)
    assert h.tolist() == [1 + 2**-7] * 9


def test_mixed_dtypes(backend):
    draw = Draw(backend)
    for dtypes in itertools.product(FLOATS, repeat=3):
        shapes = [(5, 24), (5, 24), (24,)]
        inputs = [draw(*pair).requires_grad_() for pair in zip(shapes, dtypes, strict=True)]
        y, h = check(norm("add_rms_norm"), inputs)
        assert y.dtype == h.dtype == torch.promote_types(*dtypes[:2])
        assert check(norm("rms_norm"), inputs[1:]).dtype == dtypes[1]


@pytest.mark.parametrize("shapes", [[(16,), (3, 5, 16)], [(3, 1, 16), (5, 1)], [(5, 16), ()]])
def test_either_addend_broadcasts(shapes, backend):
    draw = Draw(backend)
    check(norm("add_rms_norm"), [draw(shape).requires_grad_() for shape in [*shapes, (16,)]])


@both_implementations
@each_dtype()
@pytest.mark.parametrize("width", [37, 4096, 70001])
def test_in_place(module, width, dtype, backend):
    x, residual, weight = norm("add_rms_norm").make(backend, dtype, (3, width))
    usual = module.add_rms_norm(x, residual, weight)
    for crossed in (False, True):
        a, b = x.clone(), residual.clone()
        outs = (b, a) if crossed else (a, b)
        version = outs[1]._version
        y, h = module.add_rms_norm(a, b, weight, out=outs[0], residual_out=outs[1])
        assert y is outs[0] and h is outs[1] and h._version > version
        assert_same_bits((y, h), usual)
    assert_same_bits(module.rms_norm(h, weight, out=h), usual[0])


@each_dtype(FLOATS)
def test_rows_of_one_element_become_their_signs(dtype, backend):
    x = torch.tensor([[3.0], [-5.0], [1.0]], dtype=dtype, device=backend)
    y, h = fusewise.add_rms_norm(x, torch.ones_like(x), eps=0.0)
    assert_same_bits(h, x + 1)
    torch.testing.assert_close(y, h.sign())


@pytest.mark.parametrize("over", ["out", "residual_out"])
@pytest.mark.parametrize("width", [37, 4096])
def test_a_single_row_may_be_written_over_its_weight(over, width, backend):
    x, residual, weight = norm("add_rms_norm").make(backend, torch.float32, (width,))
    usual = fusewise.add_rms_norm(x, residual, weight)
    outs = {"out": torch.empty_like(x), "residual_out": torch.empty_like(x), over: weight}
    assert_same_bits(fusewise.add_rms_norm(x, residual, weight, **outs), usual)


@pytest.mark.parametrize("strides", [(40, 1), (43, 1), (80, 2), (1, 5)])
def test_residual_out_with_any_strides(strides, backend):
    inputs = norm("add_rms_norm").make(backend, torch.float16, (5, 40))
    h, buffer = guarded((5, 40), strides, 1, torch.float16, backend)
    results = fusewise.add_rms_norm(*inputs, out=torch.empty_like(inputs[0]), residual_out=h)
    assert_same_bits(results, fusewise.add_rms_norm(*inputs))
    assert_guards_intact(h, buffer)


@both_implementations
@each_dtype(FLOATS)
def test_zeros_nan_and_infinity_stay_in_their_rows(module, dtype, backend):
    x = Draw(backend, dtype)((4, 40))
    x[0], x[1, 3], x[2, 39] = 0, math.nan, math.inf
    y = module.rms_norm(x)
    assert not y[0].any()
    assert y[1].isnan().all()
    assert y[2, 39].isnan() and not y[2, :39].any()
    assert_same_bits(y[3], module.rms_norm(x[3]))


def test_float16_squares_do_not_overflow(backend):
    x = torch.full((4096,), 60000, dtype=torch.float16, device=backend)
    assert fusewise.rms_norm(x).unique().tolist() == [1]


def test_long_sum_of_the_weight_gradient(backend):
    draw = Draw(backend, torch.bfloat16)
    x, grad = draw.positive((65536, 128)), draw.positive((65536, 128))
    weight = draw((128,)).requires_grad_()
    fusewise.rms_norm(x, weight).backward(grad)
    exact = (F.rms_norm(x.float(), [128], eps=1e-6) * grad).sum(0, dtype=torch.float64).cpu()
    error = ulp(exact, torch.bfloat16) + rounding(torch.float32, len(x)) * exact
    assert_within(weight.grad, Bounded(exact, error))


@each(NORMS)
def test_strided_last_dimension(case, device):
    inputs = [LAYOUTS["every_other"](x) for x in case.make(device, grad=True)]
    assert as_tuple(check(case, inputs))[0].shape == (3, 5, 24)
