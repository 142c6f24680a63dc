"""Kinds of input that have broken other libraries. Offsets beyond 32 bits are in test_huge.py."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusewise
from support.bounds import Bounded, assert_same_bits, assert_within, rounding, ulp
from support.expectations import check, draw_grads, gradients_of
from support.layouts import laid_out
from support.op_table import (
    CASES,
    DIFFERENTIABLE,
    GATED,
    ONE_PER_OP,
    Draw,
    as_tuple,
    each,
    each_dtype,
    float_tensors,
)

TRAINABLE = [case for case in ONE_PER_OP if case.differentiable]


@pytest.mark.parametrize("half", [1, 4, 12, 2730, 3420])
@pytest.mark.parametrize("offset", [0, 1])
def test_misaligned_half(half, offset, backend):
    x = laid_out(torch.ones(2, 2 * half, dtype=torch.bfloat16, device=backend), offset=offset)
    assert fusewise.swiglu(x).unique().tolist() == [0.73046875]


@each([case for case in GATED if case.variant in ("packed", "bias")])
def test_misaligned_half_of_every_gate(case, device):
    for half in (4, 12, 2730, 3420):
        inputs = case.make(device, torch.bfloat16, (1, 2, half), grad=True)
        check(case, inputs)
        check(case, [laid_out(x, offset=1) for x in inputs])


@each(CASES)
@pytest.mark.parametrize("shape", [(0, 4096), (4, 0)])
def test_no_rows(case, shape, device):
    inputs = case.make(device, torch.bfloat16, shape, grad=case.differentiable)
    results = check(case, inputs)
    assert (
        as_tuple(results)[0].numel() == 0
        or case.name.endswith("_topk")
        or (case.family == "loss" and shape[0] > 0)
    )


@each_dtype()
@each(CASES)
def test_view_after_a_split(case, dtype, device):
    inputs = case.make(device, dtype, (4, 16, 128))
    views = [laid_out(x, gaps=[0, 2048]) if getattr(x, "ndim", 0) > 2 else x for x in inputs]
    assert_same_bits(case.fused(*views), case.fused(*inputs))


def forward_and_backward(case, inputs, grads):
    results = as_tuple(case.fused(*inputs))
    gradients = float_tensors(gradients_of(inputs, results, grads)) if case.differentiable else []
    return [r.detach() for r in results], gradients


@pytest.mark.cuda
@each(ONE_PER_OP)
def test_side_stream(case):
    inputs, values = (case.make("cuda", seed=seed, grad=case.differentiable) for seed in (0, 1))
    grads = draw_grads(case.fused(*values))
    expected = forward_and_backward(case, values, grads)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run before the new values are in.
        torch.cuda._sleep(20_000_000)
        for x, value in zip(inputs, values, strict=True):
            if isinstance(x, torch.Tensor):
                x.detach().copy_(value.detach())
        found = forward_and_backward(case, inputs, grads)
    torch.cuda.synchronize()
    assert_same_bits(found, expected)


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each(ONE_PER_OP)
def test_gpu_that_is_not_current(case):
    with torch.cuda.device(0):
        results = check(case, case.make("cuda:1", grad=case.differentiable))
        assert torch.cuda.current_device() == 0
    assert all(r.device.index == 1 for r in as_tuple(results))


@pytest.mark.cuda
@each(TRAINABLE)
def test_graph_replay(case):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        inputs = case.make("cuda", grad=True)
        grads = draw_grads(case.fused(*inputs))
        doubled = [2 * gradient for gradient in forward_and_backward(case, inputs, grads)[1]]
    with torch.cuda.graph(graph, stream=stream):
        _, gradients = forward_and_backward(case, inputs, grads)
    for grad in grads:
        grad *= 2
    graph.replay()
    torch.testing.assert_close(gradients, doubled, rtol=0, atol=0)


def test_saved_input_is_not_overwritten(backend):
    x = torch.zeros(40, device=backend, requires_grad=True)
    e = x.exp()
    loss = fusewise.swiglu(e, e).sum()
    for _ in range(2):
        (gradient,) = torch.autograd.grad(loss, x, retain_graph=True)
        torch.testing.assert_close(gradient, torch.full_like(x, 1.658729), rtol=1e-6, atol=0)
        assert (e == 1).all()


@each(DIFFERENTIABLE)
def test_backward_twice(case, device):
    inputs = case.make(device, grad=True)
    results = float_tensors(as_tuple(case.fused(*inputs)))
    arguments = results, float_tensors(inputs), draw_grads(results)
    runs = [
        torch.autograd.grad(*arguments, retain_graph=True, materialize_grads=True) for _ in range(2)
    ]
    assert_same_bits(*runs)


@each(TRAINABLE)
def test_checkpointing_under_autocast(case, device):
    x, *rest = case.make(device, grad=True)
    weight = Draw(device).positive((x.shape[-1],) * 2).div(50).requires_grad_()

    def block(x):
        return as_tuple(case.fused(torch.nn.functional.linear(x, weight), *rest))[0]

    with torch.autocast(device, torch.bfloat16):
        results = [block(x), checkpoint(block, x, use_reentrant=False)]
    assert_same_bits(*[gradients_of([x, weight], r, draw_grads(r)) for r in results])


@pytest.mark.parametrize("threads", [1, 2])
def test_one_value_repeated(threads, backend, set_threads):
    set_threads(threads)
    for function in (fusewise.gelu, fusewise.silu):
        runs = [function(torch.full((n,), -0.7, device=backend)) for n in (*range(1, 68), 100003)]
        assert len(torch.cat(runs).unique()) == 1


def test_negative_tail(backend):
    found = fusewise.gelu(torch.tensor([-5.5, -6, -10], device=backend)).cpu()
    expected = torch.tensor([-1.04443e-7, -5.91953e-9, -7.61985e-23])
    # The bound at -10 is 4 · 2⁻²³ · (1 + x²) of the value.
    torch.testing.assert_close(found, expected, rtol=5e-5, atol=0)


def assert_sum_of(terms, found):
    """To the precision of `found`, for terms of one sign, whose sum a 16-bit accumulator loses."""
    exact = terms.sum(0, dtype=torch.float64).cpu()
    error = ulp(exact, found.dtype) + rounding(torch.float32, len(terms)) * exact.abs()
    assert_within(found, Bounded(exact, error))


@pytest.fixture(scope="module")
def long_inputs():
    draw = Draw(dtype=torch.bfloat16)
    return draw.positive((65536, 128)), draw.positive((65536, 128))


def test_long_sums_of_biases_and_factors(long_inputs, backend):
    x, grad = (t.to(backend) for t in long_inputs)
    vector = torch.zeros(128, dtype=torch.bfloat16, device=backend, requires_grad=True)

    def gradient(result, grad=grad):
        return torch.autograd.grad(result, vector, grad)[0]

    assert_sum_of(grad, gradient(fusewise.bias_act(x, vector, act="relu")))
    assert_sum_of(grad.float() * x, gradient(fusewise.addcmul(x, x, vector)))
    of_gate = gradient(fusewise.gated_act(x, None, vector, act="relu"), grad[:, :64])
    assert_sum_of(grad[:, :64].float().repeat(1, 2) * x.roll(64, 1), of_gate)


def test_build_for_another_torch(tmp_path):
    source = Path(fusewise.__file__).parent
    package = shutil.copytree(source, tmp_path / "fusewise", ignore=shutil.ignore_patterns("*.so"))
    (package / "_built_with.json").write_text(json.dumps({"torch": "1.2.3"}))
    run = subprocess.run(
        [sys.executable, "-c", "import fusewise"], cwd=tmp_path, capture_output=True, text=True
    )
    message = run.stderr.splitlines()[-1]
    assert message.startswith("ImportError")
    assert all(part in message for part in ("1.2.3", torch.__version__, "pip install"))
