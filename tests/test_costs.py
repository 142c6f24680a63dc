"""No hidden work: no copy of a view, one launch, and no memory beyond results and scratch."""

import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from expectations import draw_grads, gradients_of
from layouts import LAYOUTS
from op_table import CASES, ELEMENTWISE, as_tuple, each, float_tensors

SHAPE = (16, 128, 256)
FULL_SIZE_BYTES = 2 * math.prod(SHAPE)  # The least that a copy would take.


def views_of(case, device):
    """Views with a dense last dimension, and for the elementwise ops dense permutations too."""
    inputs = case.make(device, torch.bfloat16, SHAPE, grad=case.differentiable)
    names = ["misaligned_rows", "channels_last"] if case in ELEMENTWISE else ["misaligned_rows"]
    return [inputs, *[[LAYOUTS[name](x) for x in inputs] for name in names]]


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


@each(CASES)
def test_memory(case, device):
    for inputs in views_of(case, device):
        results, taken = bytes_allocated(lambda x=inputs: as_tuple(case.fused(*x)), device)
        assert 0 <= taken - sum(r.nbytes for r in results) <= FULL_SIZE_BYTES // 32
        if case.differentiable:
            arguments = inputs, results, draw_grads(results)
            gradients, taken = bytes_allocated(lambda a=arguments: gradients_of(*a), device)
            assert taken - sum(g.nbytes for g in float_tensors(gradients)) <= FULL_SIZE_BYTES // 2


@pytest.mark.cuda
def test_each_forward_is_one_kernel():
    calls = [(case, inputs) for case in CASES for inputs in views_of(case, "cuda")]
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recorded, torch.no_grad():
        for case, inputs in calls:
            case.fused(*inputs)
        torch.cuda.synchronize()
    kernels = [e.name for e in recorded.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    if not kernels:
        pytest.skip("the profiler cannot see the GPU")
    assert len(kernels) == len(calls), {name[:80] for name in kernels}
