"""Projections of one input, whose gradients are added inside the matrix products."""

import pytest
import torch
from torch import nn
from written import WIDTH, Ops, assert_same, block, data

import fusewise

THREE = "return self.a(x), self.b(x), self.c(x)"


def adds_in_backward(module):
    results = module(*(x.requires_grad_() for x in data()))
    with Ops() as ops:
        torch.autograd.backward(results, [torch.ones_like(y) for y in results])
    return ops["aten.add"]


def test_no_add_is_left_in_backward():
    module = block(THREE, b=nn.Linear(WIDTH, 4, bias=False))
    assert_same(module)
    assert adds_in_backward(module) == 2
    assert fusewise.patch(module).replaced[""].detail == "faster backward of linear layers"
    module.zero_grad()
    assert adds_in_backward(module) == 0


@pytest.mark.parametrize(
    "body",
    [
        "return self.a(x), self.a(x), self.b(x)",
        "return self.a(x).relu_(), self.b(x).add_(1)",
        "q, _ = self.a(x), self.b(x)\nreturn q",
        "return self.a(x), self.b(x).detach()",
        "q = self.a(x)\nx = x.cos()\nreturn q, self.b(x)",
        "q = self.a(x).detach()\nx.mul_(2)\nreturn q, self.b(x)",
        "q = self.a(x)\nwith torch.no_grad():\n    return q, self.b(x)",
        "if x.ndim == 9:\n    y = self.a(x)\nreturn y, self.b(x), self.c(x)",
        "for _ in range(2):\n    x = self.a(x) * self.b(x)\nreturn x",
        "q = self.a(x)\nself.b = self.c\nreturn q, self.b(x)",
        "x = x[0, 0]\nreturn self.a(x), self.b(x)",
        "x = x[:0]\nreturn self.a(x), self.b(x)",
        "x = x.transpose(0, 1)\nreturn self.a(x), self.b(x)",
    ],
)
def test_other_uses_stay_right(body):
    assert_same(block(body))


def test_a_frozen_weight():
    assert_same(block(THREE), then=lambda module: module.b.requires_grad_(False))


def test_a_projection_with_a_hook_is_called():
    def hook(module):
        module.b.register_forward_hook(lambda _, inputs, y: y + 1)

    assert_same(block(THREE), then=hook)


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(block(THREE), precision=torch.bfloat16)


def test_backward_under_autocast_of_a_part_that_turns_it_off():
    body = f"with torch.autocast('cpu', enabled=False):\n    {THREE}"
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(block(body), precision=torch.bfloat16)


EITHER = "if x.shape[-1] == 16:\n    return self.a(x)\nreturn self.b(x)"


def test_a_projection_after_an_early_return_may_take_another_width():
    assert_same(block(EITHER, b=nn.Linear(4, WIDTH)))


def test_a_projection_after_an_early_return_is_not_computed():
    def products(module):
        with torch.profiler.profile() as profile:
            module(*(x.requires_grad_() for x in data()))
        return sum(event.name == "aten::addmm" for event in profile.events())

    module = block(EITHER)
    expected = products(module)
    fusewise.patch(module)
    assert products(module) == expected > 0


def test_a_weight_that_changes_between_the_projections():
    body = "q = self.a(x)\nself.b.weight.data.clamp_(-0.1, 0.1)\nreturn q, self.b(x)"
    assert_same(block(body))


@pytest.mark.parametrize(
    "change",
    [
        "_ = self.b.weight.detach().mul_(2)",
        "_ = b.bias.detach().add_(1)",
        "_ = b.weight.data.mul_(2)",
        "_ = x.data.mul_(2)",
        "b.weight = self.c.weight",
        "b.bias = None",
        "handle = b.register_forward_hook(lambda module, inputs, y: -y)",
        "_ = torch.set_grad_enabled(False)",
    ],
)
def test_an_assignment_that_changes_a_later_projection(change):
    assert_same(block(f"b = self.b\nq = self.a(x)\n{change}\nreturn q, self.b(x)"))


def test_an_activation_that_depends_on_the_width_of_the_projection():
    before = "def act(h):\n    return F.silu(h) if h.shape[-1] == 16 else F.gelu(h)"
    assert assert_same(block("return act(self.packed(x))", before)) == {"gelu": 1}
