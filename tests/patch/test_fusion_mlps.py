"""A whole gated MLP as one call of `gated_mlp`, in `patch` and in `fusewise.nn.GatedMLP`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from written import WIDTH, assert_same, block, data, load

import fusewise
from fusewise._patching.fusions import mlp as mlps
from support.model_checks import assert_close, results_and_gradients

GATE = "self.act(self.a(x)) * self.b(x)"
MLP = f"return self.down({GATE})"
PACKED = "h = self.packed(x)\ng, h = h.chunk(2, dim=-1)\nh = h * self.act(g)\nreturn self.down(h)"


def linear(outputs=WIDTH, inputs=WIDTH):
    return nn.Linear(inputs, outputs, bias=False)


def mlp(body=MLP, before="", **changes):
    parts = {name: linear() for name in ("a", "b", "c", "down")} | {"packed": linear(2 * WIDTH)}
    return block(body, before, **parts | changes)


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of `gated_mlp`."""
    seen, function = [], mlps.unchecked_gated_mlp

    def counted(*args):
        seen.append(args[-1])
        return function(*args)

    for owner in (mlps, fusewise.nn):
        monkeypatch.setattr(owner, "unchecked_gated_mlp", counted)
    return seen


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "body",
    [
        MLP,
        f"out = self.down({GATE})\nreturn out",
        "return self.down(self.b(x) * F.gelu(self.a(x), approximate='tanh'))",
        "return self.down(F.relu(self.a(x), True) * self.b(x))",
        "return self.down(torch.sigmoid(self.a(x)) * self.b(x))",
        "u = self.b(x)\ng = self.a(x)\ng = self.act(g)\nx = g * u\nreturn y + self.down(x)",
        "g, u = self.a(x), self.b(x)\nreturn self.drop(self.down(self.act(g) * u))",
        f"return self.down(self.same(self.drop({GATE})))",
        f"y = x + y\nx = self.norm(y)\nreturn y + self.down({GATE})",
        f"return x.add_(1) * self.down({GATE})[:]",
        f"return self.down({GATE}) if x.ndim == 3 else y",
        "g = self.a(x)\nreturn self.down(self.act(g) * self.b(x)) + self.c(x)",
        PACKED,
        "u, g = self.packed(x).chunk(2, -1)\nreturn self.down(self.act(g) * u)",
    ],
)
def test_an_mlp_is_one_call(calls, body, dtype, grad):
    module = mlp(body).to(dtype)
    assert_same(module, data(2, dtype), grad=grad)
    assert len(calls) == 1
    assert "gated_mlp(" in fusewise.patch(module).replaced[""].detail


def test_each_turn_of_a_loop_is_one_call(calls):
    assert_same(mlp(f"for _ in range(3):\n    h = {GATE}\n    x = self.down(h)\nreturn x"))
    assert len(calls) == 3


@pytest.mark.parametrize(
    "body",
    [
        "return self.down(self.act(self.a(x)) * self.b(y))",
        "return self.down(self.act(self.a(x)) + self.b(x))",
        "g = self.a(x)\nreturn self.down(self.act(g) * self.b(x)), g",
        f"h = {GATE}\nreturn self.down(h) + h",
        f"h = {GATE}\nreturn self.down(h), (lambda: h)()",
        f"h = self.h = {GATE}\nreturn self.down(h), self.h",
        f"h = {GATE}\nself.down = self.c\nreturn self.down(h)",
        f"with torch.no_grad():\n    h = {GATE}\nreturn self.down(h)",
        "x = self.a(x)\nreturn self.down(self.act(x) * self.b(x))",
        "g = self.a(x)\nx = y\nreturn self.down(self.act(g) * self.b(x))",
        "g, x = self.a(x), y\nreturn self.down(self.act(g) * self.b(x))",
        "g = self.a(x).detach()\nx.add_(1)\nreturn self.down(self.act(g) * self.b(x))",
        "g, u = self.a(x).chunk(2, 1)\nreturn self.down(self.act(g) * u)",
        "g, u = self.packed(x).chunk(2, -1)\nreturn self.down(self.act(g) * g)",
        "g, u = self.packed(x).chunk(2, -1)\nreturn self.down(self.act(g) * u), u",
        "h = self.packed(x)\ng, u = h.chunk(2, -1)\nreturn self.down(self.act(g) * u), h",
    ],
)
def test_near_misses_run_step_by_step(calls, body):
    module = mlp(body)
    assert_same(module)
    assert not calls
    assert "gated_mlp" not in str(fusewise.patch(module))


@pytest.mark.parametrize(
    "end",
    [
        "if x.ndim == 3:\n    return y\nreturn self.down(h)",
        "return self.down(h) if x.ndim == 2 else y",
    ],
)
def test_a_branch_that_skips_the_last_layer(calls, end):
    assert_same(mlp(f"h = {GATE}\n{end}"))
    assert not calls


def test_a_change_in_place_between_the_projections(calls):
    body = "g = self.a(x)\nx.add_(1)\nreturn self.down(self.act(g) * self.b(x))"
    assert_same(mlp(body), grad=False)
    assert not calls


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def hook(layer):
    layer.register_forward_hook(lambda _, inputs, y: y + 1)


