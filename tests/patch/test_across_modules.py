"""Fusions whose steps lie in different modules."""

import pytest
import torch
from both_ways import both_ways, fresh, mlp_in_sequence, tokens, train
from patched_runs import assert_same_gradients, batch, patched, step
from torch import nn
from written import WIDTH

from support.model_checks import FusedCalls, assert_close, fused_calls, randn
from support.tiny_models import logits, tiny, token_ids


def run(module):
    return train(module, tokens())


def test_a_sequence_is_one_mlp():
    calls = both_ways(mlp_in_sequence(), run)
    assert (calls["bias_act"], calls["gelu"]) == (1, 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda sequence: sequence.insert(1, nn.Tanh()),
        lambda sequence: sequence.append(nn.LayerNorm(WIDTH)),
        lambda sequence: sequence.pop(2),
        lambda sequence: sequence.__setitem__(1, nn.SiLU()),
        lambda sequence: sequence[0].register_forward_hook(lambda _, x, y: -y),
    ],
    ids=["insert", "append", "pop", "replace", "hook"],
)
def test_a_sequence_that_changes_after_a_call(change):
    def use(sequence):
        before = sequence(tokens())
        change(sequence)
        return before, run(sequence), sequence[:2](tokens())

    assert both_ways(mlp_in_sequence(), use)


@pytest.mark.parametrize("grad", [False, True])
def test_the_add_that_ends_a_layer_joins_the_next_norm(grad):
    with torch.set_grad_enabled(grad):
        calls = both_ways(tiny("llama"), logits)
    assert calls == {"rms_norm": 1, "add_rms_norm": 4, "rope": 4, "gated_act": 2}


def test_so_it_does_in_a_loop_of_ones_own():
    calls = both_ways(fresh("Stack"), run)
    assert (calls["rms_norm"], calls["add_rms_norm"]) == (1, 4)


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: layers.pop(0),
        lambda layers: layers.insert(1, nn.Tanh()),
        lambda layers: layers.append(layers[0]),
        lambda layers: setattr(layers[1], "first", nn.Identity()),
        lambda layers: setattr(layers[0], "forward", torch.neg),
    ],
    ids=["pop", "insert", "repeat", "no norm", "own forward"],
)
def test_layers_that_change_after_a_call(change):
    def use(stack):
        before = stack(tokens())
        change(stack.layers)
        return before, run(stack)

    assert both_ways(fresh("Stack"), use)


def test_a_layer_that_is_called_alone_gives_a_tensor():
    assert both_ways(fresh("Stack"), lambda stack: (stack(tokens()), run(stack.layers[0])))


def test_hidden_states_and_their_gradients():
    def use(model):
        outputs = model(token_ids(), output_hidden_states=True)
        states = outputs.hidden_states
        loss = sum((y * randn(*y.shape, seed=i)).sum() for i, y in enumerate(states))
        return states, torch.autograd.grad(loss, states), logits(model)

    assert both_ways(tiny("llama"), use)["add_rms_norm"] >= 4


@pytest.mark.parametrize("edits", [False, True])
@pytest.mark.parametrize("kind", ["register_forward_pre_hook", "register_forward_hook"])
@pytest.mark.parametrize("name", ["layers.0", "layers.1", "layers.1.input_layernorm", "norm"])
def test_a_hook_between_two_layers(name, kind, edits):
    def use(model):
        seen = []

        def hook(_, inputs, *result):
            x = (result or inputs)[0]
            seen.append(x)
            x.register_hook(seen.append)
            return x.flip(1) if edits else None

        getattr(model.model.get_submodule(name), kind)(hook)
        outputs, gradients = step(model, batch())
        return outputs.logits, seen, gradients["model.embed_tokens.weight"]

    assert both_ways(tiny("llama"), use)["add_rms_norm"] >= 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    original = tiny("llama")
    model = patched(original)
    assert fused_calls(step, model, batch())
    for each in (original, model):
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with FusedCalls() as calls:
        outputs, gradients = step(model, batch())
    expected = step(original, batch())
    assert_close(outputs.logits, expected[0].logits)
    assert_same_gradients(gradients, expected[1])
    # Each layer runs twice.
    assert calls["rope"] == 8 and calls["add_rms_norm"] >= 4
