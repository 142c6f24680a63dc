"""The mixture-of-experts ops, beyond what every op is tested for."""

import math

import pytest
import torch

import fusewise
from support.bounds import assert_same_bits
from support.expectations import check
from support.layouts import laid_out
from support.op_table import (
    EXPERTS,
    FLOATS,
    HALVES,
    Draw,
    both_implementations,
    each,
    each_dtype,
    multi_add,
    normalize_sum,
    router,
)

INF, NAN = math.inf, math.nan


@each_dtype()
@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 7, 8, 9, 33, 300])
def test_multi_add_of_any_count(count, dtype, backend):
    for form in ("", "weights"):
        case = multi_add(form, count)
        for shape in [(1,), (3, 40), (2, 131)]:
            check(case, case.make(backend, dtype, shape, grad=True))


@pytest.mark.parametrize("shape", [(1, 7168), (2, 20001), (1, 131072), (3001, 8), (70, 1032)])
def test_multi_add_of_any_size(shape, backend, set_threads):
    set_threads(3)
    case = multi_add("float32_weights", 2)
    inputs = case.make(backend, torch.bfloat16, shape, grad=True)
    assert_same_bits(check(case, inputs), case.fused(*[laid_out(x, offset=1) for x in inputs]))


@both_implementations
def test_multi_add_accumulates_in_float32(module, backend):
    x = torch.ones(1024, 9, dtype=torch.bfloat16, device=backend)
    assert module.multi_add(x).tolist() == [1024] * 9


def test_multi_add_of_experts_stacked_first(backend):
    draw = Draw(backend, torch.float16)
    x, weights = draw((4, 9, 24)).transpose(0, 1), draw((4, 9)).T
    check(multi_add("weights"), [x.requires_grad_(), weights.requires_grad_()])


@each_dtype(FLOATS, "other")
@each([EXPERTS[0], multi_add("weights"), router("bias", k=2)])
def test_second_input_never_widens_the_result(case, other, device):
    for dtype in FLOATS:
        x, second = case.make(device, dtype, grad=True)
        results = check(case, [x, second.detach().to(other).requires_grad_()])
        first = results[0] if isinstance(results, tuple) else results
        assert first.dtype == case.result_dtypes(dtype)[0]


@each_dtype(HALVES)
def test_scores_of_16_bit_logits_are_those_of_float32_ones(dtype, backend):
    x, bias = EXPERTS[0].make(backend, dtype, (9, 256))
    assert_same_bits(fusewise.biased_sigmoid(x, bias), fusewise.biased_sigmoid(x.float(), bias))
    assert_same_bits(*[fusewise.sigmoid_topk(v, bias, k=8) for v in (x, x.float())])


@each_dtype()
@pytest.mark.parametrize("width", [1, 2, 8, 33, 256, 1000, 3584, 16384, 16391, 131072])
def test_normalize_sum_at_any_width(width, dtype, backend):
    case = normalize_sum(sigmoid=width % 2 == 0, scale=float(width))
    (x,) = case.make(backend, dtype, (2, width), grad=True)
    assert_same_bits(check(case, [x]), case.fused(laid_out(x, gaps=[3], offset=1)))


@both_implementations
def test_normalize_sum_at_the_edges(module, backend):
    x = torch.tensor([[0, 0, 0], [3, -1, 2], [1, NAN, 1]], device=backend)
    expected = torch.tensor([[0, 0, 0], [0.75, -0.25, 0.5], [NAN] * 3], device=backend)
    torch.testing.assert_close(module.normalize_sum(x), expected, equal_nan=True)
    logits = torch.tensor([-INF, INF, INF], device=backend)
    torch.testing.assert_close(module.normalize_sum(logits, sigmoid=True).tolist(), [0.0, 0.5, 0.5])


# Experts, groups, groups kept, k.
ROUTERS = [(256, 8, 4, 8), (160, 8, 3, 6), (384, 1, 1, 8), (72, 3, 2, 5), (1000, 10, 3, 17)]
EXTREME_ROUTERS = [(1, 1, 1, 1), (33, 1, 1, 33), (64, 64, 5, 5), (70, 35, 34, 40), (96, 2, 2, 3)]
EXTREME_ROUTERS += [
    (1024, 1, 1, 1024),
    (1024, 512, 100, 70),
    (1024, 1024, 1023, 2),
    (1023, 3, 1, 8),
]


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("experts", "groups", "top_groups", "k"), ROUTERS)
def test_against_deepseek_v3(experts, groups, top_groups, k, normalize, device):
    modeling = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    config = modeling.DeepseekV3Config(
        hidden_size=16,
        n_routed_experts=experts,
        n_group=groups,
        topk_group=top_groups,
        num_experts_per_tok=k,
        norm_topk_prob=normalize,
    )
    theirs, draw = modeling.DeepseekV3TopkRouter(config).to(device), Draw(device)
    theirs.weight.data, bias = draw((experts, 16)) / 12, draw((experts,)) / 20
    theirs.e_score_correction_bias.copy_(bias)
    logits, weights, indices = theirs(draw((50, 16)))

    options = {"groups": groups, "top_groups": top_groups, "normalize": normalize}
    ours = fusewise.sigmoid_topk(logits, bias, k=k, **options, scale=config.routed_scaling_factor)
    # Their experts come in any order.
    found, expected = (
        torch.zeros_like(logits).scatter(1, chosen, values)
        for values, chosen in (ours, (weights, indices))
    )
    torch.testing.assert_close(found, expected)
    grad = draw(logits.shape)
    torch.testing.assert_close(*[torch.autograd.grad(y, logits, grad) for y in (found, expected)])


