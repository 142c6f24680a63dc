"""The spellings of rotary embedding, and the norm before it."""

import pytest
import torch
from torch import nn
from written import SHAPE, WIDTH, assert_same, block, data, ours, written

from support.model_checks import randn

HELPERS = """
def sliced(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)
def chunked(x):
    a, b = x.chunk(2, dim=-1)
    return torch.cat([-b, a], -1)
def neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)
"""
PARTIAL = (
    "n = cos.shape[-1]; t = x[..., :n]; "
    "return torch.cat((t * cos + {}(t) * sin, x[..., n:]), dim=-1)"
)
HALVES = "return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)"
USUAL = "return x * cos + sliced(x) * sin"
COMPLEX = (
    "pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2)); "
    "return torch.view_as_real(pairs * cos).flatten({}).type_as(x)"
)
# The width of the tables, and the code.
SPELLINGS = [
    (WIDTH, USUAL),
    (WIDTH, "return sin * chunked(x) + cos * x"),
    (WIDTH, "return x * cos + neighbours(x) * sin"),
    (WIDTH, "return (x.float() * cos + sliced(x.float()) * sin).to(x.dtype)"),
    (WIDTH, "return x * cos.unsqueeze(0) + sliced(x) * sin.unsqueeze(0)"),
    (4, PARTIAL.format("sliced")),
    (4, PARTIAL.format("neighbours")),
    (WIDTH // 2, f"a, b = torch.chunk(x, 2, dim=-1); {HALVES}"),
    (WIDTH // 2, f"a, b = x[..., 0::2], x[..., 1::2]; {HALVES}"),
]


def rotating(body):
    before = f"{HELPERS}\ndef rotate(x, cos, sin):\n    {body}"
    return written("return rotate(x, cos, sin).clone()", "x, cos, sin", before)


def tables(width=WIDTH, dtype=torch.float32):
    """Unrelated values, so that no symmetry of real tables hides a mistake."""
    return [randn(SHAPE[1], width, seed=seed, dtype=dtype) for seed in (5, 6)]


@pytest.mark.parametrize(
    ("dtype", "table_dtype"),
    [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32)],
    ids=str,
)
@pytest.mark.parametrize(("width", "body"), SPELLINGS)
def test_a_spelling_is_one_op(width, body, dtype, table_dtype):
    inputs = [*data(1, dtype), *tables(width, table_dtype)]
    assert assert_same(rotating(body), inputs, precision=dtype) == {"rope": 1}


@pytest.mark.parametrize(("dim", "ops"), [(2, {"rope": 1}), (-2, {"rope": 1}), (1, {})])
def test_a_product_of_complex_numbers(dim, ops):
    inputs = [*data(1), torch.complex(*tables(WIDTH // 2)), None]
    assert ours(assert_same(rotating(COMPLEX.format(dim)), inputs)) == ops


@pytest.mark.parametrize("change", ["self.norm.weight.mul_(2)", "_ = self.norm.weight.data.neg_()"])
def test_a_weight_that_changes_between_the_norm_and_the_rotation(change):
    before = f"{HELPERS}\ndef rotate(x, cos, sin):\n    {USUAL}"
    body = f"q = self.norm(self.a(x))\n{change}\nreturn rotate(q, y, y)"
    assert_same(block(body, before), grad=False)


def test_queries_and_keys_in_one_function():
    before = (
        f"{HELPERS}\ndef rotate(q, k, cos, sin):\n"
        "    return q * cos + sliced(q) * sin, k * cos + sliced(k) * sin"
    )
    module = written("return rotate(q, k, cos, sin)[::-1]", "q, k, cos, sin", before)
    assert assert_same(module, [*data(), *tables()]) == {"rope": 2}


@pytest.mark.parametrize(
    "body",
    [
        "return x * cos - sliced(x) * sin",
        "return x * cos + sliced(x).detach() * sin",
        "return x * cos + sliced(x) * sin * 1.0",
        "return x * cos + sliced(-x) * sin",
        "return x * x + sliced(x) * sin",
        "a, b = x.chunk(2, -1); return x * cos + torch.cat((b, -a), -1) * sin",
        "a, b = x.chunk(2, 1); return x * cos + torch.cat((-b, a), 1) * sin",
        "return x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin",
    ],
)
def test_a_near_miss_is_left(body):
    assert not ours(assert_same(rotating(body), [*data(1), *tables()]))


@pytest.mark.parametrize(
    "inputs",
    [
        [*data(1), 0.6, 0.8],
        [*data(1), *tables(1)],
        [data(1)[0][0, :1], *tables()],
        [data(1)[0][..., :5], *tables(5)],
        [data(1)[0].long(), *tables()],
        [*data(1), tables()[0], tables()[1][:1]],
    ],
    ids=["numbers", "one angle", "x broadcasts", "odd width", "integers", "unequal tables"],
)
def test_other_operands_go_to_the_original(inputs):
    assert not ours(assert_same(rotating(USUAL), inputs))


def attention(body, **changes):
    cos, sin = tables()
    before = f"{HELPERS}\ndef rotate(x, cos, sin):\n    {USUAL}"
    body = body.replace("ANGLES", "self.cos, self.sin")
    return block(body, before, **{"cos": cos, "sin": sin} | changes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "body",
    [
        "return rotate(self.norm(x), ANGLES)",
        "q = self.norm(self.a(x))\nv = self.b(y)\nreturn rotate(q, ANGLES), v",
        "q = self.norm(x.transpose(0, 1)).transpose(0, 1)\nreturn rotate(q, ANGLES)",
    ],
)
def test_the_norm_before_it_is_taken_over(body, dtype):
    ops = assert_same(attention(body).to(dtype), data(2, dtype), precision=dtype)
    assert ops == {"rms_norm_rope": 1}


@pytest.mark.parametrize(
    "body",
    [
        "q = self.norm(x)\nreturn rotate(q, ANGLES), q",
        "q = self.norm(x)\nx.add_(1)\nreturn rotate(q, ANGLES)",
        "q = self.norm(self.same(x))\nx.add_(1)\nreturn rotate(q, ANGLES)",
        "q = self.norm(x)\nq.add_(1)\nreturn rotate(q, ANGLES)",
        "return rotate(self.layer_norm(x), ANGLES)",
        "return rotate(self.norm(x).transpose(1, 2).transpose(-1, 1), ANGLES)",
        "return rotate(self.norm(x), 0.6, 0.8)",
        "return rotate(y, self.norm(x), y)",
    ],
)
def test_a_norm_whose_result_is_needed_runs_alone(body):
    assert not assert_same(attention(body), grad=False)["rms_norm_rope"]


def test_a_norm_with_a_hook_is_called():
    def hook(module):
        module.norm.register_forward_hook(lambda _, inputs, y: y + 1)

    ops = assert_same(attention("return rotate(self.norm(x), ANGLES)"), then=hook)
    assert ours(ops) == {"rms_norm": 1, "rope": 1}


def test_learnt_tables_get_their_gradients_past_a_norm():
    cos, sin = map(nn.Parameter, tables())
    assert ours(assert_same(attention("return rotate(self.norm(x), ANGLES)", cos=cos, sin=sin)))


@pytest.mark.parametrize("is_packed", [True, False])
def test_a_variable_that_each_branch_sets_after_its_norm(is_packed):
    body = """
        if self.is_packed:
            q, v = self.packed(x).chunk(2, -1)
        else:
            q = self.norm(self.a(x))
            v = self.b(x)
        v = v.transpose(0, 1)
        return rotate(q, ANGLES), v
    """
    assert ours(assert_same(attention(body, is_packed=is_packed)))
