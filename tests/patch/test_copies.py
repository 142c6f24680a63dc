"""A copy of a patched module is fused and is its own, and patching holds on to nothing."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from both_ways import both_ways, fresh, mlp_in_sequence, tokens, train
from patched_runs import batch, patched, step
from torch import nn
from written import WIDTH, filled

import fusewise
from support.model_checks import assert_close, fused_calls
from support.tiny_models import logits, tiny

MODULES = {
    "norm": lambda: filled(nn.RMSNorm(WIDTH, 1e-3)),
    "sequence": mlp_in_sequence,
    **{name.lower(): lambda name=name: fresh(name) for name in ("Mlp", "Block", "Stack")},
}


def shallow(module):
    twin = copy.copy(module)
    twin._parameters = dict(module._parameters)
    twin._modules = {name: shallow(child) for name, child in module._modules.items()}
    return twin


def replica(module):
    """As DataParallel makes it: its weights are plain tensors, and plain attributes."""
    twin = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        setattr(twin, name, replica(child))
    for name, parameter in module._parameters.items():
        if parameter is None:
            twin._parameters[name] = None
        else:
            setattr(twin, name, parameter.clone())
    return twin


def pickled(module):
    return pickle.loads(pickle.dumps(module))


def change(module):
    for part in module.modules():
        if isinstance(part, nn.RMSNorm):
            part.eps = 0.5
        if isinstance(part, nn.GELU):
            part.approximate = "tanh"
        if (weight := getattr(part, "weight", None)) is not None:
            new = weight.detach().flip(0)
            part.weight = nn.Parameter(new) if isinstance(weight, nn.Parameter) else new


@pytest.mark.parametrize("called_before", [False, True])
@pytest.mark.parametrize("duplicate", [shallow, copy.deepcopy, pickled, replica])
@pytest.mark.parametrize("name", MODULES)
def test_a_copy_runs_fused_with_its_own_weights_and_options(name, duplicate, called_before):
    ops = []

    def use(module):
        if called_before:
            module(tokens())
        twin = duplicate(module)
        change(twin)
        ops.append([fused_calls(each, tokens()) for each in (twin, module)])
        return twin(tokens()), module(tokens())

    both_ways(MODULES[name](), use)
    of_the_copy, of_the_module = ops[1]
    assert of_the_module and of_the_copy == of_the_module


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
def test_a_copy_keeps_the_options_of_patch(duplicate):
    model = patched(tiny("llama"), keep_logits=False, exclude="model.layers.0.mlp")
    twin = duplicate(model)
    assert step(twin, batch())[0].logits is None
    assert fused_calls(logits, twin)["gated_act"] == 1


@pytest.mark.parametrize("duplicate", [shallow, copy.deepcopy, pickled])
def test_unpatching_a_copy_leaves_the_module_patched(duplicate):
    module = patched(fresh("Stack"))
    twin = duplicate(module)
    expected = fused_calls(module, tokens())
    fusewise.unpatch(twin)
    assert not fused_calls(twin, tokens())
    assert expected and fused_calls(module, tokens()) == expected


@pytest.mark.parametrize("duplicate", [shallow, copy.deepcopy, replica])
@pytest.mark.parametrize("name", MODULES)
def test_a_copy_outlives_the_module(name, duplicate):
    original = MODULES[name]()
    twin = duplicate(patched(original))
    assert_close(twin(tokens()), original(tokens()))
    assert fused_calls(twin, tokens())


@pytest.mark.parametrize("name", MODULES)
def test_a_bound_forward_outlives_the_name_of_its_module(name):
    original = MODULES[name]()
    forward = patched(original).forward
    gc.collect(0)
    assert_close(forward(tokens()), original(tokens()))
    assert fused_calls(forward, tokens())


@pytest.fixture
def without_gc():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("without_gc")
@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize("name", [*MODULES, "llama", "mixtral", "bert"])
def test_deleting_a_model_frees_its_weights(name, called):
    model = MODULES[name]() if name in MODULES else tiny(name)
    fusewise.patch(model)
    if called and name in MODULES:
        assert fused_calls(train, model, tokens())
    elif called:
        assert fused_calls(step, model, batch())
    references = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    del model
    assert not [type(reference()) for reference in references if reference() is not None]


@pytest.mark.usefixtures("without_gc")
@torch.no_grad()
def test_a_part_that_is_replaced_is_freed():
    model = patched(fresh("Stack"))
    assert fused_calls(model, tokens())
    weight = weakref.ref(model.layers[0].mlp.up.weight)
    model.layers[0].mlp.up = nn.Linear(WIDTH, WIDTH, False)
    assert weight() is None
