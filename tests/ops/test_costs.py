"""No hidden work: no copy of a view, one launch, and no memory beyond results and scratch."""

import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fusewise
from support.expectations import gradients_of
from support.layouts import LAYOUTS
from support.op_table import CASES, ELEMENTWISE, IMAGES, as_tuple, each, float_tensors, has_rows

SHAPE = (16, 128, 256)
# A GPU's scratch grows with its number of threads, and is small only beside a larger input.
REPEATS = {"cpu": 1, "cuda": 64}


def views_of(case, device, repeats=1):
    """Views with a dense last dimension, and for the elementwise ops dense permutations too."""
    inputs = [
        x.repeat_interleave(repeats, dim=0) if has_rows(x) else x
        for x in case.make(device, torch.bfloat16, SHAPE)
    ]
    for x in float_tensors(inputs):
        x.requires_grad_(case.differentiable)
    if case.family == "rotary":  # ATen makes the gradients of cos and sin.
        inputs[1:3] = inputs[1].detach(), inputs[2].detach()
    yield inputs
    for name in ["misaligned_rows", "channels_last"][: 2 if case in ELEMENTWISE else 1]:
        yield [LAYOUTS[name](x) for x in inputs]


def bytes_allocated(function, device):
    """What the function returns, and all that it allocated, whether freed since or not."""
    if device == "cuda":
        before = torch.cuda.memory_stats().get("requested_bytes.all.allocated", 0)
        return function(), torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as recorded:
        returned = function()
    events = recorded.profiler.kineto_results.events()
    return returned, sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")


# The gradient of a [..., 1] operand is added up by ATen, from its stored terms.
@each([case for case in CASES if not case.variant.endswith("-row")])
def test_memory(case, device):
    smallest_copy = 2 * math.prod(SHAPE) * REPEATS[device]
    for inputs in views_of(case, device, REPEATS[device]):
        results, taken = bytes_allocated(lambda x=inputs: as_tuple(case.fused(*x)), device)
        # The norms of images have some numbers for each channel, which here is only 512 bytes.
        scratch = smallest_copy // (8 if case in IMAGES else 32)
        assert 0 <= taken - sum(r.nbytes for r in results) <= scratch
        # torch sums a broadcast addend's gradient, and on a GPU takes scratch of its own for that.
        if case.differentiable and (case.id, device) != ("add_rms_norm-broadcast", "cuda"):
            arguments = inputs, results, [torch.ones_like(r) for r in float_tensors(results)]
            gradients, taken = bytes_allocated(lambda a=arguments: gradients_of(*a), device)
            taken -= sum(g.nbytes for g in float_tensors(gradients))
            # An operand with a row for each position has float32 sums of its own size.
            taken -= sum(4 * g.numel() for g in float_tensors(gradients) if g.ndim == 2)
            assert taken <= smallest_copy // 2


@pytest.mark.cuda
def test_each_forward_is_one_kernel():
    calls = [(case, inputs) for case in CASES for inputs in views_of(case, "cuda")]
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recorded, torch.no_grad():
        for case, inputs in calls:
            case.fused(*inputs)
        torch.cuda.synchronize()
    names = [e.name for e in recorded.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    if not names:
        pytest.skip("the profiler cannot see the GPU")
    launches = {"group_norm": 3, "channel_rms_norm": 2}  # Their sums come first.
    assert {name for name in names if "at::" in name or name.startswith("Mem")} == set()
    assert sum("fusewise" in name for name in names) == sum(
        launches.get(c.name, 1) for c, _ in calls
    )


def test_memory_for_a_narrowed_bias_is_taken_once(device):
    x = torch.ones(2, 1024, device=device)
    bias = torch.ones(1024, dtype=torch.float64, device=device)
    gate = {"act": "silu", "gated": True, "interleaved": True}
    y, allocated = bytes_allocated(lambda: fusewise.scaled_act(x, bias=bias, **gate), device)
    assert allocated == y.nbytes + bias.float().nbytes
