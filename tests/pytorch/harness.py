"""What the tests of PyTorch's features share.

A feature is compared with the eager formula in float64, where rounding cannot hide a fault, or
with a plain fused call, bit for bit.
"""

import contextlib
import itertools
import os
import subprocess
import sys
import textwrap

import pytest
import torch

from support.op_table import CASES, Draw, as_tuple, float_tensors, is_float

F64 = torch.float64
INFERENCE_ONLY = [case for case in CASES if not case.differentiable]


def each_family(cases):
    """Parametrises a test's `cases`, for what costs too much to do for each case alone."""
    families = {}
    for case in cases:
        families.setdefault(case.family, []).append(case)
    return pytest.mark.parametrize("cases", families.values(), ids=families.keys())


def is_tensor(x):
    return isinstance(x, torch.Tensor)


def on_tensors(function, values):
    return tuple(function(x) if is_tensor(x) else x for x in values)


def like(tensors, seed=1):
    """Random tensors like these, for tangents and incoming gradients."""
    draw = Draw(dtype=F64, seed=seed)
    return tuple(draw(x.shape, x.dtype).to(x.device) for x in tensors)


def of_floats(function, inputs):
    """`function` from its float inputs to its float results, and those inputs."""

    def call(*floats):
        given = iter(floats)
        results = function(*[next(given) if is_float(x) else x for x in inputs])
        return tuple(float_tensors(as_tuple(results)))

    return call, tuple(float_tensors(inputs))


def gradients(results, inputs, incoming=None, **keywords):
    results = [r for r in as_tuple(results) if r.requires_grad]
    leaves = [x for x in float_tensors(inputs) if x.requires_grad]
    if not results:
        return tuple(torch.zeros_like(x) for x in leaves)
    incoming = like(results) if incoming is None else incoming
    return torch.autograd.grad(results, leaves, incoming, materialize_grads=True, **keywords)


def outcome(function, inputs):
    """The results, followed by the gradients of those inputs that need one."""
    results = as_tuple(function(*inputs))
    return (*results, *gradients(results, inputs))


def together(cases):
    """One function that runs every case, from a list of inputs for each."""

    def run(inputs):
        return [as_tuple(case.fused(*given)) for case, given in zip(cases, inputs, strict=True)]

    return run


def flat(groups):
    return tuple(itertools.chain.from_iterable(groups))


def _comparable(x):
    return x.float() if x.is_floating_point() and x.element_size() == 1 else x


def assert_close(actual, expected, **tolerances):
    actual, expected = as_tuple(actual), as_tuple(expected)
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    torch.testing.assert_close(
        on_tensors(_comparable, actual), on_tensors(_comparable, expected), **tolerances
    )


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@contextlib.contextmanager
def naming(label):
    """Says which case failed, in a test that runs many."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{label}: {error}") from error


def outs_for(results):
    """Fresh `out` keywords for results like these."""
    names = ("out", "residual_out")
    return dict(zip(names, map(torch.zeros_like, as_tuple(results)), strict=False))


def in_new_process(code):
    """The words that the code prints."""
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.split()
