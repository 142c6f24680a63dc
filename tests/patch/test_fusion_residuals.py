"""An add with the norm after it, and the add of a residual's gradient."""

import copy

import pytest
import torch
from torch import nn
from written import Ops, assert_same, block, data, load, ours

import fusewise
from support.model_checks import assert_close

each_norm = pytest.mark.parametrize(
    ("norm", "op"), [("self.norm", "rms_norm"), ("self.layer_norm", "layer_norm")]
)


@each_norm
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "body",
    [
        "return NORM(x + y)",
        "if x.ndim == 3:\n    h = x + y\nelse:\n    h = -y\nreturn NORM(h)",
        "for _ in range(1):\n    x = NORM(x + y)\nreturn x",
    ],
)
def test_an_add_and_its_norm_are_one_op(body, dtype, norm, op):
    module = block(body.replace("NORM", norm)).to(dtype)
    assert assert_same(module, data(2, dtype)) == {f"add_{op}": 1}


@each_norm
@pytest.mark.parametrize(
    "body",
    [
        "h = x + self.a(y)\nr = h\nreturn self.b(NORM(h)), r",
        "h = x + y\nn = NORM(h)\nreturn h + 1, n",
    ],
)
def test_a_sum_that_others_see_is_fused_only_in_inference(body, norm, op):
    module = block(body.replace("NORM", norm))
    assert ours(assert_same(module, grad=False)) == {f"add_{op}": 1}
    assert ours(assert_same(module)) == {op: 1}


@each_norm
@pytest.mark.parametrize(
    "sum_", ["x + y.bfloat16()", "y.bfloat16() + x", "x.half() + y.bfloat16()"]
)
def test_mixed_dtypes(sum_, norm, op):
    assert_same(block(f"h = {sum_}\nreturn {norm}(h), h"), precision=torch.bfloat16)


@pytest.mark.parametrize(
    "body",
    [
        "return self.norm(x + 1)",
        "return self.norm(x + y[:1])",
        "return self.norm(y[:1] + x)",
        "return self.norm(x + y.long())",
        "return self.norm(x - y)",
        "return self.norm((x + y).detach())",
        "h = x + y\nwith torch.no_grad():\n    return self.norm(h)",
        "with torch.no_grad():\n    h = x + y\nreturn self.norm(h)",
        "h = x + y\nh.mul_(y.detach())\nreturn self.norm(h)",
        "h = x + y\nh += 1\nreturn self.norm(h)",
        "h = x + y\nh[0] = 1\nreturn self.norm(h)",
        "h = x + y\nv = h.view(-1)\nv += 1\nreturn self.norm(h)",
        "h = x + y\nself.norm.eps = 3.0\nreturn self.norm(h)",
    ],
)
def test_a_near_miss_runs_the_norm_alone(body):
    assert ours(assert_same(block(body))) == {"rms_norm": 1}


@pytest.mark.parametrize(
    "body",
    [
        "h = x + y\nif x.ndim == 9:\n    pass\nelse:\n    h.add_(1)\nreturn self.norm(h)",
        "h = x + y\nif x.ndim == 3:\n    h = h.cos()\nreturn self.norm(h)",
        "h = x + y\ng = y + y\nreturn self.norm(h), self.norm(g)",
        "h = x + y\nreturn self.norm(h), self.layer_norm(h), self.norm(h)",
        "h = x + y\nreturn self.norm(h).add_(1), self.norm(h)",
        "for _ in range(3):\n    y = self.norm(x)\n    x = x + self.a(y)\nreturn x",
        "h = self.norm(x).relu_()\nreturn x + h",
        "return (self.norm(x),) + (x + y,)",
        "h = self.norm(x)\nreturn x + y",
        "h = self.norm(x)\nreturn x + x, h",
        "h = self.norm(x).detach()\nreturn x + h",
        "h = self.layer_norm(x)\nreturn 1 + x, x + h[:1], self.norm(x) + x",
    ],
)
def test_other_uses_stay_right(body):
    assert ours(assert_same(block(body)))


@pytest.mark.parametrize("grad", [False, True])
def test_a_branch_that_changes_the_sum_in_place(grad):
    assert_same(block("h = x + y\nif x.ndim == 3:\n    h[0] = 0\nreturn self.norm(h)"), grad=grad)


def test_an_optional_residual():
    body = "if y is not None:\n    x = x + y\nreturn self.norm(x)"
    assert assert_same(block(body)) == {"add_rms_norm": 1}


def test_an_input_that_changes_between_its_norm_and_the_add():
    body = "h = self.norm(x).detach()\nx.mul_(2)\nreturn x + h"
    assert ours(assert_same(block(body))) == {"rms_norm": 1}


@each_norm
def test_the_norms_backward_adds_the_residuals_gradient(norm, op):
    module = block(f"return x + self.a({norm}(x))")
    assert ours(assert_same(module)) == {op: 1}
    fusewise.patch(module)
    y = module(*(x.requires_grad_() for x in data()))
    with Ops() as ops:
        y.backward(torch.ones_like(y))
    assert ops[f"_{op}_backward"] == 1 and not ops["aten.add"]


@each_norm
def test_second_derivatives(norm, op):
    def penalty(module):
        x, y = (t.requires_grad_() for t in data(2, torch.float64))
        (grad,) = torch.autograd.grad(module(x, y).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [x, module.a.weight, module.b.weight])

    body = f"n = {norm}(x)\nh = x + self.a(n) * self.b(n)\nreturn h + self.c({norm}(h))"
    module = block(body).double()
    expected = penalty(module)
    fusewise.patch(module)
    assert_close(penalty(module), expected)


def test_a_sum_that_is_returned_has_its_whole_gradient():
    """Attribution methods ask for the gradient of a hidden state."""

    def gradient(module):
        result, hidden = module(*(x.requires_grad_() for x in data()))
        return torch.autograd.grad(result.sum(), hidden)

    module = block("h = x + y\nreturn h + self.a(self.norm(h)), h")
    expected = gradient(module)
    fusewise.patch(module)
    assert_close(gradient(module), expected)


def test_a_hook_on_the_sum_acts_on_its_whole_gradient():
    assert_same(block("h = x + y\nn = self.norm(h)\nh.register_hook(torch.neg)\nreturn h + n"))


@pytest.mark.parametrize("body", ["return self.norm(x + y)", "return x + self.norm(x)"])
def test_a_norm_with_a_hook_is_called(body):
    def hook(module):
        module.norm.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)

    assert ours(assert_same(block(body), then=hook)) == {"rms_norm": 1}


@pytest.mark.parametrize("body", ["return self.norm(x + y)", "return x + self.norm(x)"])
def test_a_norm_that_is_replaced_later_is_called(body):
    assert not ours(assert_same(block(body), then=lambda m: setattr(m, "norm", nn.Tanh())))


def test_a_norm_whose_other_branch_is_an_activation():
    source = """
        class Either(nn.Module):
            is_norm = False
            def forward(self, x):
                return F.layer_norm(x, x.shape[-1:]) if self.is_norm else F.gelu(x)
    """
    assert_same(block("return self.norm(x + y)", norm=load(source).Either()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    module = block("h = x + self.a(self.norm(x))\nreturn h + self.b(self.norm(h))")
    twin = copy.deepcopy(module)
    fusewise.patch(twin)
    with mode():
        assert_close(twin(*data()), module(*data()))
