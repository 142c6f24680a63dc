"""`act(a) * b` inside a forward, with packed halves and with the projection after it."""

import pytest
import torch
from torch import nn
from written import SHAPE, WIDTH, assert_same, block, data, load, ours

import fusewise
from support.model_checks import count_saved

GATE = "self.act(self.a(x)) * self.b(x)"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "body",
    [
        f"return {GATE}",
        "return self.b(x) * F.gelu(self.a(x), approximate='tanh')",
        "g = F.relu(self.a(x), inplace=True)\nu = self.b(y)\nreturn g * u",
        "g, u = torch.sigmoid(self.a(x)), self.b(y)\nreturn g * u",
        "return self.act(self.a(x)) * self.b(y)[:, :1]",
        "return self.act(self.a(x[:1])) * self.b(y)",
        "a, b = self.packed(x).chunk(2, -1)\nreturn self.act(a) * b",
        "a, b = torch.chunk(self.packed(x), chunks=2, dim=-1)\nreturn self.act(b) * a",
        "a, b = self.a(x).chunk(2, 1)\nreturn self.down(self.act(a) * b)",
        "h = self.packed(x).chunk(2, -1)\nreturn self.down(self.act(h[0]) * h[1])",
        f"return self.down(self.drop({GATE}))",
        f"h = {GATE}\nif h.dtype != x.dtype:\n    h = h.to(x.dtype)\nreturn self.down(h)",
        f"for _ in range(1):\n    x = self.down({GATE})\nreturn x",
        f"try:\n    return self.down({GATE})\nfinally:\n    pass",
    ],
)
def test_a_gate_is_one_op(body, dtype):
    assert assert_same(block(body).to(dtype), data(2, dtype)) == {"gated_act": 1}


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        (f"return self.down({GATE})", 3),
        (f"return self.down(self.same(self.drop({GATE})))", 3),
        (f"h = {GATE}\nreturn self.down(h) + h", 4),
    ],
)
def test_the_projection_recomputes_a_gate_that_only_it_gets(body, kept):
    module, inputs = block(body), [x.requires_grad_() for x in data()]
    assert count_saved(module, *inputs, size=inputs[0].numel()) == 5
    fusewise.patch(module)
    assert count_saved(module, *inputs, size=inputs[0].numel()) == kept


def test_packed_halves_get_one_gradient():
    module = block("a, b = self.packed(x).chunk(2, -1)\nreturn self.act(a) * b")
    fusewise.patch(module)
    inputs = [node for node, _ in module(*data()).grad_fn.next_functions if node]
    assert len(inputs) == 1 and "Split" not in inputs[0].name()


def test_an_active_dropout_keeps_the_random_stream():
    module = block(f"return self.down(self.drop({GATE})) + torch.rand(16)", drop=nn.Dropout(0.5))
    assert ours(assert_same(module)) == {"gated_act": 1}


