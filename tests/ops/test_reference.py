"""`fusewise.reference`, and the switch that selects it."""

import dataclasses
import os
import subprocess
import sys
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusewise
from support.bounds import assert_same_bits
from support.expectations import check_results, draw_grads, gradients_of
from support.op_table import (
    CASES,
    DIFFERENTIABLE,
    FLOATS,
    ONE_PER_OP,
    WITH_OUT,
    as_tuple,
    each,
    each_dtype,
)


class Kernels(TorchDispatchMode):
    """Counts the fused ops that run on real tensors."""

    count = 0

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        real = any(isinstance(x, torch.Tensor) and not x.is_meta for x in args)
        self.count += op.namespace == "fusewise" and real
        return op(*args, **kwargs or {})


def kernels_run(function):
    with Kernels() as kernels:
        function()
    return kernels.count


def dtypes_and_shapes(results):
    return [(r.dtype, r.shape) for r in as_tuple(results)]


@each_dtype(FLOATS)
@each(CASES)
def test_results(case, dtype, device):
    inputs = case.make(device, dtype)
    results = case.reference(*inputs)
    # torch.erfc gets x/√2 rounded, where the kernels keep its remainder.
    check_results(
        dataclasses.replace(case, conditioned=case.name == "gelu" or case.conditioned),
        inputs,
        results,
    )
    assert dtypes_and_shapes(results) == dtypes_and_shapes(case.fused(*inputs))


@each(DIFFERENTIABLE)
def test_gradients(case, device):
    inputs = case.make(device, torch.float64, grad=True)
    ours, plain = case.fused(*inputs), case.reference(*inputs)
    grads = draw_grads(ours)
    torch.testing.assert_close(
        gradients_of(inputs, plain, grads), gradients_of(inputs, ours, grads)
    )


@each(CASES)
@pytest.mark.parametrize("shape", [(0, 2, 8), (4, 2, 0)])
def test_empty_inputs(case, shape):
    inputs = case.make(shape=shape)
    assert dtypes_and_shapes(case.reference(*inputs)) == dtypes_and_shapes(case.fused(*inputs))


@each(WITH_OUT)
def test_out(case):
    inputs = case.make(dtype=torch.bfloat16)
    keywords = {"out_dtype": torch.float32} if case.has_out_dtype else {}
    usual = as_tuple(case.reference(*inputs, **keywords))
    out = torch.empty_like(usual[0])
    results = as_tuple(case.reference(*inputs, **keywords, out=out))
    assert results[0] is out
    assert_same_bits(results, usual)


@each(ONE_PER_OP)
def test_unfused_runs_the_reference(case, device):
    inputs = case.make(device, torch.bfloat16)
    with fusewise.unfused():
        assert kernels_run(lambda: case.fused(*inputs)) == 0
        assert kernels_run(lambda: case.op(*inputs)) == 1
        assert_same_bits(case.fused(*inputs), case.reference(*inputs))
    assert kernels_run(lambda: case.fused(*inputs)) == 1


def relu_is_fused():
    return kernels_run(lambda: fusewise.relu(torch.ones(2))) == 1


def test_unfused_nests_and_ends_on_an_exception():
    with pytest.raises(ZeroDivisionError), fusewise.unfused():
        with fusewise.unfused():
            assert not relu_is_fused()
        assert not relu_is_fused()
        raise ZeroDivisionError
    assert relu_is_fused()


def test_unfused_leaves_other_threads_alone():
    seen = []
    with fusewise.unfused():
        thread = threading.Thread(target=lambda: seen.append(relu_is_fused()))
        thread.start()
        thread.join()
    assert seen == [True]


def test_environment_is_read_at_import():
    code = (
        "import torch, fusewise\n"
        "print(fusewise.build_info()['cpu_isa'])\n"
        "print(fusewise.relu(torch.ones(1, requires_grad=True)).grad_fn.name())"
    )
    environment = os.environ | {"FUSEWISE_UNFUSED": "1", "FUSEWISE_CPU_ISA": "baseline"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == ["baseline", "ReluBackward0"]
