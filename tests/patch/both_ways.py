"""Puts a module and its patched copy to the same use."""

import copy

import torch
from patched_runs import patched
from torch import Tensor, nn
from written import SHAPE, WIDTH, data, filled, load

from support.model_checks import FusedCalls, assert_close, randn

_BLOCKS = f"""
class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear({WIDTH}, {WIDTH}, False) for _ in range(3))
        self.act = nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.RMSNorm({WIDTH}, 1e-3), nn.RMSNorm({WIDTH}, 1e-3)
        self.mix, self.mlp = nn.Linear({WIDTH}, {WIDTH}), Mlp()

    def forward(self, x):
        x = x + self.mix(self.first(x))
        return x + self.mlp(self.second(x))

class Stack(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(depth))
        self.norm = nn.RMSNorm({WIDTH}, 1e-3)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)
"""

ROTATE = """
def half_turn(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)
def rotate(x, cos, sin):
    return x * cos + half_turn(x) * sin
"""


def fresh(name):
    """An `Mlp`, a `Block` or a `Stack`, of classes that no other test shares."""
    return filled(getattr(load(_BLOCKS), name)())


def mlp_in_sequence():
    return filled(
        nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
    )


def tokens(dtype=torch.float32, seed=0):
    return randn(*SHAPE, seed=seed, dtype=dtype, grad=True)


def leaves(dtype=torch.float32):
    return [x.requires_grad_() for x in data(dtype=dtype)]


def backward(module, y, *inputs):
    """The result, and the gradients that it leaves in the inputs and parameters."""
    y.backward(randn(*y.shape, seed=7, dtype=y.dtype).to(y.device))
    return [y, *(t.grad for t in (*inputs, *module.parameters()))]


def train(module, *inputs):
    # Autograd lets no one change a leaf in place.
    return backward(module, module(*(x.clone() for x in inputs)), *inputs)


def assert_same_outcome(found, expected, precision=None):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_same_outcome(list(found.items()), list(expected.items()), precision)
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for a, b in zip(found, expected, strict=True):
            assert_same_outcome(a, b, precision)
    elif isinstance(expected, Tensor):
        assert_close(found, expected, precision)
    else:
        assert found == expected


def both_ways(module, use, precision=None, **options):
    """`use` must give the same for both. The result is the fused ops that the patched one ran."""
    expected = use(copy.deepcopy(module))
    twin = patched(module, **options)
    with FusedCalls() as calls:
        found = use(twin)
    assert_same_outcome(found, expected, precision)
    return calls
