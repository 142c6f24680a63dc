"""A model with graphs, beside one that is only patched."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import fusewise
from support.model_checks import assert_close, randn

WIDTH = 16
# Enough for a recording, and for replays that follow it.
CALLS = 6


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.after = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        h = self.norm(x)
        h = self.down(nn.functional.silu(self.gate(h)) * self.up(h))
        return x + self.dropout(self.after(h))


class Net(nn.Module):
    def __init__(self, dropout=0.0, statistics=False):
        super().__init__()
        self.first = nn.BatchNorm1d(WIDTH) if statistics else nn.Identity()
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, x, scale=1.0):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x) * scale


def around(function, **options):
    """A `Net` whose forward is `function(module, the usual forward, ...)`."""

    class Around(Net):
        def forward(self, *args, **keywords):
            return function(self, super().forward, *args, **keywords)

    return Around(**options)


def rows(device, count=8, seed=0, grad=False):
    return randn(count, WIDTH, seed=seed, device=device, grad=grad)


def gradients(model):
    return [None if p.grad is None else p.grad.clone() for p in model.parameters()]


def train(model, x):
    loss = model(x).square().mean()
    loss.backward()
    return loss, gradients(model)


class Twins:
    def __init__(self, model, device, **options):
        self.device, self.plain = device, model.to(device)
        self.graphed = copy.deepcopy(self.plain)
        fusewise.patch(self.plain, **options)
        self.report = fusewise.patch(self.graphed, graphs=True, **options).graphs
        self._seed = 0

    def both(self, action):
        """The results of `action(model)`. It starts from the same seed, and must leave the same."""
        self._seed += 1
        results, states = [], []
        for model in (self.graphed, self.plain):
            torch.manual_seed(self._seed)
            results.append(action(model))
            states.append(torch.rand(4, device=self.device))
        assert torch.equal(*states)
        return results

    def check(self, action, precision=None):
        found, expected = tree_map_only(torch.Tensor, torch.Tensor.detach, self.both(action))
        assert_close(found, expected, precision)
        assert_close(*(dict(each.named_buffers()) for each in (self.graphed, self.plain)))

    def repeat(self, action, calls=CALLS, precision=None):
        """Checks `action(model, x)` on new rows each time. Returns the number of replays."""
        before = self.report.replays
        for _ in range(calls):
            self.check(lambda model: action(model, rows(self.device, seed=self._seed)), precision)
        return self.report.replays - before

    def infer(self, calls=CALLS):
        return self.repeat(torch.no_grad()(lambda model, x: model(x)), calls)

    def reasons(self, name=""):
        return " | ".join(self.report.not_replayed.get(name, ()))
