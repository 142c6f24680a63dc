"""A plan remembers its choice for each kind of operands, and never takes it for another kind."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
from both_ways import assert_same_outcome, fresh, tokens, train
from patched_runs import patched
from torch.autograd import forward_ad
from written import WIDTH, block, data

import fusewise
from fusewise._patching import sites
from support.model_checks import assert_close, fused_calls, randn


def tangent(module):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(module(forward_ad.make_dual(*data()))).tangent


def under(mode):
    def use(module):
        with mode():
            return module(tokens())

    return use


USES = {
    "training": lambda module: train(module, tokens()),
    "frozen input": lambda module: train(module, tokens().detach()),
    "transposed": lambda module: train(module, tokens().detach().mT.contiguous().mT),
    "fewer rows": lambda module: module(randn(3, WIDTH)),
    "no_grad": under(torch.no_grad),
    "inference_mode": under(torch.inference_mode),
    "forward mode": tangent,
    "vmap": lambda module: torch.vmap(module)(tokens()),
}


@pytest.mark.parametrize("first", USES)
def test_one_kind_of_call_after_another(first):
    original = fresh("Stack")
    twin = patched(original)
    for name in (first, *USES, *USES):
        found, expected = (USES[name](copy.deepcopy(module)) for module in (twin, original))
        assert_same_outcome(found, expected)


def test_each_autocast_has_its_dtype():
    original = block("return self.act(self.a(x))")
    twin = patched(original)
    for dtype in [None, torch.bfloat16, torch.float16] * 2:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            assert_close(twin(*data()), original(*data()))


def test_unfused_after_fused_calls():
    twin = patched(fresh("Stack"))
    for mode in [contextlib.nullcontext, fusewise.unfused] * 2:
        with mode():
            y = twin(tokens())
        assert bool(fused_calls(y.sum().backward)) == (mode is contextlib.nullcontext)


def test_one_tensor_as_two_operands_and_then_two():
    original = block("return self.norm(x + y)")
    twin, (x, y) = patched(original), data()
    for inputs in [(x, x), (x, y), (y, x), (y, y)]:
        assert_close(twin(*inputs), original(*inputs))


def test_an_addend_that_is_copied_has_a_route(monkeypatch):
    original = block("return self.norm(x + y)")
    twin, (x, y) = patched(original), data()
    y = y.mT.contiguous().mT
    assert twin(x, y).grad_fn.name() == "fusewise::add_rms_norm_backward"
    monkeypatch.setattr(sites, "_route", None)
    assert_close(twin(x, y), original(x, y))


def test_no_operand_is_kept():
    twin, x = patched(fresh("Stack")), tokens()
    twin(x), twin(x)
    references = [weakref.ref(tensor) for tensor in (x, *twin.parameters())]
    del twin, x
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_compiling_under_a_default_device():
    torch.compiler.reset()
    original = fresh("Stack")
    with torch.device("cpu"):
        twin = patched(original)
        twin(tokens())
        compiled = torch.compile(twin, backend="eager", fullgraph=True)
        assert_close(compiled(tokens()), original(tokens()))
