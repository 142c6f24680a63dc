"""What the Python functions add to the ops."""

import contextlib
import inspect
import pickle
import typing

import pytest
import torch
from harness import assert_close, assert_same, gradients
from torch.utils.checkpoint import CheckpointError, checkpoint

import fusewise
from support.op_table import ACTS, CASES, ONE_PER_OP, Draw, each


@each(ONE_PER_OP)
def test_a_function_has_its_name_and_signature_and_can_be_pickled(case):
    function = getattr(fusewise, case.name)
    assert pickle.loads(pickle.dumps(function)) is function
    assert inspect.signature(function) == inspect.signature(getattr(fusewise.reference, case.name))
    assert function.__doc__ and case.name in fusewise.__all__


@each(ONE_PER_OP)
def test_inputs_may_be_given_by_name(case):
    inputs = case.make()
    names = inspect.signature(getattr(fusewise, case.name)).parameters
    assert_same(case.fused(**dict(zip(names, inputs, strict=False))), case.fused(*inputs))


@each([case for case in ONE_PER_OP if not case.has_out])
def test_an_op_without_out_says_so(case):
    with pytest.raises(TypeError, match=f"{case.name} has no argument out"):
        case.fused(*case.make(), out=torch.empty(1))


@pytest.fixture(params=["fused", "unfused", "compiled"])
def add_rms_norm(request):
    with fusewise.unfused() if request.param == "unfused" else contextlib.nullcontext():
        if request.param == "compiled":
            torch.compiler.reset()
            yield torch.compile(fusewise.add_rms_norm, backend="aot_eager", fullgraph=True)
        else:
            yield fusewise.add_rms_norm


def test_add_rms_norm_with_out_alone_makes_h(add_rms_norm, device):
    draw = Draw(device, torch.bfloat16)
    x, residual, last = draw((3, 8)), draw((3, 8)), draw([8], torch.float32)
    options = {"residual2": last, "out_dtype": torch.float16}
    out = torch.empty_like(x, dtype=torch.float16)
    y, h = add_rms_norm(x, residual, out=out, **options)
    assert y is out and h.dtype == torch.float32
    assert_same((y, h), fusewise.add_rms_norm(x, residual, **options))


def test_add_rms_norm_in_place(add_rms_norm, device):
    x, residual = Draw(device)((3, 8)), Draw(device, seed=1)((3, 8))
    expected = fusewise.add_rms_norm(x, residual)
    y, h = add_rms_norm(x, residual, out=x, residual_out=residual)
    assert y is x and h is residual
    assert_same((y, h), expected)


@pytest.mark.parametrize("block", [contextlib.nullcontext, fusewise.unfused])
def test_residual_out_needs_out(block):
    x = torch.ones(2, 4)
    with block(), pytest.raises(RuntimeError, match="residual_out is given, but needs out"):
        fusewise.add_rms_norm(x, x, residual_out=torch.empty_like(x))


@pytest.mark.parametrize("unfused_pass", ["forward", "backward"])
@each([case for case in CASES if case.differentiable])
def test_a_checkpoint_with_only_one_pass_unfused_is_right_or_raises(case, unfused_pass):
    def during(name):
        return fusewise.unfused() if name == unfused_pass else contextlib.nullcontext()

    inputs = case.make(dtype=torch.float64, grad=True)
    with during("forward"):
        results = checkpoint(case.fused, *inputs, use_reentrant=False)
    with contextlib.suppress(CheckpointError):
        with during("backward"):
            found = gradients(results, inputs)
        assert_close(found, gradients(case.eager(*inputs), inputs))


def test_options_are_typed_with_their_values():
    assert set(typing.get_args(fusewise.Act)) == set(ACTS)
    parameters = inspect.signature(fusewise.gated_act).parameters.values()
    keywords = {p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}
    assert keywords.pop("out") and typing.get_type_hints(fusewise.GateOptions) == keywords
    for name in fusewise.reference.__all__:
        assert str not in typing.get_type_hints(getattr(fusewise.reference, name)).values()