@each_dtype([torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("experts", "groups", "top_groups", "k"), ROUTERS + EXTREME_ROUTERS)
def test_router_of_any_size(experts, groups, top_groups, k, dtype, backend):
    case = router("bias", k=k, groups=groups, top_groups=top_groups)
    check(case, case.make(backend, dtype, (13, experts), grad=True))


@pytest.mark.parametrize(("experts", "groups", "top_groups", "k"), ROUTERS + EXTREME_ROUTERS)
def test_ties_nan_and_infinities_choose_like_the_reference(experts, groups, top_groups, k, backend):
    """σ of these logits is exact, so both see the same ties."""
    draw = Draw(backend)
    logits = torch.tensor([-INF, 0, 0, INF, NAN, -NAN], device=backend)
    logits = logits[draw.integers((40, experts), 3).long()]
    logits[0], logits[1], logits[2, 1:] = NAN, 0, NAN
    bias = torch.tensor([-INF, -1, 0, 0.5], device=backend)[draw.integers((experts,), 2).long()]
    options = {"k": k, "groups": groups, "top_groups": top_groups}
    for given in (None, bias):
        weights, indices = fusewise.sigmoid_topk(logits, given, **options)
        assert (indices.sort().values.diff() > 0).all()
        expected = fusewise.reference.sigmoid_topk(logits, given, **options)
        torch.testing.assert_close((weights, indices), expected, equal_nan=True)


def chosen(module, logits, device, bias=None, **options):
    logits = torch.tensor(logits, dtype=torch.float32, device=device)
    bias = bias and torch.tensor(bias, dtype=torch.float32, device=device)
    return module.sigmoid_topk(logits, bias, **options)[1].tolist()


@both_implementations
def test_order_of_experts(module, backend):
    assert chosen(module, [0, 2, 2, 1, 2], backend, k=4) == [1, 2, 4, 3]
    assert chosen(module, [NAN, -INF, NAN, 0], backend, k=4) == [3, 1, 0, 2]
    assert chosen(module, [NAN, 0, 0], backend, [0, -INF, 0], k=3) == [2, 1, 0]


@both_implementations
def test_order_of_groups(module, backend):
    one_of_two = {"k": 3, "groups": 2, "top_groups": 1}
    # Neither the best expert nor the sum of all decides, but the two best.
    assert chosen(module, [9, -1, -1, 2, 1, -9], backend, **one_of_two) == [3, 4, 5]
    assert chosen(module, [1, 1, 1, 2, 1, -9], backend, **one_of_two) == [3, 4, 5]
    assert chosen(module, [0, 0, 0, 0, 0, 0], backend, **one_of_two) == [0, 1, 2]
    assert chosen(module, [9, NAN, NAN, NAN, -9, -9], backend, **one_of_two) == [4, 5, 3]
    # A negative score in a kept group still beats any expert of a dropped one.
    assert chosen(module, [0] * 6, backend, [-3, -3, -3, -1, -2, -9], **one_of_two) == [3, 4, 5]


@both_implementations
def test_bias_by_group(module, backend):
    bias = torch.zeros(16, device=backend)
    bias[[9, 10, 15, 12]] = torch.tensor([0.4, 0.3, 0.2, 0.1], device=backend)
    options = {"k": 4, "groups": 4, "top_groups": 2, "normalize": False}
    weights, indices = module.sigmoid_topk(torch.zeros(3, 16, device=backend), bias, **options)
    assert indices.tolist() == [[9, 10, 15, 12]] * 3
    torch.testing.assert_close(weights, torch.full_like(weights, 0.5))


@both_implementations
def test_only_chosen_logits_get_a_gradient(module, backend):
    logits = torch.tensor([0, NAN, 1, -INF], device=backend, requires_grad=True)
    weights, indices = module.sigmoid_topk(logits, k=2)
    weights[0].backward()
    assert not indices.requires_grad
    assert logits.grad.sign().tolist() == [-1, 0, 1, 0]
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("module", [fusewise, fusewise.reference], ids=["op", "reference"])
@pytest.mark.parametrize("normalize", [False, True])
def test_a_nan_spreads_over_its_own_row_of_a_softmax(module, normalize, backend):
    logits = torch.tensor([[0, 1, 2, 3], [INF, 1, NAN, 3], [0, 1, 2, -NAN]], device=backend)
    weights, indices = module.softmax_topk(logits, k=2, normalize=normalize)
    assert weights.isnan().tolist() == [[False] * 2, [True] * 2, [True] * 2]
    assert indices.tolist() == [[3, 2], [2, 0], [3, 2]]
