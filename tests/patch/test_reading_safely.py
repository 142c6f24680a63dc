"""`patch` runs none of the user's code, does not raise on code that it can leave, and ends."""

import sys

import pytest
import torch
from both_ways import both_ways, fresh, leaves, tokens, train
from torch import nn
from written import WIDTH, block, filled, load, written

import fusewise
from support.model_checks import FusedCalls, assert_close, fused_calls

READERS = {
    "cached property": "@functools.cached_property\n    def scale(self):",
    "property": "@property\n    def scale(self):",
    "__getattr__": (
        "def __getattr__(self, name):\n"
        "        if name != 'scale':\n"
        "            return super().__getattr__(name)"
    ),
}
USES = {
    "gate": "F.silu(self.scale * x) * x",
    "scale": "x + self.scale * F.gelu(x)",
    "norm": "x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3) * self.scale",
    "branch": "F.silu(x) * x if self.scale is not None else x",
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("reader", READERS)
def test_an_attribute_that_is_computed_is_not_read(reader, use):
    source = load(f"""
import functools
reads = []
class Scaled(nn.Module):
    {READERS[reader]}
        reads.append(1)
        return 1 + self.weight.detach()
    def forward(self, x):
        return {USES[use]}
""")
    original, module = (filled(source.Scaled(), weight=nn.Parameter(tokens()[0, 0])) for _ in "ab")
    model = nn.Sequential(module, nn.RMSNorm(WIDTH))
    fusewise.patch(model)
    assert not source.reads

    for each in (original, module):
        each.load_state_dict({"weight": tokens(seed=3)[0, 0]})
    with FusedCalls() as calls:
        found = model(tokens())
    assert_close(found, nn.RMSNorm(WIDTH)(original(tokens())))
    assert calls["rms_norm"]


def test_a_property_that_gives_a_submodule_is_not_read():
    source = load("""
        reads = []
        class Gate(nn.Module):
            @property
            def act(self):
                reads.append(1)
                return self.chosen
            def forward(self, x):
                return self.norm(self.act(x) * x)
    """)
    module = filled(source.Gate(), chosen=nn.SiLU(), norm=nn.RMSNorm(WIDTH))
    expected = module(tokens())
    source.reads.clear()
    fusewise.patch(module)
    assert not source.reads
    assert_close(module(tokens()), expected)
    assert source.reads == [1]
    assert fused_calls(module, tokens())["rms_norm"]


def test_no_hook_is_called():
    model, seen = fresh("Stack"), []
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, _: seen.append(module))
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        fusewise.patch(model)
    assert not seen


def in_a_row(statement, depth):
    parts = {}
    for i in range(depth):
        parts |= {f"block{i}": fresh("Block"), f"mlp{i}": fresh("Mlp")}
        parts[f"norm{i}"] = nn.RMSNorm(WIDTH, 1e-3)
    lines = [statement.format(i=i) for i in range(depth)]
    used = {name: part for name, part in parts.items() if f"self.{name}(" in "".join(lines)}
    return written("\n".join([*lines, "return x"]), **used).double()


@pytest.mark.parametrize(
    "statement",
    [
        "x = self.block{i}(x)",
        "x = x + self.mlp{i}(self.norm{i}(x))",
        "x = self.norm{i}(x)\nx = x + x.cos() * F.silu(x)",
    ],
    ids=["blocks", "norms and MLPs", "spelt out"],
)
def test_many_blocks_in_a_row(statement):
    """Each block uses its input several times, so as a tree the result is exponential."""
    calls = both_ways(in_a_row(statement, 16), lambda module: train(module, tokens(torch.float64)))
    assert calls["gated_act"] >= 16


@pytest.mark.parametrize(
    "make",
    [nn.LazyBatchNorm1d, nn.LazyInstanceNorm1d, lambda: nn.LazyLinear(WIDTH), "a lazy RMSNorm"],
    ids=["batch norm", "instance norm", "linear", "RMSNorm"],
)
def test_a_lazy_module(make):
    source = """
        class LazyNorm(nn.modules.lazy.LazyModuleMixin, nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.UninitializedParameter()
            def initialize_parameters(self, x):
                self.weight.materialize(x.shape[-1:])
                nn.init.normal_(self.weight)
            def forward(self, x):
                return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3) * self.weight
    """
    make = make if callable(make) else load(source).LazyNorm

    def outcome(prepare):
        module = block("return self.act(self.lazy(x + y)) * self.b(x)")
        module.lazy = make()
        prepare(module)
        torch.manual_seed(0)
        return [module(*leaves()), *train(module, *leaves())]

    with FusedCalls() as calls:
        found = outcome(fusewise.patch)
    assert_close(found, outcome(lambda module: None))
    assert calls


LONG = {
    "elifs": "if self.kind == 0:\n    h = x\n"
    + "".join(f"elif self.kind == {i}:\n    h = F.silu(x) * {i} * y\n" for i in range(1, 200)),
    "ifs": "h = x\n" + "".join(f"if self.kind == {i}:\n    h = h + y\n" for i in range(200)),
    "a sum": "h = x" + " + y" * 400 + "\n",
    "methods": "h = x" + ".neg()" * 200 + "\n",
}


@pytest.mark.parametrize("name", LONG)
def test_a_long_forward(name):
    module = block(f"{LONG[name]}return self.norm(h)", kind=150)
    assert both_ways(module.double(), lambda module: train(module, *leaves(torch.float64)))


@pytest.mark.parametrize("quote", ["'", ""], ids=["quoted", "deferred"])
def test_an_annotation_that_only_a_type_checker_can_read(quote):
    if not quote and sys.version_info < (3, 14):
        pytest.skip("needs Python 3.14")
    name = f"{quote}Tensor{quote}"
    source = f"""
        from typing import TYPE_CHECKING
        if TYPE_CHECKING:
            from torch import Tensor
        class Gate(nn.Module):
            def forward(self, x: {name}, y: {name}) -> {name}:
                h: Tensor = y.cos() * F.silu(x)
                return h
    """
    assert both_ways(load(source).Gate(), lambda module: train(module, *leaves()))["gated_act"]
