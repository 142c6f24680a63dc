"""The spellings of the routers, and code that only resembles them."""

import pytest
import torch
from torch import nn
from written import WIDTH, assert_same, data, ours, row, written

EXPERTS = 12
SOFTMAX = "w, i = torch.topk(F.softmax(z, dim=-1, dtype=torch.float32), self.k, dim=-1)\n"
SIGMOID = "s = z.sigmoid()\ni = (s + self.bias).topk(self.k, dim=-1)[1]\nw = s.gather(1, i)\n"
GROUPED = """s = z.sigmoid()
c = s + self.bias
best = c.view(-1, self.groups, 12 // self.groups).topk(2, dim=-1)[0].sum(dim=-1)
mask = torch.zeros_like(best)
mask.scatter_(1, torch.topk(best, k=2, dim=-1)[1], 1)
mask = mask.unsqueeze(-1).expand(-1, self.groups, 12 // self.groups).reshape(-1, 12)
i = torch.topk(c.masked_fill(~mask.bool(), float("-inf")), k=self.k, dim=-1)[1]
w = s.gather(1, i)
"""
NORMALISE = "w = w / (w.sum(dim=-1, keepdim=True) + 1e-20)\n"


def router(body, **changes):
    """It calls a method, which gets no probe, so only the reading of its code stands guard."""
    lines = f"z = F.linear(x, self.weight)\n{body}\nreturn z, w, i".replace("\n", "\n        ")
    before = f"class Base(nn.Module):\n    def route(self, x):\n        {lines}\n"
    options = {"k": 3, "groups": 4, "scale": 2.5} | changes
    weight = nn.Parameter(torch.empty(EXPERTS, WIDTH))
    module = written("return self.route(x)[::-1]", "x", before, weight=weight, bias=row(EXPERTS))
    type(module).route = type(module).forward.__globals__["Base"].route
    vars(module).update(options)
    return module


def tokens():
    return data(1, shape=(10, WIDTH))


@pytest.mark.parametrize(
    ("op", "body"),
    [
        ("softmax_topk", SOFTMAX),
        ("softmax_topk", f"{SOFTMAX}w = w * self.scale"),
        ("softmax_topk", f"{SOFTMAX}w = w / w.sum(dim=-1, keepdim=True)"),
        ("softmax_topk", "top = z.topk(self.k)\nw, i = top.values.softmax(1), top.indices"),
        ("sigmoid_topk", SIGMOID),
        ("sigmoid_topk", f"{SIGMOID}{NORMALISE}w = w * self.scale"),
        ("sigmoid_topk", GROUPED),
        ("sigmoid_topk", f"{GROUPED}{NORMALISE}"),
    ],
)
def test_a_spelling_is_one_op(op, body):
    assert assert_same(router(body), tokens()) == {op: 1}


def test_a_division_in_place():
    module = router(f"{SOFTMAX}w /= w.sum(dim=-1, keepdim=True)")
    assert assert_same(module, tokens(), grad=False) == {"softmax_topk": 1}


@pytest.mark.parametrize(
    "body",
    [
        SOFTMAX.replace("dim=-1, dtype", "dim=0, dtype"),
        SOFTMAX.replace("k, dim=-1", "k, dim=0"),
        SOFTMAX.replace("k, dim=-1", "k, largest=False"),
        SIGMOID.replace("s.gather", "(s + self.bias).gather"),
        SIGMOID.replace("s + self.bias", "z + self.bias"),
        GROUPED.replace(".topk(2, dim=-1)", ".topk(1, dim=-1)"),
        GROUPED.replace('float("-inf")', "2.0"),
    ],
)
def test_a_near_miss_is_left(body):
    assert not ours(assert_same(router(body), tokens()))


@pytest.mark.parametrize(
    "body",
    [
        f"{SOFTMAX}w = w / w.sum(dim=0, keepdim=True)",
        f"{SOFTMAX}w = w / w.mean(dim=-1, keepdim=True)",
        f"{SOFTMAX}w = w / w.sum(dim=-1, keepdim=True).detach()",
        f"{SOFTMAX}w = w * self.bias[:3]",
        SIGMOID + NORMALISE.replace("1e-20", "1e-2"),
    ],
)
def test_other_steps_on_the_weights_run_after_the_op(body):
    ops = assert_same(router(body), tokens())
    assert len(ours(ops)) == 1 and not ops["aten.topk"] and ops["aten.div"] + ops["aten.mul"] == 1


@pytest.mark.parametrize("body", [SOFTMAX, SIGMOID])
@pytest.mark.parametrize("scale", [0.0, -1.0, 3, torch.tensor(2.0)])
def test_any_scale(body, scale):
    assert_same(router(f"{body}w = w * self.scale", scale=scale), tokens())


def test_logits_with_a_batch_axis_go_to_the_original():
    assert not ours(assert_same(router(SOFTMAX), data(1)))
