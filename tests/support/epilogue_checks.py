"""Chooses and observes whether a gate runs inside a matrix product."""

import contextlib
import os

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fusewise
from fusewise import _C
from support.backends import HAS_CUDA

HAS_EPILOGUE = (
    HAS_CUDA and fusewise.build_info()["cutlass"] and torch.cuda.get_device_capability()[0] == 9
)
needs_epilogue = pytest.mark.skipif(not HAS_EPILOGUE, reason="needs sm_90 and CUTLASS")
each_narrow_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@contextlib.contextmanager
def forced(in_epilogue):
    _C.force_epilogue(in_epilogue)
    try:
        yield
    finally:
        _C.force_epilogue(None)


def kernels_run(function):
    if os.environ.get("UNDER_SANITIZER"):
        pytest.skip("the profiler cannot run beside compute-sanitizer")
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        function()
        torch.cuda.synchronize()
    return [event.name for event in profiler.events() if event.device_type.name == "CUDA"]


def epilogues_run(function):
    return sum("gate_gemm" in name for name in kernels_run(function))
