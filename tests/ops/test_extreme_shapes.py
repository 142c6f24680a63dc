"""Shapes that take routes of their own: very narrow, very long, transposed, many-dimensional."""

import pytest
import torch

import fusewise
from support import op_table as table
from support.bounds import assert_same_bits
from support.expectations import check
from support.layouts import LAYOUTS
from support.op_table import CASES, NORMS, QUANTISED, Draw, as_tuple, each, each_dtype

BY_ROW = [case for case in CASES if case.by_row and case.name != "sigmoid_topk"]
SUMMING = [
    table.biased("bias_gelu"),
    table.gated("gated_act", "bias", interleaved=True, swap=True),
    table.arithmetic("mul", "per_row"),
    table.arithmetic("addcmul", "broadcast"),
]


@pytest.mark.parametrize("width", [1, 2, 3, 8, 12, 20, 40])
@each([*SUMMING, *NORMS[::2], table.multi_add("weights"), *QUANTISED])
def test_many_narrow_rows(case, width, backend):
    check(case, case.make(backend, shape=(3, 1501, width), grad=case.differentiable))


@each(table.ONE_PER_OP)
def test_corners_of_small_matrices(case, backend):
    inputs = case.make(backend, shape=(700, 2, 2), grad=case.differentiable)
    found = check(case, [LAYOUTS["misaligned_rows"](x) for x in inputs])
    assert_same_bits(as_tuple(found), as_tuple(case.fused(*inputs)))


@each_dtype([torch.float32, torch.bfloat16])
@each([*BY_ROW, QUANTISED[0]])
def test_transposed_rows(case, dtype, backend):
    inputs = case.make(backend, dtype, (75, 300), grad=case.differentiable)
    found = check(case, [LAYOUTS["reversed_dims"](x) for x in inputs])
    assert_same_bits(as_tuple(found), as_tuple(case.fused(*inputs)))


def test_a_transposed_norm_in_place(backend):
    x, residual = (Draw(backend, seed=seed)((300, 75)).T for seed in (0, 1))
    expected = fusewise.add_rms_norm(x, residual)
    assert_same_bits(fusewise.add_rms_norm(x, residual, out=x, residual_out=residual), expected)


@each_dtype([torch.float32, torch.bfloat16, torch.float64])
def test_eighteen_dimensions_that_do_not_merge(dtype, backend):
    draw = Draw(backend, dtype)
    inputs = [draw(shape).requires_grad_() for shape in ([2, 2] * 9, [2, 1] * 9)]
    check(table.arithmetic("mul"), inputs)


@pytest.mark.parametrize("terms", [64, 65, 96, 2049, 10**6])
@pytest.mark.parametrize("form", ["", "weights"])
def test_multi_add_of_many_terms(terms, form, backend):
    case = table.multi_add(form, terms)
    # Equal terms round the same way every time, which is the worst case of a sum.
    inputs = case.make(backend, shape=(2, 2))
    for given in (inputs, [torch.full_like(x, 0.1) for x in inputs]):
        found = check(case, given)
        assert_same_bits(case.fused(*[x[1:] for x in given]), found[1:])


@each_dtype([torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [32768, 32776, 150001])
@each([NORMS[0], NORMS[6], table.normalize_sum(), QUANTISED[6], QUANTISED[9]])
def test_rows_that_several_blocks_share(case, width, dtype, device):
    inputs = case.make(device, dtype, (1, 3, width), grad=case.differentiable)
    found = as_tuple(check(case, inputs))
    assert_same_bits(as_tuple(case.fused(*map(LAYOUTS["every_other"], inputs))), found)


def test_a_long_row_is_quantised_alike_in_any_batch(device):
    x = Draw(device, torch.bfloat16)((40, 150000))
    x[1, 7], x[2, 9] = torch.nan, torch.inf
    for options in ({}, {"pow2_scale": True}, {"out_dtype": torch.int8}):
        alone, among = fusewise.act_quant(x[:20], **options), fusewise.act_quant(x, **options)
        assert_same_bits(alone, [result[:20] for result in among])


def test_one_row_of_sixteen_million(device):
    found = fusewise.normalize_sum(torch.full([2**24], 0.1, device=device))
    torch.testing.assert_close(found, torch.full_like(found, 2.0**-24), rtol=2e-6, atol=0)


@pytest.mark.parametrize(
    ("groups", "top_groups", "k"), [(1024, 512, 8), (1024, 1, 1), (100, 99, 150), (65, 7, 3)]
)
def test_router_with_many_groups(groups, top_groups, k, backend):
    options = {"k": k, "groups": groups, "top_groups": top_groups}
    # Few distinct values, so that groups tie.
    logits = Draw(backend)((50, 1024 // groups * groups)).round()
    logits[0], logits[1, ::3] = torch.nan, torch.nan
    expected = fusewise.reference.sigmoid_topk(logits, **options)
    assert torch.equal(fusewise.sigmoid_topk(logits, **options)[1], expected[1])
