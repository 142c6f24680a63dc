"""Code that is legal but rare, and on which a shortcut of `patch` would go wrong."""

import copy
import gc
import itertools
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from both_ways import both_ways, fresh, tokens
from patched_runs import patched
from torch import nn
from torch.nn.utils import parametrizations
from written import WIDTH, assert_same, block, data, filled, load, ours, written

import fusewise
from support.model_checks import assert_close, fused_calls, randn


def stack(between=""):
    layer = block("x = x + self.a(self.layer_norm(x))\nreturn x + y")
    layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(12))
    body = f"for layer in self.layers:\n    x = layer(x, y)\n    {between}\nreturn x"
    return written(body, "x, y", layers=layers)


@pytest.mark.parametrize("between", ["y *= 0.5", "y[0] = 0"])
def test_a_loop_that_changes_the_last_addend_of_a_block(between):
    assert ours(assert_same(stack(between), grad=False))


def test_a_block_that_adds_none_still_raises():
    with pytest.raises(TypeError, match="NoneType"):
        patched(stack())(data()[0], None)


@pytest.mark.parametrize("items", ["both[:2]", "both[:][:2]", "both[0], both[self.one]"])
def test_an_item_of_a_tuple_may_be_none(items):
    body = f"a, b = {items}\nif b is not None:\n    a = self.norm(b)\nreturn self.layer_norm(a)"
    module = block(f"both = tuple([x, y, 1])\n{body}", one=1)
    for second in (None, data()[1]):
        assert both_ways(module, lambda each, y=second: each(data()[0], y))["layer_norm"]


def test_a_method_that_begins_to_change_the_module():
    source = """
    class Switching(nn.Module):
        def switch(self):
            if self.is_due:
                self.act = nn.Tanh()

        def forward(self, x, y):
            self.switch()
            if self.is_used:
                x = self.act(self.linear(x))
                x = torch.cumsum(x, -1)
            return x
    """
    parts = {"linear": nn.Linear(WIDTH, WIDTH), "act": nn.GELU(), "is_due": False, "is_used": True}
    module = filled(load(source).Switching(), **parts)
    assert_same(module, then=lambda each: setattr(each, "is_due", True))


@pytest.mark.parametrize("shape", [(2, WIDTH, 1, 1), (2, 1, 3, WIDTH)])
@pytest.mark.parametrize("body", ["F.silu(x)", "F.silu(x) * y", "x * y.sigmoid()"])
def test_images_that_have_both_memory_formats(body, shape):
    original = written(f"return {body}", "x, y")
    twin = patched(original)
    for formats in itertools.product([torch.contiguous_format, torch.channels_last], repeat=2):
        inputs = [randn(*shape).clone(memory_format=each) for each in formats]
        assert twin(*inputs).stride() == original(*inputs).stride()


def with_parametrization():
    return block(
        "return self.norm(self.a(x))", a=parametrizations.weight_norm(nn.Linear(WIDTH, 16))
    )


def with_closure():
    module = block("return self.processor(self, self.norm(x))")
    module.processor = lambda _, x: module.a(x)
    return module


def with_bound_method():
    return block("y = self.norm(x)\nself.log(y)\nreturn y", log=[].append)


@pytest.mark.parametrize("make", [with_parametrization, with_closure, with_bound_method])
def test_no_plan_keeps_a_parameter_alive(make):
    module = make()
    fusewise.patch(module)
    assert fused_calls(module, *data())
    references = [weakref.ref(parameter) for parameter in module.parameters()]
    del module
    gc.collect(), gc.collect()
    assert not [reference for reference in references if reference() is not None]


@pytest.mark.parametrize(
    "body",
    [
        "return self.listed[0].norm(x)",
        "return self.shared.norm(x)",
        "for layer in self.listed[0].layers:\n    x = layer(x)\nreturn x",
    ],
)
def test_a_submodule_that_is_held_outside_the_tree(body):
    trunk = fresh("Stack")
    head = written(body, listed=[trunk], shared=SimpleNamespace(norm=trunk.norm))
    model = nn.ModuleDict({"trunk": trunk, "head": head})
    assert both_ways(model, lambda each: each["head"](tokens()))


@pytest.mark.parametrize("relu", ["self.relu(h)", "F.relu(h, True)"])
def test_a_relu_in_place_on_the_input_of_a_gate(relu):
    body = f"h = x.cumsum(-1)\ngated = y * torch.sigmoid(h)\nreturn gated + {relu}"
    assert assert_same(block(body, relu=nn.ReLU(inplace=True)))["gated_act"]


_COPYING = """
import copy

class Base(nn.Module):
    def forward(self, x):
        return F.gelu(x) * self.scale

class Deep(Base):
    def __getstate__(self):
        return copy.deepcopy(self.__dict__)

class Versioned(Base):
    def __getstate__(self):
        return {"version": 1, "attributes": self.__dict__}

    def __setstate__(self, state):
        self.__dict__.update(state["attributes"])

class Shallow(Base):
    def __copy__(self):
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin
"""


@pytest.mark.parametrize("name", ["Deep", "Versioned", "Shallow"])
@pytest.mark.parametrize("duplicate", [copy.copy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_class_that_copies_itself(name, duplicate):
    def use(module):
        twin = duplicate(module)
        twin.scale = 3.0
        return twin(tokens()), module(tokens())

    both_ways(filled(getattr(load(_COPYING), name)(), scale=1.5), use)


def test_threads_that_all_need_a_new_plan():
    original = block("return self.a(self.drop(self.act(self.b(x))))", drop=nn.Dropout(0.5))
    twins = [patched(original).eval() for _ in range(4)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda twin: twin(*data()), twins * 30))
    assert_close(results, [original.eval()(*data())] * len(results))
    assert all(fused_calls(twin, *data()) == {"bias_act": 1} for twin in twins)


def test_a_module_that_is_left_does_not_spoil_others_of_its_class():
    source = """
    class Norm(nn.Module):
        def forward(self, x):
            return F.layer_norm(x, self.shape)
    """
    norm = load(source).Norm
    wide, narrow = (filled(norm(), shape=shape) for shape in [(6, WIDTH), (WIDTH,)])
    assert fusewise.patch(wide).left and fusewise.patch(narrow).replaced
