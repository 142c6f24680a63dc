"""What trains unpatched trains patched, though a fused op would save other tensors."""

import pytest
import torch
from both_ways import ROTATE, backward, both_ways, leaves, train
from patched_runs import patched
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from written import SHAPE, WIDTH, block, data, row, written

from support.model_checks import FusedCalls

BF16 = torch.bfloat16


def spelt_out_norm():
    """It saves a float32 copy of a 16-bit input, and not the input."""
    body = """
        h = x.float()
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-3)
        return self.weight * h.to(x.dtype)
    """
    return written(body, weight=row())


def run(module):
    return train(module, *leaves(next(module.parameters()).dtype))


@pytest.mark.parametrize(
    "norm", [spelt_out_norm, lambda: nn.RMSNorm(WIDTH)], ids=["own", "torch's"]
)
@pytest.mark.parametrize(
    "body",
    [
        "x += self.a(self.norm(x))\nreturn x",
        "x.add_(self.a(self.norm(x)))\nreturn x",
        "h = x + y\nh += self.a(self.norm(h))\nreturn h",
        "h = self.norm(x)\nx[:, 0] = 0\nreturn h - x",
        "for _ in range(2):\n    x += self.a(self.norm(x))\nreturn x",
        "h = self.norm(x)\nreturn h - self.relu(x)",
    ],
    ids=["+=", "add_", "of a sum", "an item", "in a loop", "by a submodule"],
)
def test_the_input_of_a_norm_is_changed_later(body, norm):
    module = block(f"y = y.cos() * F.silu(y)\n{body} - y", norm=norm(), relu=nn.ReLU(inplace=True))
    assert both_ways(module.to(BF16), run)


def test_a_submodule_changes_what_another_has_saved():
    body = "h = self.norm(x)\nreturn h - self.relu(x) - y"
    module = block(body, norm=spelt_out_norm(), relu=nn.ReLU(inplace=True))
    module.norm.register_forward_hook(lambda *_: None)
    assert both_ways(module.to(BF16), run)["rms_norm"]


@pytest.mark.cuda
@pytest.mark.parametrize("op", ["layer_norm", "group_norm"])
def test_autocast_gives_a_norm_a_copy_of_what_is_changed_later(op):
    def use(module):
        inputs = [x.detach().cuda().requires_grad_() for x in leaves(BF16)]
        with torch.autocast("cuda", BF16):
            return train(module, *inputs)

    body = f"x += self.a(self.{op}(x))\nreturn x - y"
    module = block(body, group_norm=nn.GroupNorm(2, SHAPE[1])).cuda()
    assert both_ways(module, use, BF16)[op]


@pytest.mark.parametrize(
    "value",
    [
        "0.5 * x * (1 + torch.erf(x / 1.4142135623730951))",
        "torch.sigmoid(y.detach()) * x",
        "self.norm(x) * F.silu(y)",
    ],
    ids=["times a number", "times a constant", "a norm's"],
)
def test_a_factor_that_needs_no_saving_is_changed_later(value):
    assert both_ways(block(f"h = {value}\nx += 1\nreturn h - x - y").to(BF16), run)


@pytest.mark.parametrize("norm", ["layer_norm", "group_norm"])
def test_what_torch_saves_too_is_not_copied(norm):
    body = f"h = self.{norm}(x)\nif y is None:\n    x += 1\nreturn h"
    module = patched(block(body, group_norm=nn.GroupNorm(2, SHAPE[1])))
    (x, y), saved = leaves(), []
    with FusedCalls() as calls, saved_tensors_hooks(saved.append, lambda _: None):
        module(x, y)
    assert calls[norm]
    assert x.data_ptr() in [each.data_ptr() for each in saved]


@pytest.mark.parametrize(
    "body",
    [
        "p[..., :2] = torch.sigmoid(p[..., :2]) * y[..., :2]",
        "p[..., :2] = p[..., :2].sigmoid() * self.scale",
        "h = torch.sigmoid(p) * y\np += h",
        "h = F.relu(p) * y\np.mul_(2)\np = p + h",
    ],
    ids=["a slice", "a slice and a row", "sigmoid", "relu"],
)
def test_the_input_of_a_gate_is_changed_later(body):
    module = block(f"p = self.a(self.norm(x))\n{body}\nreturn p", scale=row(2))
    assert both_ways(module, run)["rms_norm"]


@pytest.mark.parametrize(
    "body",
    [
        "h = x + y\ng = self.norm(h)\nx.mul_(2)\nreturn g - x",
        "h = self.act(self.a(x)) * self.b(x)\nh += 1\nreturn self.down(h)",
        "h = self.norm(x + y)\nh += 1\nreturn h",
    ],
    ids=["a term of a sum", "a gate's result", "a norm's result"],
)
def test_a_tensor_that_nothing_has_saved_is_changed(body):
    assert both_ways(block(body), run)


@pytest.mark.parametrize(
    "value",
    ["rotated(x, self.cos, self.sin) - self.norm(y)", "rotated(self.norm(x), self.cos, self.sin)"],
    ids=["alone", "after a norm"],
)
@pytest.mark.parametrize(
    "formula",
    [
        "x * cos.to(x.dtype) + half_turn(x) * sin.to(x.dtype)",
        "rotate(x, cos.to(x.dtype), sin.to(x.dtype))",
    ],
    ids=["spelt out", "a helper"],
)
def test_rotary_tables_that_were_cached_in_inference_mode(formula, value):
    body = f"""
        if self.cos is None:
            angles = torch.arange(x.shape[1])[:, None] * torch.linspace(0, 1, {WIDTH})
            self.cos, self.sin = angles.cos(), angles.sin()
        return {value}
    """
    helpers = f"{ROTATE}\ndef rotated(x, cos, sin):\n    return {formula}"

    def use(module):
        with torch.inference_mode():
            first = module(*data(dtype=BF16))
        assert module.cos.is_inference()
        return first, run(module)

    assert both_ways(block(body, helpers, cos=None, sin=None).to(BF16), use)


@pytest.mark.parametrize(
    ("body", "dtype"),
    [
        ("return self.norm(x)", BF16),
        ("return self.layer_norm(x + y)", torch.float32),
        ("return torch.sigmoid(x) * self.norm(y)", torch.float32),
        ("return x + self.scale * self.a(y)", torch.float32),
    ],
    ids=["norm", "add and norm", "gate", "scale"],
)
def test_an_input_that_was_made_in_inference_mode(body, dtype):
    def use(module):
        with torch.inference_mode():
            x = data(dtype=dtype)[0]
        y = leaves(dtype)[1]
        return backward(module, module(x, y), y), module(y, y)

    assert both_ways(block(body, norm=spelt_out_norm(), scale=row()).to(dtype), use)
