"""Hooks see and change what they would have, whenever they come and go."""

import contextlib
import itertools

import pytest
import torch
from both_ways import ROTATE, backward, both_ways, fresh, leaves, tokens, train
from torch import nn
from torch.utils.checkpoint import checkpoint
from written import WIDTH, block, data, row

MODES = [torch.no_grad, torch.inference_mode]
# `a` makes the input of a step that could be fused with one after `b`.
INTERRUPTED = {
    "activation": "return self.down(self.act(self.a(x)) * self.b(x))",
    "activation in steps": "h = self.act(self.a(x))\ng = self.b(x)\nreturn self.down(h * g)",
    "norm": "h = self.norm(self.a(x))\ng = self.b(x)\nreturn rotate(h, self.cos, self.sin) - g",
    "add": "h = self.a(x) + y\ng = self.b(x)\nreturn self.norm(h) - g",
}


def interrupted(name):
    body = f"x = self.layer_norm(x)\n{INTERRUPTED[name]}"
    return block(body, ROTATE, cos=row(), sin=row())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", INTERRUPTED)
def test_a_hook_changes_the_input_of_an_earlier_step(name, mode):
    def use(module):
        kept = []

        def change(*_):
            kept[0].add_(1)

        module.a.register_forward_hook(lambda _, x, y: kept.append(y))
        module.b.register_forward_hook(change)
        with mode():
            return module(*data())

    assert both_ways(interrupted(name), use)


@pytest.mark.parametrize("mode", MODES)
def test_a_hook_changes_the_weight_of_an_earlier_norm(mode):
    def use(module):
        def change(*_):
            module.norm.weight.data.neg_()

        module.b.register_forward_hook(change)
        with mode():
            return module(*data())

    assert both_ways(interrupted("norm"), use)


@pytest.mark.parametrize("early_stop", [True, False])
@pytest.mark.parametrize("hooked_pass", [0, 1])
@pytest.mark.parametrize(
    "names",
    [
        *(["first"], ["second"], ["mlp"], ["mlp.gate"], ["mlp.act"], ["mlp.down"]),
        *(["mlp.up"], ["mlp.gate", "mlp.up"], ["second", "mlp.act"]),
    ],
    ids=" and ".join,
)
def test_a_checkpoint_of_two_passes_of_which_one_is_hooked(names, hooked_pass, early_stop):
    def use(module):
        inputs, results = leaves(), []
        for index, x in enumerate(inputs):
            with contextlib.ExitStack() as stack:
                stack.enter_context(torch.utils.checkpoint.set_checkpoint_early_stop(early_stop))
                for name in names * (index == hooked_pass):
                    part = module.get_submodule(name)
                    stack.enter_context(part.register_forward_hook(lambda *_: None))
                results.append(checkpoint(module, x, use_reentrant=False))
        return backward(module, torch.cat(results), *inputs)

    assert both_ways(fresh("Block"), use)


@pytest.mark.parametrize("whole", [False, True], ids=["each block", "the stack"])
@pytest.mark.parametrize("name", ["layers.0", "layers.1.first", "layers.1.mlp.up"])
def test_a_hook_that_comes_between_a_checkpoint_and_its_backward(name, whole):
    def use(stack):
        x = y = tokens()
        for part in [stack] if whole else stack.layers:
            y = checkpoint(part, y, use_reentrant=False)
        stack.get_submodule(name).register_forward_hook(lambda *_: None)
        return backward(stack, y, x)

    assert both_ways(fresh("Stack"), use)


def test_two_passes_of_a_checkpoint_that_are_hooked_in_different_places():
    names = ("second", "mlp.gate", "mlp.up", "mlp.down")

    def use(module):
        outcomes = []
        for pair in itertools.permutations(names, 2):
            inputs, results = leaves(), []
            for name, x in zip(pair, inputs, strict=True):
                with module.get_submodule(name).register_forward_hook(lambda *_: None):
                    results.append(checkpoint(module, x, use_reentrant=False))
            module.zero_grad()
            outcomes.append(backward(module, torch.cat(results), *inputs))
        return outcomes

    assert both_ways(fresh("Block"), use)


HEADS = {
    "returned": "h = self.norm(x + y)\nreturn self.a(h), self.b(h)",
    "in steps": "h = self.norm(x + y)\np = self.a(h)\nq = self.b(h)\nreturn p.tanh(), q.tanh()",
    "of the input": "return self.a(x), self.b(x), self.norm(y)",
}


@pytest.mark.parametrize("name", HEADS)
def test_an_optimiser_in_the_gradient_hook_leaves_an_unused_head(name):
    def use(module):
        stepped = []

        def step(parameter):
            stepped.append(names[parameter])
            parameter.data.mul_(0.9)

        names = {parameter: name for name, parameter in module.named_parameters()}
        for parameter in names:
            parameter.register_post_accumulate_grad_hook(step)
        module(*leaves())[0].sum().backward()
        return sorted(stepped), [parameter.detach() for parameter in names]

    assert both_ways(block(HEADS[name]), use)


@pytest.mark.parametrize("name", HEADS)
def test_the_hooks_of_an_unused_head_are_not_called(name):
    def use(module):
        seen = []
        used, unused, *_ = module(*leaves())
        for tensor in (unused, module.b.weight):
            tensor.register_hook(seen.append)
        used.sum().backward()
        return seen, module.b.weight.grad

    assert both_ways(block(HEADS[name]), use)


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_an_actor_and_a_critic_each_have_their_backward(bias, needs_grad):
    heads = {"a": nn.Linear(WIDTH, 4, bias), "b": nn.Linear(WIDTH, 1, bias)}

    def use(module):
        x, y = (t.requires_grad_(needs_grad) for t in data())
        for result in module(x, y):
            result.square().sum().backward()
        return x.grad, module.a.weight.grad, module.b.weight.grad

    assert both_ways(block(HEADS["of the input"], **heads), use)


@pytest.mark.parametrize("kind", ["register_forward_pre_hook", "register_forward_hook"])
@pytest.mark.parametrize("name", ["norm", "a", "b", "act", "down"])
def test_a_hook_that_is_added_in_the_middle_of_a_forward(name, kind):
    body = """
        x = y.cos() * F.silu(x)
        self.watch()
        h = self.norm(x + y)
        return self.down(self.act(self.a(h)) * self.b(h))
    """

    def use(module):
        def negate(_, inputs, *result):
            return -(result or inputs)[0]

        module.watch = lambda: getattr(getattr(module, name), kind)(negate)
        return train(module, *leaves())

    assert both_ways(block(body), use)


@pytest.mark.parametrize("name", ["layers.1", "layers.1.first", "layers.1.mlp.act", "norm"])
def test_a_hook_that_an_earlier_block_adds(name):
    def use(stack):
        def add(*_):
            stack.get_submodule(name).register_forward_hook(lambda _, x, y: -y)

        stack.layers[0].mix.register_forward_hook(add)
        return train(stack, tokens())

    assert both_ways(fresh("Stack"), use)


def test_a_global_hook_that_is_added_in_the_middle_of_a_forward():
    def use(stack):
        names, seen = {module: name for name, module in stack.named_modules()}, []
        with contextlib.ExitStack() as hooks:

            def add(*_):
                register = nn.modules.module.register_module_forward_pre_hook
                hooks.enter_context(register(lambda module, _: seen.append(names[module])))

            stack.layers[0].mix.register_forward_hook(add)
            return stack(tokens()), seen

    assert both_ways(fresh("Stack"), use)
