"""Seeded property tests over shapes, strides and storage offsets."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.bounds import assert_same_bits
from support.expectations import check
from support.layouts import assert_guards_intact, guarded, laid_out, strides_for
from support.op_table import CASES, TUNED, WITH_OUT, as_tuple

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
WIDTHS = st.one_of(st.integers(0, 70), st.integers(1, 40).map(lambda n: 8 * n))


def shapes(case):
    outer = st.lists(st.integers(0, 5), min_size=max(case.min_rank - 1, 0), max_size=3)
    return st.builds(lambda outer, width: (*outer, width), outer, WIDTHS)


def layouts(rank):
    return st.fixed_dictionaries(
        {
            "order": st.none() | st.permutations(range(rank)),
            "gaps": st.lists(st.sampled_from([0, 1, 3, 8]), max_size=rank),
            "step": st.sampled_from([1, 1, 2, 3]),
        }
    )


def draw_call(data, cases, device):
    case = {case.id: case for case in cases}[data.draw(st.sampled_from([c.id for c in cases]))]
    dtype, shape = data.draw(st.sampled_from(TUNED)), data.draw(shapes(case))
    return case, lambda grad: case.make(device, dtype, shape, grad=grad)


@seeded
@given(data=st.data())
def test_any_view_is_right_and_equals_its_copy(backend, data):
    case, make = draw_call(data, CASES, backend)
    dense = make(case.differentiable)
    views = [
        laid_out(x, **data.draw(layouts(x.ndim)), offset=data.draw(st.integers(0, 9)))
        if isinstance(x, torch.Tensor)
        else x
        for x in dense
    ]
    assert_same_bits(check(case, views), case.fused(*dense))


@seeded
@given(data=st.data())
def test_any_out_is_filled_and_nothing_else(backend, data):
    case, make = draw_call(data, WITH_OUT, backend)
    inputs = make(False)
    usual = as_tuple(case.fused(*inputs))[0]
    strides = strides_for(usual.shape, **data.draw(layouts(usual.ndim)))
    out, buffer = guarded(usual.shape, strides, data.draw(st.integers(0, 9)), usual.dtype, backend)
    case.fused(*inputs, out=out)
    assert_same_bits(out, usual)
    assert_guards_intact(out, buffer)
