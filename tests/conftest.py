"""Fixtures for the devices and instruction sets present, and the rules of the markers."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import fusewise
from fusewise._patching.fusions import convolutions
from support.backends import BACKENDS, DEVICES, HAS_CUDA, using

HUGE_BYTES = 40 * 10**9
# Tiny images take the route of large ones. It is for the whole run, since plans remember routes.
convolutions.FEWEST_ELEMENTS = 1

# Workers that each start a thread for every core only slow one another down.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def _marked(names):
    return [pytest.param(name, marks=[pytest.mark.cuda] * (name == "cuda")) for name in names]


@pytest.fixture(params=_marked(DEVICES))
def device(request):
    """Every device present."""
    return request.param


@pytest.fixture(params=_marked(BACKENDS))
def backend(request):
    """Every device present, and the CPU once for each instruction set. The value is the device."""
    with using(request.param) as device:
        yield device


@pytest.fixture
def set_threads():
    return torch.set_num_threads


def _attribute(owner, name):
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


_MATMUL = torch.backends.cuda.matmul
_SETTINGS = [
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    *(_attribute(torch.backends.cudnn, name) for name in ("allow_tf32", "benchmark")),
    _attribute(_MATMUL, "allow_fp16_accumulation"),
    _attribute(_MATMUL, "allow_fp16_reduced_precision_reduction"),
    _attribute(_MATMUL, "allow_bf16_reduced_precision_reduction"),
]


@pytest.fixture(autouse=True)
def global_settings():
    """Libraries change these for the whole process: torchao's `quantize_` turns TF32 on."""
    before = [get() for get, _ in _SETTINGS]
    yield
    for (get, put), value in zip(_SETTINGS, before, strict=True):
        if get() != value:
            put(value)


def pytest_report_header():
    return f"fusewise: {fusewise.build_info()}"


def pytest_runtest_setup(item):
    huge = item.get_closest_marker("huge")
    if (huge or item.get_closest_marker("cuda")) and not HAS_CUDA:
        pytest.skip("needs a GPU and a build with CUDA")
    if huge and torch.cuda.get_device_properties(0).total_memory < HUGE_BYTES:
        pytest.skip("needs 40 GB of GPU memory")


@contextlib.contextmanager
def _gpu_to_itself():
    with FileLock(Path(tempfile.gettempdir()) / f"fusewise-huge-{os.getuid()}.lock"):
        try:
            yield
        finally:
            torch.cuda.empty_cache()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with _gpu_to_itself() if item.get_closest_marker("huge") else contextlib.nullcontext():
        return (yield)