def wrap(layer):
    layer.__class__ = Doubled


def add_bias(layer):
    layer.bias = nn.Parameter(torch.ones(layer.out_features))


@pytest.mark.parametrize("change", [hook, wrap, add_bias])
@pytest.mark.parametrize("name", ["a", "b", "down", "packed"])
def test_a_projection_that_changes_after_patch(calls, name, change):
    module = mlp(PACKED if name == "packed" else MLP)
    ops = assert_same(module, then=lambda module: change(getattr(module, name)))
    # A hook of b runs between the activation and the product. A subclass of down can be read.
    assert ops["silu" if (name, change) == ("b", hook) else "gated_act"] == 1
    assert len(calls) == ((name, change) == ("down", wrap))


@pytest.mark.parametrize(
    "change",
    [
        lambda module: hook(module.act),
        lambda module: hook(module.drop),
        lambda module: setattr(module, "act", nn.Tanh()),
        lambda module: setattr(module.drop, "p", 0.5),
    ],
)
def test_an_activation_or_a_dropout_that_changes_after_patch(calls, change):
    assert_same(mlp(f"return self.down(self.drop({GATE}))"), then=change)
    assert not calls


def test_hooks_run_in_their_order():
    module, names = mlp("u = self.b(x)\nreturn self.down(self.drop(self.act(self.a(x)) * u))"), []
    for name, child in module.named_children():
        child.register_forward_hook(lambda *_, name=name: names.append(name))
    assert_same(module)
    assert names == ["b", "a", "act", "drop", "down"] * 2


def test_the_report_names_what_runs(calls):
    module = mlp()
    with module.a.register_forward_hook(lambda *_: None):
        detail = fusewise.patch(module).replaced[""].detail
    assert detail == "gated_linear(silu); its a has hooks, so it is called as it is"
    module(*data())
    assert len(calls) == 1
    assert fusewise.patch(module).replaced[""].detail == "gated_mlp(silu)"
    assert "gated_mlp" not in str(fusewise.patch(block(MLP)))
    assert "gated_mlp" not in str(fusewise.patch(mlp(), exclude=["down"]))


def test_factors_that_broadcast(calls):
    assert_same(mlp(a=linear(1)))
    assert_same(mlp(PACKED, packed=linear(3), down=linear(inputs=2)))
    assert not calls


@pytest.mark.parametrize(
    "formula",
    [
        "F.silu(x) if x.shape[-1] == 16 else F.gelu(x)",
        "x * torch.sigmoid(x.shape[-1] / 16 * x)",
    ],
)
def test_an_activation_that_looks_at_its_operand(calls, formula):
    act = load(f"class Act(nn.Module):\n    def forward(self, x):\n        return {formula}").Act()
    assert_same(mlp(a=linear(4), b=linear(4), down=linear(inputs=4), act=act))
    assert not calls


def test_an_activation_that_widens(calls):
    before = "def act(x):\n    return F.silu(x.float())"
    module = mlp("return self.down(act(self.a(x)) * self.b(x))", before).bfloat16()
    module.down.float()
    assert_same(module, data(2, torch.bfloat16), precision=torch.bfloat16)
    assert not calls


@pytest.mark.parametrize("body", [MLP, PACKED])
def test_autocast(calls, body):
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(mlp(body), precision=torch.bfloat16)
    assert len(calls) == 1


def test_a_hook_that_goes_before_a_checkpoint_recomputes(calls):
    module, inputs = mlp(), [x.requires_grad_() for x in data()]
    expected = torch.autograd.grad(module(*inputs).sum(), inputs[0])
    fusewise.patch(module)
    with module.b.register_forward_hook(lambda *_: None):
        y = checkpoint(module, *inputs, use_reentrant=False)
    assert_close(torch.autograd.grad(y.sum(), inputs[0]), expected)
    assert not calls


@pytest.mark.parametrize("body", [MLP, PACKED])
def test_an_mlp_compiles_whole(body):
    torch.compiler.reset()
    module = mlp(body)
    expected = results_and_gradients(module, *data())
    fusewise.patch(module)
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    assert_close(results_and_gradients(module, *data(), call=compiled.forward), expected)


@pytest.mark.parametrize("change", [None, hook, wrap, add_bias])
@pytest.mark.parametrize("name", ["gate_proj", "up_proj", "gate_up_proj", "down_proj"])
def test_the_module(calls, name, change):
    module = fusewise.nn.GatedMLP(WIDTH, 8, packed=name == "gate_up_proj", act="gelu")
    if change:
        change(getattr(module, name))

    def formula(x):
        if module.packed:
            gate, up = module.gate_up_proj(x).chunk(2, -1)
        else:
            gate, up = module.gate_proj(x), module.up_proj(x)
        return module.down_proj(F.gelu(gate) * up)

    x = data()[0].requires_grad_()
    assert_close(results_and_gradients(module, x), results_and_gradients(module, x, call=formula))
    assert calls == ([] if change else [{"act": "gelu"}])