@pytest.mark.parametrize(
    "body",
    [
        "g = self.act(self.a(x))\nreturn g * self.b(x), g",
        "g = self.act(self.a(x))\nh = g\nreturn h * self.b(x), g",
        "g = h = self.act(self.a(x))\nreturn g * self.b(x), h",
        "g = self.act(self.a(x))\nreturn g * self.b(x), {'g': g}['g']",
        "g = self.act(self.a(x))\nreturn g * self.b(x), [g for _ in 'a'][0]",
        "late = lambda: g\ng = self.act(self.a(x))\nreturn g * self.b(x), late()",
        "return (g := self.act(self.a(x))) * self.b(x), g",
        "self.g = self.act(self.a(x))\nreturn self.g * self.b(x), self.g",
        "g = self.act(self.a(x))\nh = g * self.b(x)\ng = g + 1\nreturn h, g",
        "g = self.act(self.a(x))\nreturn g * self.b(x), locals()['g']",
        "g = self.act(self.a(x))\nfor _ in range(2):\n    x = g * self.b(x)\nreturn x",
        "g = y\nfor _ in 'ab':\n    y = y + g\n    g = self.act(y)\n    x = g * x[:]\nreturn x, y",
        "with torch.no_grad():\n    g = self.act(self.a(x))\nreturn g * self.b(x)",
        "try:\n    g = self.act(x)\n    return g * y[9]\nexcept IndexError:\n    return g",
        "g = self.act(self.a(x))\nif x.ndim == 2:\n    return g * self.b(x)\nreturn g",
        "return self.act(self.a(x)).detach() * self.b(x)",
        "return self.act(self.a(x)) * len(x)",
        "return self.act(self.a(x)) * (y > 0).clone()",
        "return self.act(self.a(x)) * y.long()",
        "return self.act(self.a(x)) * y.sum().double()",
        "return self.act(x[:, :1]) * y[:1]",
        "return self.act(x.long().float()).long() * y.cos()",
    ],
)
def test_an_activation_that_is_needed_or_has_no_partner_runs_alone(body):
    assert not assert_same(block(body))["gated_act"]


def test_vars_sees_tensors():
    assert_same(block("g = self.act(self.a(x))\nreturn g * self.b(x), vars()['g']"))


@pytest.mark.parametrize(
    "body",
    [
        "g = self.act(x)\nx.add_(1)\nreturn g * self.b(x)",
        "g = self.act(x)\nx += 1\nreturn g * self.b(x)",
        "g = self.act(x)\nx[0] = 1\nreturn g * self.b(x)",
        "return self.act(x) * x.add_(1)",
        "return self.act(x.float()) * x.add_(1)",
        "return self.act(self.same(x)) * F.relu(x, inplace=True)",
        "v = x[0]\nreturn self.act(x.contiguous()) * v.add_(1)",
        "both = [x, y]\nreturn self.act(x.contiguous()) * both[0].add_(1)",
        "h = self.a(x)\nreturn self.act(h) * h.add_(1)",
        "return F.silu(x, inplace=True) * self.b(y)",
        "h = self.a(x)\nreturn F.relu(h, inplace=True) * self.b(y), h",
        "u = self.b(x)\nh = self.act(self.a(x)) * u\nu.zero_()\nreturn self.down(h)",
        "h = self.act(self.a(x)) * y[:]\nx = self.down(h)\ny.zero_()\nreturn x, h.to(x.dtype)",
        f"h = {GATE}\nh.add_(1)\nreturn self.down(h)",
        f"h = {GATE}\nh += 1\nreturn self.down(h)",
        "a, b = self.packed(x).chunk(2, -1)\nb.add_(1)\nreturn self.act(a) * b",
        "h = self.packed(x)\na, b = h.chunk(2, -1)\nh.add_(1)\nreturn self.act(a) * b",
    ],
)
def test_a_change_in_place_between_the_steps(body):
    assert_same(block(body), grad=False)


@pytest.mark.parametrize(
    "body",
    [
        "self.state = x\nreturn self.act(self.state.float()) * self.state.add_(1)",
        "state = {'x': x}\nreturn self.act(x.float()) * state['x'].add_(1)",
    ],
    ids=["attribute", "dict"],
)
def test_a_change_in_place_through_a_container(body):
    assert_same(block(body), grad=False)


@pytest.mark.parametrize("argument", ["x", "input=x"])
@pytest.mark.parametrize("passes", ["self.same", "self.drop", "self.in_place", "self.unknown"])
def test_a_submodule_that_returns_its_input(passes, argument):
    body = f"self.state = x\nreturn self.act({passes}({argument})) * self.state.add_(1)"
    parts = {"in_place": nn.ReLU(inplace=True), "unknown": nn.Sequential(nn.Identity())}
    assert_same(block(body, **parts), grad=False)


def test_a_gate_after_a_sequence():
    module = block(f"return {GATE}", a=nn.Sequential(nn.Linear(WIDTH, WIDTH)))
    assert assert_same(module) == {"gated_act": 1}


