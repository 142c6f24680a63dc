"""Every case against the float64 oracle and eager PyTorch, forward and backward."""

import itertools

import pytest
import torch

from support.bounds import assert_same_bits
from support.expectations import check, check_gradients, draw_grads, gradients_of
from support.op_table import (
    CASES,
    DIFFERENTIABLE,
    ELEMENTWISE,
    FLOATS,
    HALVES,
    ONE_PER_OP,
    ROUNDING_ONCE,
    as_tuple,
    each,
    each_dtype,
    float_tensors,
    is_float,
)

WITH_SEVERAL_INPUTS = [case for case in CASES if len(float_tensors(case.make())) > 1]


@each_dtype(FLOATS)
@each(CASES)
def test_against_the_oracle(case, dtype, backend):
    for shape in [(3, 5, 24), (2, 7, 131)]:
        results = check(case, case.make(backend, dtype, shape, grad=case.differentiable))
        assert tuple(r.dtype for r in as_tuple(results)) == case.result_dtypes(dtype)


@each_dtype()
@each([case for case in ROUNDING_ONCE if case.family != "quantised"])
def test_against_eager(case, dtype, device):
    inputs = case.make(device, dtype)
    torch.testing.assert_close(case.op(*inputs), case.eager(*inputs))


@each(CASES)
def test_single_elements_and_high_ranks(case, device):
    for shape in [(), (1,), (1, 1), (2, 1, 3, 1, 2, 2, 1, 2, 3, 8)]:
        if len(shape) >= case.min_rank:
            check(case, case.make(device, torch.bfloat16, shape, grad=case.differentiable))


@each(DIFFERENTIABLE)
def test_gradcheck(case, device):
    inputs = case.make(device, torch.float64, (2, 3, 4), grad=True)
    assert torch.autograd.gradcheck(case.fused, inputs, fast_mode=True)


@each([case for case in WITH_SEVERAL_INPUTS if case.differentiable])
def test_each_subset_of_gradients(case, device):
    inputs = case.make(device, torch.bfloat16)
    leaves = float_tensors(inputs)
    for wanted in itertools.product([False, True], repeat=len(leaves)):
        for x, needs in zip(leaves, wanted, strict=True):
            x.requires_grad_(needs)
        check(case, inputs)


@each([case for case in DIFFERENTIABLE if len(draw_grads(case.eager(*case.make()))) > 1])
@pytest.mark.parametrize("used", [0, 1])
def test_gradient_of_one_result_only(case, used, device):
    inputs = case.make(device, grad=True)
    results = case.fused(*inputs)
    grads = draw_grads(results)
    grads[1 - used].zero_()
    check_gradients(
        case, inputs, results, grads, gradients_of(inputs, results[used], [grads[used]])
    )


@each_dtype([torch.float32, torch.bfloat16])
@each(DIFFERENTIABLE)
def test_expanded_incoming_gradient(case, dtype, device):
    inputs = case.make(device, dtype, grad=True)
    for part in [(0, 0, 0), (0, 0), (..., slice(1))]:
        results = case.fused(*inputs)
        grads = [grad[part[: grad.ndim]].expand(grad.shape) for grad in draw_grads(results)]
        check_gradients(case, inputs, results, grads, gradients_of(inputs, results, grads))


@each(CASES)
def test_inputs_and_incoming_gradients_are_left_alone(case, backend):
    inputs = case.make(backend, torch.bfloat16, grad=case.differentiable)
    results = case.fused(*inputs)
    grads = draw_grads(results) if case.differentiable else []
    if grads:
        gradients_of(inputs, results, grads)
        assert_same_bits(grads, draw_grads(results))
    assert_same_bits(float_tensors(inputs), float_tensors(case.make(backend, torch.bfloat16)))
    addresses = {x.untyped_storage().data_ptr() for x in float_tensors(inputs)}
    assert not addresses & {r.untyped_storage().data_ptr() for r in as_tuple(results)}


@each([case for case in CASES if case.has_out_dtype])
def test_out_dtype(case, device):
    pairs = [(torch.bfloat16, torch.float32), (torch.float16, torch.float32)]
    pairs += [(torch.float32, half) for half in HALVES] + [tuple(HALVES)]
    pairs += [(torch.float64, torch.float32), (torch.float32, torch.float64)]
    for dtype, out_dtype in pairs:
        inputs = case.make(device, dtype, grad=case.differentiable)
        assert as_tuple(check(case, inputs, out_dtype=out_dtype))[0].dtype == out_dtype


@each_dtype(HALVES)
@each([case for case in ROUNDING_ONCE if case in ELEMENTWISE])
def test_float32_result_is_that_of_the_widened_inputs(case, dtype, backend):
    inputs = case.make(backend, dtype)
    widened = [x.float() if is_float(x) else x for x in inputs]
    assert_same_bits(case.fused(*inputs, out_dtype=torch.float32), case.fused(*widened))


@each([case for case in WITH_SEVERAL_INPUTS if case in ELEMENTWISE])
def test_mixed_dtypes(case, device):
    for first, rest in itertools.permutations(FLOATS, 2):
        x, *others = (
            case.make(device, first, grad=True)[:1] + case.make(device, rest, grad=True)[1:]
        )
        is_bias = case.family == "bias" or case.variant == "bias"
        promoted = first if is_bias else torch.result_type(x, others[-1])
        assert check(case, (x, *others)).dtype == promoted


@each(ONE_PER_OP)
def test_autocast_changes_nothing(case, device):
    for dtype in (torch.float32, torch.float16):
        inputs = case.make(device, dtype)
        with torch.autocast(device, torch.bfloat16):
            results = case.fused(*inputs)
        assert_same_bits(results, case.fused(*inputs))
