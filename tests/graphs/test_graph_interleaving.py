"""Calls, backward passes and changes to the model in a random order, beside a plain twin."""

import random

import pytest
import torch
from torch import nn
from twins import Twins, around, gradients, rows

STEPS = 150


def _branching(self, forward, x):
    return forward(x if x[0, 0] > -0.8 else -x)


class Script:
    """Each public method gives an action, which both twins then take."""

    def __init__(self, twins, dice):
        self._twins, self._dice = twins, dice
        self._losses = {twins.graphed: [], twins.plain: []}
        self._hooks = {}

    def _rows(self):
        count, seed = self._dice.choice([4, 4, 4, 6]), self._dice.randrange(10**6)
        return lambda: rows(self._twins.device, count, seed)

    def _mode(self):
        return torch.autocast(self._twins.device, torch.bfloat16, self._dice.random() < 0.1)

    def infer(self):
        x, mode = self._rows(), self._mode()
        return torch.no_grad()(mode(lambda model: model(x())))

    def forward(self):
        x, mode = self._rows(), self._mode()

        def action(model):
            self._losses[model].append(mode(model)(x()).float().square().mean())
            return self._losses[model][-1]

        return action

    def backward(self):
        place, retains = self._dice.random(), self._dice.random() < 0.2

        def action(model):
            if losses := self._losses[model]:
                losses[index := int(place * len(losses))].backward(retain_graph=retains)
                del losses[index : index + (not retains)]
            return gradients(model)

        return action

    def forget(self):
        return lambda model: self._losses[model].clear()

    def zero_grad(self):
        set_to_none = self._dice.random() < 0.5
        return lambda model: model.zero_grad(set_to_none)

    def switch_mode(self):
        return lambda model: model.train(not model.training) and None

    def change_option(self):
        eps = self._dice.choice([1e-5, 0.1])
        return lambda model: setattr(model.blocks[0].norm, "eps", eps)

    def change_weights(self):
        """PyTorch itself does not allow this before a backward pass."""
        kind = self._dice.choice(["step", "step", "step", "data", "parameter", "freeze", "hook"])

        @torch.no_grad()
        def action(model):
            self._losses[model].clear()
            layer = model.blocks[1].up
            if kind == "step":
                for parameter in model.parameters():
                    parameter.mul_(0.99)
            elif kind == "data":
                layer.weight.data = -layer.weight
            elif kind == "parameter":
                layer.bias = nn.Parameter(layer.bias + 0.1)
            elif kind == "freeze":
                layer.requires_grad_(not layer.weight.requires_grad)
            elif hook := self._hooks.pop(model, None):
                hook.remove()
            else:
                self._hooks[model] = layer.register_forward_hook(lambda *given: given[2] / 2)

        return action


WEIGHTS = {
    Script.infer: 20,
    Script.forward: 35,
    Script.backward: 35,
    Script.forget: 2,
    Script.zero_grad: 5,
    Script.switch_mode: 2,
    Script.change_option: 1,
    Script.change_weights: 3,
}


@pytest.mark.parametrize("seed", range(12))
def test_any_order(device, seed):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    twins = Twins(around(_branching, dropout=0.2, statistics=True), device)
    script = Script(twins, dice)
    for choose in dice.choices(list(WEIGHTS), list(WEIGHTS.values()), k=STEPS):
        twins.check(choose(script))
    assert twins.report.replays >= 10