def test_the_input_of_a_sigmoid_may_be_changed_afterwards():
    """PyTorch's sigmoid keeps only its result for backward."""
    assert_same(block("h, u = self.a(x), self.b(y)\nh += torch.sigmoid(h) * u\nreturn h"))


def test_halves_that_were_cut_without_gradients_pass_none_on():
    body = """
        h = self.packed(x)
        with torch.no_grad():
            a, b = h.chunk(2, -1)
        return self.act(a) * b + y
    """
    assert_same(block(body))


def test_a_hook_on_one_half_is_called():
    body = """
        a, b = self.packed(x).chunk(2, -1)
        b.register_hook(torch.neg)
        return self.act(a) * b
    """
    assert_same(block(body))


@pytest.mark.parametrize("cut", ["th.chunk(h, 2, dim=-1)", "h.chunk(2, axis=-1)"])
def test_other_spellings_of_chunk(cut):
    body = f"h = self.packed(x)\na, b = {cut}\nreturn self.act(a) * b"
    assert_same(block(body, "import torch as th"))


def test_torch_chunk_of_what_is_no_tensor_raises_its_own_error():
    module = block("a, b = torch.chunk(x, 2, -1)\nreturn self.act(a) * b")
    fusewise.patch(module)
    with pytest.raises(TypeError, match="must be Tensor"):
        module(None, None)


def test_halves_of_unequal_size():
    assert_same(block("a, b = x[..., :3].chunk(2, -1)\nreturn self.act(a) * b"))


@pytest.mark.parametrize("other", [torch.float32, torch.float16], ids=str)
def test_mixed_dtypes(other):
    module = block("return self.act(x.bfloat16()) * y.clone()")
    inputs = [data()[0], data(2, other)[1]]
    assert assert_same(module, inputs, precision=torch.bfloat16) == {"gated_act": 1}


def test_float32_times_float64_goes_to_the_original():
    module = block("return self.act(self.a(x)) * y.double()")
    assert not assert_same(module, precision=torch.float32)["gated_act"]


def test_side_effects_keep_their_order():
    module, calls = block(f"return self.down(self.drop({GATE})) + self.c(x)"), []
    for name, child in module.named_children():
        child.register_forward_hook(lambda *_, name=name: calls.append(name))
    assert_same(module)
    assert calls == ["a", "act", "b", "drop", "down", "c"] * 2


class Logged(torch.Tensor):
    """It knows only PyTorch's functions."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if "fusewise" in str(function):
            raise NotImplementedError(function)
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize("position", [0, 1])
def test_an_unknown_subclass_never_meets_an_op(position):
    module = block("return self.norm(y + self.down(self.act(self.a(x)) * self.b(y)))")
    inputs = data()
    inputs[position] = inputs[position].as_subclass(Logged)
    expected = module(*inputs)
    fusewise.patch(module)
    found = module(*inputs)
    assert type(found) is Logged and found.shape == SHAPE
    torch.testing.assert_close(found, expected)


EITHER = """
    class Either(nn.Module):
        def forward(self, x):
            if self.is_activation:
                return F.gelu(x)
            return F.layer_norm(x, x.shape[-1:])
"""


def test_a_submodule_whose_branches_are_ops_of_different_kinds():
    either = load(EITHER).Either()
    either.is_activation = False
    assert_same(block(f"return {GATE}", act=either))


def test_a_gate_compiles_whole():
    torch.compiler.reset()
    module = block(
        "a, b = self.packed(self.norm(x + y)).chunk(2, -1)\nreturn self.down(self.act(a) * b)"
    )
    expected = module(*data())
    fusewise.patch(module)
    found = torch.compile(module, backend="eager", fullgraph=True)(*data())
    assert found.shape[-1] == WIDTH
    torch.testing.assert_close(found, expected)
