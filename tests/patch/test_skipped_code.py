"""Code that the unpatched module would run is not skipped."""

import contextlib
import inspect
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from both_ways import both_ways, fresh, leaves, mlp_in_sequence, tokens, train
from encoder_and_diffusion_models import inputs_of, tiny_model
from torch import nn
from torch.overrides import TorchFunctionMode
from written import WIDTH, block, load

from support.tiny_models import logits, tiny

# For each function of torch, a forward with a fusion that would not call it.
BODIES = {
    "linear": "return self.down(self.act(self.a(x)) * self.b(x))",
    "silu": "return self.down(self.act(self.a(x)) * self.b(x))",
    "gelu": "return self.down(F.gelu(self.a(x)))",
    "rms_norm": "return self.norm(x + y)",
    "layer_norm": "return self.layer_norm(x + y)",
}


class Rounding(TorchFunctionMode):
    """Fake-quantises the results of one function."""

    def __init__(self, name):
        super().__init__()
        self.function = getattr(F, name)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        y = function(*args, **kwargs or {})
        return rounded(y) if function is self.function else y


def rounded(y):
    return y + ((4 * y).round() / 4 - y).detach()


def replaced(name):
    function = getattr(F, name)
    return mock.patch.object(F, name, lambda *args, **kwargs: rounded(function(*args, **kwargs)))


def run(module):
    return train(module, *leaves(torch.float64))


@pytest.mark.parametrize("method", ["__call__", "_call_impl"])
@pytest.mark.parametrize(
    ("name", "base", "arguments", "body"),
    [
        ("norm", "RMSNorm", [WIDTH], BODIES["rms_norm"]),
        ("norm", "RMSNorm", [WIDTH], "return x + self.a(self.norm(x))"),
        ("layer_norm", "LayerNorm", [WIDTH], BODIES["layer_norm"]),
        ("act", "SiLU", [], BODIES["silu"]),
        ("act", "GELU", [], "return self.act(self.a(x))"),
        ("a", "Linear", [WIDTH, WIDTH], BODIES["linear"]),
        ("drop", "Dropout", [0.0], "return self.norm(x + self.drop(y))"),
    ],
    ids=["add and norm", "residual", "layer norm", "gate", "activation", "linear", "dropout"],
)
def test_a_subclass_with_its_own_call(name, base, arguments, body, method):
    source = f"""
        class Shifted(nn.{base}):
            def {method}(self, x):
                return super().{method}(x) + 1
    """
    part = load(source).Shifted(*arguments)
    module = block(f"x = y.cos() * F.silu(x)\n{body}", **{name: part})
    assert both_ways(module.double(), run)["gated_act"]


def test_a_block_in_a_loop_with_its_own_call():
    def use(stack):
        cls = type(stack.layers[0])
        with mock.patch.object(cls, "__call__", lambda self, x: -nn.Module.__call__(self, x)):
            return train(stack, tokens())

    assert both_ways(fresh("Stack"), use)


@pytest.mark.parametrize("change", [Rounding, replaced])
@pytest.mark.parametrize("name", BODIES)
def test_a_function_of_torch_that_is_changed_for_a_while(name, change):
    def use(module):
        with change(name):
            changed = run(module)
        module.zero_grad()
        return changed, run(module)

    assert both_ways(block(BODIES[name]).double(), use)


@pytest.mark.parametrize("change", [Rounding, replaced])
@pytest.mark.parametrize("installer", ["a call", "a hook"])
@pytest.mark.parametrize("name", BODIES)
def test_a_function_of_torch_that_is_changed_in_the_middle_of_a_forward(name, installer, change):
    first = "self.start()" if installer == "a call" else "x = self.c(x)"

    def use(module):
        with contextlib.ExitStack() as stack:

            def start(*_):
                stack.enter_context(change(name))

            module.start = start
            module.c.register_forward_hook(start)
            return run(module)

    assert both_ways(block(f"x = y.cos() * F.silu(x)\n{first}\n{BODIES[name]}").double(), use)


@pytest.mark.parametrize("change", [Rounding, replaced])
@pytest.mark.parametrize("name", ["linear", "silu", "rms_norm"])
def test_a_function_of_torch_that_is_changed_between_two_blocks(name, change):
    def use(model):
        with contextlib.ExitStack() as stack:

            def start(*_):
                stack.enter_context(change(name))

            model.layers[1].mix.register_forward_hook(start)
            return train(model, tokens(torch.float64))

    assert both_ways(fresh("Stack").double(), use)


@pytest.mark.parametrize("called_before", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("", "return self.norm(self.layers[1](x))"),
        ("layers.0", "return x - self.mlp(self.second(x))"),
        ("layers.0.mlp", "return self.down(self.act(self.up(x)) - self.gate(x))"),
    ],
    ids=["stack", "block", "mlp"],
)
def test_code_that_is_swapped_as_autoreload_does(path, body, called_before):
    new = load(f"def forward(self, x):\n    {body}").forward.__code__
    model = fresh("Stack")
    forward = type(model.get_submodule(path)).forward

    def use(model):
        if called_before:
            model(tokens())
        old, forward.__code__ = forward.__code__, new
        try:
            return train(model, tokens())
        finally:
            forward.__code__ = old

    assert both_ways(model, use)


def test_the_code_of_a_helper_is_swapped():
    module = block(
        "return gate(self.norm(x), y)", "def gate(x, y):\n    return y.cos() * F.silu(x)"
    )
    gate = inspect.getmodule(type(module)).gate

    def use(module):
        before = module(*leaves())
        old, gate.__code__ = gate.__code__, load("def gate(x, y): return x - y").gate.__code__
        try:
            return before, module(*leaves())
        finally:
            gate.__code__ = old

    assert both_ways(module, use)


@torch.no_grad()
def test_the_code_of_a_norm_is_swapped():
    model = tiny("llama")
    forward = type(model.model.norm).forward
    new = load("def forward(self, x):\n    return self.weight * x.tanh()").forward.__code__

    def use(model):
        old, forward.__code__ = forward.__code__, new
        try:
            return logits(model)
        finally:
            forward.__code__ = old

    assert both_ways(model, use)["gated_act"] == 2


@pytest.mark.parametrize("node", ["attn.qkv", "norm2", "mlp.fc1", "mlp.act"])
@torch.no_grad()
def test_the_feature_extractor_of_timm(node):
    models = pytest.importorskip("timm.models")
    pytest.importorskip("torchvision")
    x = inputs_of("timm")["x"]

    def use(model):
        return dict(models.create_feature_extractor(model, [f"blocks.1.{node}"])(x)), model(x)

    assert both_ways(tiny_model("timm"), use)


@pytest.mark.parametrize("make", [lambda: fresh("Stack"), mlp_in_sequence], ids=["stack", "mlp"])
def test_a_symbolic_trace_has_the_same_nodes(make):
    def use(module):
        nodes = torch.fx.symbolic_trace(module).graph.nodes
        return [(node.op, str(node.target)) for node in nodes], module(tokens())

    assert both_ways(make(), use)
