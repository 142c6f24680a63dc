"""Other code gets values in the form that it would have, and they live as long."""

import weakref

import pytest
import torch
from both_ways import ROTATE, both_ways, leaves, train
from torch import nn
from written import WIDTH, block, data, row

from support.model_checks import randn

HALVES = """
def rotate_halves(x, cos, sin):
    a, b = x.chunk(2, dim=-1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)
"""
LAYOUTS = {
    "contiguous": lambda x: x,
    "tokens first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "columns first": lambda x: x.mT.contiguous().mT,
    "expanded": lambda x: x[:1].expand_as(x),
    "sliced": lambda x: torch.cat((x, x), -1)[..., :WIDTH],
}


@pytest.mark.parametrize("norm", ["", "self.norm"], ids=["alone", "after a norm"])
def test_a_view_after_rope_on_transposed_heads(norm):
    body = f"""
        q = {norm}(self.a(x).view(2, 6, 2, 8)).transpose(1, 2)
        q = rotate_halves(q, self.cos, self.sin)
        return q.view(4, 6, 8)
    """
    tables = {"cos": randn(6, 4).cos(), "sin": randn(6, 4).sin()}
    module = block(body, HALVES, norm=nn.RMSNorm(8), **tables)
    calls = both_ways(module, lambda module: train(module, *leaves()))
    assert calls["rope"] + calls["rms_norm_rope"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "value",
    [
        "self.norm(x)",
        "self.layer_norm(x)",
        "self.act(x)",
        "self.act(x) * y",
        "y * self.act(x)",
        "self.act(self.a(x))",
        "(h := x + y), self.norm(h)",
        "self.layer_norm(x + y)",
        "x + self.row * y",
        "self.layer_norm(x) * (1 + y) + self.row",
        "rotate(x, self.row, self.row)",
        "rotate(self.norm(x), self.row, self.row)",
        "rotate_halves(x, self.half_row, self.half_row)",
    ],
)
def test_a_result_has_the_same_strides(value, layout):
    def use(module):
        x, y = data()
        arranged = LAYOUTS[layout]
        pairs = [(arranged(x), y), (x, arranged(y)), (arranged(x), arranged(y))]
        return [(t.stride(), t) for pair in pairs for t in module(*pair)]

    parts = {"row": row(), "half_row": row(WIDTH // 2)}
    body = f"return {value}, F.silu(self.b(x)) * self.c(y)"
    assert both_ways(block(body, ROTATE + HALVES, **parts), use)


@pytest.mark.parametrize(
    "body",
    [
        "h = self.packed(x).chunk(2, -1)\nreturn h, self.act(h[0]) * h[1]",
        "h = self.packed(x).view(2, 6, 2, -1).permute(2, 0, 1, 3).unbind(0)\nreturn h, self.act(y)",
        "h = [self.a(x), self.b(x)]\nreturn h, self.act(y)",
    ],
    ids=["chunk", "unbind", "list"],
)
def test_a_container_keeps_its_type(body):
    assert both_ways(block(body), lambda module: module(*leaves()))


@pytest.mark.parametrize(
    "body",
    [
        "h = self.a(x)\nself.remember(h)\nx = self.b(h)",
        "h = self.a(x)\nself.remember(h)\nx = self.act(h) * y",
        "h = self.a(x)\nx = self.c(h)",
        "h = self.a(x).view(x.shape)\nx = self.b(self.c(h))",
    ],
    ids=["a call", "before a gate", "a submodule", "a view"],
)
@torch.no_grad()
def test_a_local_that_other_code_has_seen_lives_until_the_return(body):
    """Work on a side stream holds its input no more than a weak reference does."""

    def use(module):
        references, alive = [], []
        module.remember = lambda h: references.append(weakref.ref(h))
        module.c.register_forward_pre_hook(lambda _, inputs: module.remember(*inputs))
        module.down.register_forward_hook(lambda *_: alive.append(references[0]() is not None))
        y = module(*data())
        return y, alive, references[0]() is None

    assert both_ways(block(f"x = self.norm(x + y)\n{body}\nreturn self.down(x)"), use)


@torch.no_grad()
def test_a_weak_reference_in_the_forward_itself():
    body = """
        h = self.a(self.norm(x + y))
        reference = weakref.ref(h)
        x = self.b(h)
        return self.down(x) * reference()
    """
    assert both_ways(block(body, "import weakref"), lambda module: module(*data()))
