"""Every option of the gated units, and their edges."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import fusewise
from support.bounds import assert_same_bits
from support.expectations import check
from support.op_table import ACTS, FLOATS, Draw, biased, both_implementations, each_dtype, gated

INF, NAN = math.inf, math.nan
LIMITS = [{}, {"limit": 1.5}, {"limit": 1.5, "limit_after": True}]


@each_dtype()
@pytest.mark.parametrize("act", ACTS)
def test_each_act_with_each_limit_and_offset(act, dtype, backend):
    beta = {"beta": 1.702} if act == "swish" else {}
    for limit, offset in itertools.product(LIMITS, [0.0, -0.75]):
        case = gated("gated_act", "bias", act=act, offset=offset, **beta, **limit)
        check(case, case.make(backend, dtype, (9, 40), grad=True))


@each_dtype()
@pytest.mark.parametrize("form", ["packed", "bias"])
def test_each_way_of_packing(form, dtype, backend):
    for interleaved, swap, dim in itertools.product([False, True], [False, True], [0, 1, -1]):
        case = gated("gated_act", form, interleaved=interleaved, swap=swap, dim=dim, limit=2.0)
        for shape in [(3, 4, 16), (2, 3, 21)]:
            check(case, case.make(backend, dtype, shape, grad=True))


@pytest.mark.parametrize("shapes", [[(5, 8), ()], [(), (5, 8)], [(5, 1), (8,)], [(8,), (3, 5, 8)]])
@pytest.mark.parametrize("swap", [False, True])
def test_either_operand_broadcasts(shapes, swap, backend):
    draw = Draw(backend, torch.bfloat16)
    check(gated("gated_act", "up", swap=swap), [draw(s).requires_grad_() for s in shapes])


@pytest.mark.parametrize("dim", [0, 1, 2, 3, -1, -4])
def test_bias_along_each_dimension(dim, backend):
    case = biased("bias_act", act="silu", dim=dim)
    check(case, case.make(backend, torch.float16, (3, 8, 5, 16), grad=True))


@both_implementations
@each_dtype(FLOATS)
@pytest.mark.parametrize("limit_after", [False, True])
def test_no_gradient_passes_at_the_limit(module, dtype, limit_after, backend):
    a = torch.tensor([2.0, 1, 1, 1, 3, -3], dtype=dtype, device=backend, requires_grad=True)
    b = torch.tensor([1.0, 2, -2, 1, 3, -3], dtype=dtype, device=backend, requires_grad=True)
    y = module.gated_act(a, b, act="identity", limit=2.0, limit_after=limit_after)
    y.sum().backward()
    assert y.tolist() == [2, 2, -2, 1, 4, 6]
    assert a.grad.tolist() == [0, 2, -2, 1, 0, -2]
    assert b.grad.tolist() == [2, 0, 0, 1, 0, 0]


@both_implementations
@each_dtype(FLOATS)
def test_products_follow_ieee(module, dtype, backend):
    a = torch.tensor([-INF, -INF, INF, INF, NAN, 1], dtype=dtype, device=backend)
    b = torch.tensor([INF, 2, -2, 0, 1, NAN], dtype=dtype, device=backend)
    expected = torch.tensor([NAN, 0, -INF, NAN, NAN, NAN], dtype=dtype, device=backend)
    for function in (module.swiglu, module.geglu, module.reglu):
        torch.testing.assert_close(function(a, b), expected, equal_nan=True)


@both_implementations
@each_dtype(FLOATS)
@pytest.mark.parametrize("limit_after", [False, True])
def test_limit_holds_infinities_and_keeps_nan(module, dtype, limit_after, backend):
    a = torch.tensor([INF, INF, NAN, 1], dtype=dtype, device=backend)
    b = torch.tensor([INF, -INF, 1, NAN], dtype=dtype, device=backend)
    y = module.gated_act(a, b, act="relu", limit=2.0, limit_after=limit_after)
    assert y[:2].tolist() == [4, -4]
    assert y[2:].isnan().all()


@both_implementations
@pytest.mark.parametrize("limit", [INF, 1e300])
def test_limit_beyond_float32_is_no_limit(module, limit, device):
    x = Draw(device)((5, 16))
    assert_same_bits(module.gated_act(x, limit=limit), module.swiglu(x))
    assert_same_bits(module.swiglu_oai(x, limit=limit), module.swiglu_oai(x, limit=None))


def test_glu(device):
    x = Draw(device)((6, 10))
    for dim in (0, 1):
        glu = fusewise.gated_act(x, act="sigmoid", swap=True, dim=dim)
        torch.testing.assert_close(glu, F.glu(x, dim))


def test_packed_gradient_is_one_node(device):
    x = Draw(device)((6, 16)).requires_grad_()
    [(node, _), *_] = fusewise.swiglu(x).grad_fn.next_functions
    assert node.variable is x
