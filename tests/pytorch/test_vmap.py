"""vmap runs a batching rule, and gives what a loop over the samples gives."""

import pytest
import torch
from harness import (
    F64,
    INFERENCE_ONLY,
    assert_close,
    assert_same,
    is_tensor,
    of_floats,
    outcome,
    outs_for,
)
from torch import func
from torch.utils._python_dispatch import TorchDispatchMode

import fusewise
from support.op_table import (
    CASES,
    DIFFERENTIABLE,
    ONE_PER_OP,
    WITH_OUT,
    Draw,
    as_tuple,
    each,
    float_tensors,
)

BATCH = 3


@pytest.fixture(autouse=True)
def no_loop_fallback():
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


def batch_of(case, device, mapped, dtype=F64, dim=0, grad=False):
    """Inputs in which those at the positions `mapped` are stacked along `dim`, and `in_dims`."""
    samples = [case.make(device, dtype, seed=seed) for seed in range(BATCH)]
    inputs = [
        torch.stack([sample[i] for sample in samples], dim) if i in mapped else x
        for i, x in enumerate(samples[0])
    ]
    for x in inputs:
        if grad and is_tensor(x) and x.is_floating_point():
            x.requires_grad_()
    return inputs, tuple(dim if i in mapped else None for i in range(len(inputs)))


def looped(function, in_dims):
    def run(*inputs):
        pairs = list(zip(inputs, in_dims, strict=True))
        results = [
            as_tuple(function(*[x if d is None else x.select(d, i) for x, d in pairs]))
            for i in range(BATCH)
        ]
        return tuple(map(torch.stack, zip(*results, strict=True)))

    return run


def tensor_positions(case):
    return [i for i, x in enumerate(case.make()) if is_tensor(x)]


@each(CASES)
def test_each_input_alone_and_all_together(case, device):
    positions = tensor_positions(case)
    for mapped, dim in [*[([i], -1) for i in positions], (positions, 0)]:
        inputs, in_dims = batch_of(case, device, mapped, dim=dim, grad=case.differentiable)
        assert_close(
            outcome(func.vmap(case.fused, in_dims), inputs),
            outcome(looped(case.eager, in_dims), inputs),
        )


class FusedCalls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        self.count += op.namespace == "fusewise" and not as_tuple(results)[0].is_meta
        return results


@each(CASES)
def test_a_batch_of_data_is_one_fused_call_with_the_same_bits(case, device):
    inputs, in_dims = batch_of(case, device, tensor_positions(case)[:1], torch.bfloat16)
    with FusedCalls() as calls:
        results = func.vmap(case.fused, in_dims)(*inputs)
    assert calls.count == 1
    assert_same(results, looped(case.fused, in_dims)(*inputs))


@each(CASES)
def test_nested(case, device):
    """The outer level maps over the first tensor, and the inner one over the last."""
    first, *_, last = tensor_positions(case) * 2
    inputs, inner = batch_of(case, device, [last])
    outer = tuple(0 if i == first else None for i in range(len(inputs)))
    inputs[first] = torch.stack([inputs[first].roll(i) for i in range(BATCH)])
    assert_close(
        func.vmap(func.vmap(case.fused, inner), outer)(*inputs),
        looped(looped(case.eager, inner), outer)(*inputs),
    )


@each(DIFFERENTIABLE)
def test_per_sample_gradients(case, device):
    inputs, _ = batch_of(case, device, tensor_positions(case)[:1])

    def gradient(function):
        function, floats = of_floats(function, inputs)
        in_dims = (0, *[None] * (len(floats) - 1))
        loss = lambda *x: sum(r.square().sum() for r in function(*x))  # noqa: E731
        return func.grad(loss, tuple(range(len(floats)))), in_dims, floats

    fused, in_dims, floats = gradient(case.fused)
    eager, _, _ = gradient(case.eager)
    assert_close(func.vmap(fused, in_dims)(*floats), looped(eager, in_dims)(*floats))


@pytest.mark.parametrize("shape", [(), (4,)])
def test_a_0d_sample_promotes_as_a_0d_tensor(shape, device):
    draw = Draw(device)
    for a, b in [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]:
        inputs = draw(shape, a), draw([BATCH], b)
        assert_same(
            func.vmap(fusewise.mul, (None, 0))(*inputs), looped(fusewise.mul, (None, 0))(*inputs)
        )


def test_errors_speak_of_one_sample():
    with pytest.raises(IndexError, match=r"dim is -2.*\[4\]"):
        func.vmap(lambda x: fusewise.gated_act(x, dim=-2))(torch.ones(2, 4))
    with pytest.raises(RuntimeError, match=r"fusewise\.swiglu: x"):
        func.vmap(fusewise.swiglu)(torch.ones(4))


@each([case for case in ONE_PER_OP if case in WITH_OUT])
def test_out_is_refused(case):
    outs = outs_for(case.fused(*case.make()))
    inputs, in_dims = batch_of(case, "cpu", tensor_positions(case)[:1], torch.float32)
    with pytest.raises(RuntimeError, match=f"{case.name}: out= does not work under vmap"):
        func.vmap(lambda *x: case.fused(*x, **outs), in_dims)(*inputs)


@pytest.mark.parametrize("mapped", [0, 1], ids=["x", "bias"])
@pytest.mark.parametrize(("layout", "stride"), [("column", 5), ("column_aligned", 8)])
def test_each_sample_of_scales_has_the_layout_asked_for(layout, stride, mapped, device):
    def quantise(x, bias):
        return fusewise.act_quant(x, bias=bias, group_size=32, scale_layout=layout)

    draw = Draw(device, F64)
    in_dims = (0, None) if mapped == 0 else (None, 0)
    inputs = (
        (draw((BATCH, 5, 96)), draw([96])) if mapped == 0 else (draw((5, 96)), draw((BATCH, 96)))
    )
    q, scale = func.vmap(quantise, in_dims)(*inputs)
    assert scale[1].stride() == (1, stride)
    assert_close((q, scale), looped(quantise, in_dims)(*inputs))


@each(INFERENCE_ONLY)
def test_inference_ops_refuse_backward_whatever_is_mapped(case, device):
    for position in tensor_positions(case):
        inputs, in_dims = batch_of(case, device, [position], torch.float32, grad=True)
        for result in float_tensors(as_tuple(func.vmap(case.fused, in_dims)(*inputs))):
            with pytest.raises(RuntimeError, match="inference"):
                result.float().sum().backward()
