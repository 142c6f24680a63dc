"""The spellings of the activations and of packed gates, and code that only resembles them."""

import numpy as np
import pytest
import torch
from torch import nn
from written import assert_same, block, data, load, ours, row, written

import fusewise

TANH = "0.5 * x * (1.0 + torch.tanh({}))"
SPELLINGS = [
    ("silu", "F.silu(x)"),
    ("silu", "x * torch.sigmoid(x)"),
    ("silu", "x.sigmoid().mul(x)"),
    ("silu", "F.silu(x.float()).type_as(x)"),
    ("gelu", "F.gelu(x)"),
    ("gelu", "x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))"),
    ("gelu", "F.gelu(x, approximate='tanh')"),
    ("gelu", TANH.format("math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))")),
    ("gelu", TANH.format("math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)")),
    ("gelu", TANH.format("x * 0.7978845608 * (1.0 + 0.044715 * x * x)")),
    ("quick_gelu", "x * torch.sigmoid(1.702 * x)"),
    ("swish", "x * torch.sigmoid(x * 1.3)"),
    ("relu2", "torch.square(F.relu(x))"),
    ("relu2", "x.relu() ** 2"),
]
NEAR_MISSES = [
    "x * torch.sigmoid(x).detach()",
    "x * torch.sigmoid(-x)",
    "x * torch.sigmoid(-1.3 * x)",
    "x * torch.sigmoid(0 * x)",
    "x + torch.sigmoid(x)",
    "x * x * torch.sigmoid(x)",
    "x * torch.sigmoid(x.half().float())",
    "x * torch.sigmoid(x.to(torch.int32))",
    "x * 0.5 * (1.0 + torch.erf(x / 1.41))",
    "x * 0.5 * (1.0 - torch.erf(x / math.sqrt(2.0)))",
    TANH.format("math.sqrt(2 / math.pi) * (x + 0.0447 * x**3)"),
    TANH.format("math.sqrt(2 / math.pi) * (x + 0.044715 * x**2)"),
    "x.relu() ** 3",
]


def called(expression, before=""):
    """A function gets no probe, so only the reading of its code stands guard."""
    return written("return -f(x)", before=f"{before}\ndef f(x):\n    return {expression}")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("op", "expression"), SPELLINGS)
def test_a_spelling_is_one_op(op, expression, dtype):
    assert assert_same(written(f"return {expression}"), data(1, dtype)) == {op: 1}
    assert assert_same(called(expression), data(1, dtype)) == {op: 1, "aten.neg": 1}


@pytest.mark.parametrize("expression", NEAR_MISSES)
def test_a_near_miss_is_no_activation(expression):
    assert set(ours(assert_same(called(expression), data(1)))) <= {"gated_act"}


def test_a_multiplier_of_one_is_not_dropped():
    module = written("return x * torch.sigmoid(x) * self.scale", scale=1.0)
    assert assert_same(module, data(1), then=lambda m: setattr(m, "scale", 3.0))["aten.mul"]


def test_a_later_change_of_beta_counts():
    module = written("return x * torch.sigmoid(self.beta * x)", beta=1.702)
    assert assert_same(module, data(1)) == {"quick_gelu": 1}
    assert assert_same(module, data(1), then=lambda m: setattr(m, "beta", 0.5)) == {"swish": 1}
    assert not assert_same(module, data(1), then=lambda m: setattr(m, "beta", -1.0))["swish"]


def test_a_learnt_beta_gets_its_gradient():
    module = written("return x * torch.sigmoid(self.beta * x)", beta=row(1))
    assert not assert_same(module, data(1))["swish"]


def test_each_branch_has_its_own_op():
    module = written("return F.silu(x) if self.training else F.gelu(x)")
    assert assert_same(module, data(1)) == {"silu": 1}
    assert assert_same(module, data(1), then=nn.Module.eval) == {"gelu": 1}


@pytest.mark.parametrize(
    "body", ["F.silu(x, inplace=True)", "x.mul_(torch.sigmoid(x))", "x.sigmoid_() * x"]
)
def test_an_input_is_still_overwritten(body):
    assert not ours(assert_same(called(body), data(1), grad=False))


