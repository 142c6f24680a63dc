"""A result depends on the values alone: not on position, layout, batch or threads."""

import pytest
import torch

import fusewise
from support.backends import BACKENDS, using
from support.bounds import assert_same_bits
from support.expectations import check, check_gradients, draw_grads, gradients_of
from support.layouts import LAYOUTS, laid_out
from support.op_table import (
    CASES,
    ELEMENTWISE,
    ONE_PER_OP,
    UNARY,
    as_tuple,
    each,
    each_dtype,
    float_tensors,
    has_rows,
)


def run(case, inputs, relay=lambda x: x):
    """The results, and the gradients that involve no sum over rows."""
    results = as_tuple(case.fused(*inputs))
    if not case.differentiable:
        return results
    gradients = gradients_of(inputs, results, [relay(grad) for grad in draw_grads(results)])
    size = max(x.numel() for x in float_tensors(inputs))
    return [*results, *[g for g in gradients if g is not None and g.numel() == size]]


# The sums of an image follow the order of its memory.
@each_dtype()
@each([case for case in CASES if case.family != "image"])
def test_layouts(case, dtype, backend):
    inputs = case.make(backend, dtype, (2, 8, 40), grad=case.differentiable)
    usual = run(case, inputs)
    for name, relay in LAYOUTS.items():
        assert_same_bits(run(case, [relay(x) for x in inputs], relay), usual, name)
        assert_same_bits(run(case, [relay(inputs[0]), *inputs[1:]]), usual, f"{name}, first only")


@each([case for case in CASES if case.differentiable and len(case.make()) > 1])
def test_reduced_gradients_in_any_layout(case, device):
    inputs = case.make(device, torch.bfloat16, (2, 8, 40), grad=True)
    for relay in LAYOUTS.values():
        moved = [relay(x) for x in inputs]
        results = case.fused(*moved)
        grads = [relay(grad) for grad in draw_grads(results)]
        check_gradients(case, moved, results, grads, gradients_of(moved, results, grads))


@each_dtype()
@each(UNARY)
def test_vector_body_and_tail(case, dtype, backend):
    (values,) = case.make(backend, dtype, (67,))
    whole = case.fused(values)
    assert_same_bits(torch.cat([case.fused(value) for value in values.split(1)]), whole)
    repeated = [case.fused(values[:1].repeat(count)) for count in range(1, 68)]
    assert_same_bits(torch.cat(repeated), whole[:1].expand(67 * 68 // 2))


@each_dtype([torch.float32, torch.bfloat16])
@each([case for case in CASES if case not in UNARY])
def test_row_does_not_depend_on_its_batch(case, dtype, backend):
    for rows, width in [(150, 37), (150, 256)]:
        inputs = case.make(backend, dtype, (rows, 2, width))
        whole = as_tuple(case.fused(*inputs))
        for part in (slice(0, 1), slice(7, 12), slice(149, 150)):
            some = [x[part] if has_rows(x) else x for x in inputs]
            assert_same_bits(as_tuple(case.fused(*some)), [r[part] for r in whole])


@each_dtype([torch.float32, torch.bfloat16])
@each([case for case in CASES if case in ONE_PER_OP or case.variant in ("bias", "broadcast")])
def test_narrow_rows(case, dtype, backend):
    """On the CPU, rows of a few columns have a loop of their own."""
    for width in (1, 2, 3, 4, 8, 12, 13):
        inputs = case.make(backend, dtype, (2, 35, width), grad=case.differentiable)
        apart = [laid_out(x, gaps=[3]) for x in inputs]
        assert_same_bits(check(case, apart), case.fused(*inputs))


@each([case for case in CASES if case in ONE_PER_OP or case.variant == "bias"])
def test_thread_count(case, set_threads):
    inputs = case.make("cpu", torch.float32, (3, 43, 1031), grad=case.differentiable)
    set_threads(1)
    usual = run(case, inputs)
    set_threads(3)
    assert_same_bits(run(case, inputs), usual)


@pytest.mark.parametrize("threads", [1, 3])
@each([c for c in CASES if c.differentiable and any(x.ndim < 3 for x in float_tensors(c.make()))])
def test_reduced_gradients_repeat(case, threads, device, set_threads):
    set_threads(threads)
    inputs = case.make(device, torch.float32, (3, 170, 136), grad=True)
    grads = draw_grads(case.fused(*inputs))
    runs = [float_tensors(gradients_of(inputs, case.fused(*inputs), grads)) for _ in range(3)]
    assert_same_bits(runs[1:], [runs[0]] * 2)


@each_dtype()
def test_packed_forms_agree_with_separate_operands(dtype, backend):
    (case,) = [case for case in CASES if case.id == "swiglu-up"]
    for width in (1, 4, 12, 32, 171):
        a, b = case.make(backend, dtype, (5, width))
        usual = fusewise.swiglu(a, b)
        assert_same_bits(fusewise.gated_act(b, a, swap=True), usual)
        for swap in (False, True):
            pair = [b, a] if swap else [a, b]
            assert_same_bits(fusewise.gated_act(torch.cat(pair, 1), swap=swap), usual)
            assert_same_bits(fusewise.gated_act(torch.cat(pair), dim=0, swap=swap), usual)
            woven = torch.stack(pair, -1).flatten(1)
            assert_same_bits(fusewise.gated_act(woven, interleaved=True, swap=swap), usual)


@each(ELEMENTWISE)
@pytest.mark.parametrize("layout", ["channels_last", "reversed_dims"])
def test_dense_layout_carries_over(case, layout, device):
    inputs = [LAYOUTS[layout](x) for x in case.make(device, shape=(2, 6, 3, 4))]
    result = case.fused(*inputs)
    assert result.stride() == LAYOUTS[layout](result).stride()


@each(CASES)
def test_rows_with_gaps_give_a_contiguous_result(case, device):
    inputs = [laid_out(x, gaps=[5]) for x in case.make(device)]
    assert as_tuple(check(case, inputs))[0].is_contiguous()


@pytest.mark.parametrize("isa", [name for name in BACKENDS if name != "cuda"])
def test_instruction_set_is_reported(isa):
    with using(isa):
        assert fusewise.build_info()["cpu_isa"] == isa