def test_a_step_in_place_whose_result_is_unused_still_runs():
    before = "def f(x):\n    _ = F.relu(x, inplace=True)\n    return x * torch.sigmoid(x)"
    assert_same(written("return -f(x)", before=before), data(1))


def test_a_cast_to_the_dtype_of_a_quantised_tensor_is_kept():
    before = "def f(x, like):\n    return F.silu(x.to(like.dtype).to(x.dtype))"
    module = written("return -f(x, self.codes)", before=before)
    module.codes = torch.zeros(1, dtype=torch.float8_e4m3fn)
    assert_same(module, data(1), grad=False)


def test_a_constant_from_numpy():
    module = called("0.5 * x * (1 + torch.erf(x / ROOT))", "import numpy\nROOT = numpy.sqrt(2)")
    assert isinstance(type(module).forward.__globals__["ROOT"], np.float64)
    assert_same(module, data(1))


def test_a_setting_in_another_python_module_is_read_in_each_call():
    settings = load("exact = True")
    body = "return F.gelu(x) if settings.exact else F.relu(x)"
    module = written(body, before=f"import {settings.__name__} as settings")
    assert_same(module, data(1), then=lambda _: setattr(settings, "exact", False))


def test_an_error_on_a_path_that_is_never_taken_does_not_stop_patch():
    body = """
        temperature = None
        if self.mode == "scaled":
            temperature = 2.0
        if self.mode != "plain":
            x = x * (1 / temperature)
        return F.gelu(x)
    """
    assert_same(written(body, mode="scaled"), data(1))


def test_a_helper_with_a_list_as_a_default_does_not_stop_patch():
    before = "def pooled(x, dims=[0, 1]):\n    return x.mean(dims)"
    assert_same(written("return pooled(x)", before=before), data(1))


def test_an_activation_with_out():
    body = "return torch.sigmoid(self.a(x), out=y) * self.b(x)"
    assert_same(block(body), grad=False)


CLAMPED = """
    gate, up = x[..., ::2], x[..., 1::2]
    gate = gate.clamp(min=None, max=self.limit)
    up = up.clamp(min=-self.limit, max=self.limit)
    return (up + {offset}) * (gate * torch.sigmoid(gate * self.alpha))
"""


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "body",
    [
        *(f"a, b = x.chunk(2, dim=-1)\nreturn {act} * b" for act in ("F.silu(a)", "F.gelu(a)")),
        "a, b = torch.chunk(x, 2, -1)\nreturn b * a.relu()",
        "a, b = x.chunk(2, -1)\nreturn a.sigmoid() * b",
        CLAMPED.format(offset=1),
    ],
)
def test_a_packed_gate_is_one_op(body, dtype):
    # No bfloat16 lies on this limit, where the gradients differ by design.
    module = written(body, limit=0.7, alpha=1.2)
    inputs = [x.masked_fill((x.abs() - 0.7).abs() < 0.01, 0.5) for x in data(1, dtype)]
    assert assert_same(module, inputs) == {"gated_act": 1}
    assert fusewise.patch(module).replaced[""].detail.startswith("gated_act(")


@pytest.mark.parametrize(
    "body",
    [
        "a, b = x.chunk(2, 1)\nreturn F.silu(a) * b",
        "b, a = x.chunk(2, -1)\nreturn F.silu(a) * b",
        "a, b = x.chunk(2, -1)\nreturn F.silu(a) * a",
        "a, b = x.chunk(2, -1)\nreturn F.silu(a) * b.detach()",
        "a, b, _, _ = x.chunk(4, -1)\nreturn F.silu(a) * b",
        CLAMPED.format(offset=1).replace("min=-self.limit", "min=-self.alpha"),
        CLAMPED.format(offset=1).replace("min=None", "min=-self.limit"),
    ],
)
def test_a_near_miss_of_a_packed_gate_stays_right(body):
    assert_same(written(body, limit=0.7, alpha=1.2), data(1))


@pytest.mark.parametrize("width", [1, 8])
def test_a_learnt_offset_that_starts_at_zero_gets_its_gradient(width):
    before = f"def gate(self, x):{CLAMPED.format(offset='self.offset')}".replace("self", "m")
    module = written("return -gate(self, x)", before=before, limit=0.7, alpha=1.2)
    module.offset = nn.Parameter(torch.zeros(width))
    assert_same(module, data(1))
