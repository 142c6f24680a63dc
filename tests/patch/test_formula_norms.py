"""The spellings of the norms, and code that only resembles them."""

import pytest
import torch
from torch import nn
from written import WIDTH, assert_same, data, filled, load, ours, row, written

import fusewise

UNIT = "x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)"
CENTRE = "x = x - x.mean(-1, keepdim=True)\n"
SPELLINGS = [
    ("rms_norm", f"return {UNIT}"),
    ("rms_norm", f"return w * ({UNIT})"),
    ("rms_norm", f"return {UNIT} * (1 + w)"),
    ("rms_norm", "return x / torch.sqrt((x * x).mean(dim=-1, keepdim=True) + eps) * w"),
    ("rms_norm", "return x * (eps + x.square().mean(-1, True)) ** -0.5 * w"),
    ("rms_norm", f"dtype = x.dtype\nx = x.float()\nreturn w * ({UNIT}).to(dtype)"),
    ("rms_norm", f"dtype = x.dtype\nx = x.to(torch.float32)\nreturn (w * ({UNIT})).to(dtype)"),
    ("rms_norm", "return F.rms_norm(x, (x.size(-1),), w, eps)"),
    ("rms_norm", "return F.rms_norm(x, w.shape, eps=eps) * w"),
    ("layer_norm", "return F.layer_norm(x, w.shape, w, b, eps)"),
    ("layer_norm", "return F.layer_norm(x, w.shape, w, None, 1e-5)"),
    ("layer_norm", "return F.layer_norm(x.float(), w.shape, w.float(), b.float()).type_as(x)"),
    ("layer_norm", f"{CENTRE}return {UNIT} * w + b"),
    ("layer_norm", f"{CENTRE}return {UNIT} * w"),
    ("layer_norm", f"{CENTRE}return {UNIT}"),
]
NEAR_MISSES = [
    f"return {UNIT.replace('-1', '1')} * w",
    f"return {UNIT.replace('mean', 'sum')} * w",
    f"return {UNIT.replace('pow(2)', 'pow(4)')} * w",
    f"return {UNIT.replace('x.pow', 'x.detach().pow')} * w",
    f"return {UNIT.replace('+ eps', '- eps')} * w",
    f"return {UNIT.replace('+ eps', '+ b * b')} * w",
    f"return {UNIT.replace('rsqrt', 'sqrt')} * w",
    f"return {UNIT} * w.sum()",
    "return x / (x.pow(2).mean(-1, keepdim=True).sqrt() + eps) * w",
    f"{CENTRE}return x / (x.var(-1, keepdim=True) + eps).sqrt() * w + b",
    "return F.layer_norm(x, x.shape[-2:])",
    "return F.rms_norm(x, x.shape[-2:])",
]


def indented(body):
    return "    " + body.replace("\n", "\n    ")


def as_module(body, parameters="x"):
    body = f"w, b, eps = self.weight, self.bias, self.eps\n{body}"
    return written(body, parameters, weight=row(), bias=row(), eps=1e-2)


def as_function(body, parameters="x"):
    """A function gets no probe, so only the reading of its code stands guard."""
    before = f"def f({parameters}, w, b, eps):\n{indented(body)}"
    call = f"return -f({parameters}, self.weight, self.bias, 1e-2)"
    return written(call, parameters, before, weight=row(), bias=row())


@pytest.mark.parametrize(("op", "body"), SPELLINGS)
def test_a_spelling_is_one_op(op, body):
    for dtype in (torch.float32, torch.bfloat16):
        assert assert_same(as_module(body).to(dtype), data(1, dtype)) == {op: 1}
    assert assert_same(as_function(body), data(1)) == {op: 1, "aten.neg": 1}


@pytest.mark.parametrize("body", [body for _, body in SPELLINGS if "F." not in body])
@pytest.mark.parametrize(
    ("dtype", "weight_dtype"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_mixed_dtypes(body, dtype, weight_dtype):
    assert_same(as_module(body).to(weight_dtype), data(1, dtype), precision=torch.bfloat16)


@pytest.mark.parametrize("body", NEAR_MISSES)
def test_a_near_miss_is_left(body):
    assert not ours(assert_same(as_function(body), data(1)))


@pytest.mark.parametrize(
    "body",
    [
        f"return {UNIT} * w * 1.0",
        f"return {UNIT} * x",
        f"return {UNIT} * w + b",
        f"x = x - x.mean(1, keepdim=True)\nreturn {UNIT} * w + b",
    ],
)
def test_a_norm_inside_a_longer_formula(body):
    assert ours(assert_same(as_function(body), data(1))) == {"rms_norm": 1}


@pytest.mark.parametrize(
    ("op", "norm"),
    [
        ("rms_norm", nn.RMSNorm(WIDTH)),
        ("rms_norm", nn.RMSNorm(WIDTH, 0.1, elementwise_affine=False)),
        ("layer_norm", nn.LayerNorm(WIDTH)),
        ("layer_norm", nn.LayerNorm(WIDTH, 0.1, bias=False)),
        ("layer_norm", nn.LayerNorm(WIDTH, elementwise_affine=False)),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("scale", [1, 1e-3])
def test_torchs_own(op, norm, dtype, scale):
    assert assert_same(filled(norm.to(dtype)), [scale * data(1, dtype)[0]]) == {op: 1}


def test_layer_norm_gives_a_contiguous_result_as_torchs_does():
    module = written("return self.norm(x.transpose(0, 1)).view(-1)", norm=nn.LayerNorm(WIDTH))
    assert_same(module, data(1))


def test_a_norm_over_two_axes_is_reported_as_left():
    shapes = [WIDTH, (6, WIDTH)]
    model = nn.Sequential(*(nn.LayerNorm(shape, elementwise_affine=False) for shape in shapes))
    assert ours(assert_same(model, data(1))) == {"layer_norm": 1}
    report = fusewise.patch(model)
    assert (list(report.replaced), list(report.left)) == (["0"], ["1"])


def test_a_later_change_of_the_axis_counts():
    module = written(f"eps = 0.1\nreturn {UNIT.replace('-1', 'self.dim')}", dim=-1)
    assert assert_same(module, data(1)) == {"rms_norm": 1}
    changed = assert_same(module, data(1), then=lambda m: setattr(m, "dim", 1))
    assert changed == {"channel_rms_norm": 1}


@pytest.mark.parametrize("weight", ["w.sigmoid()", "w.clamp(min=1)", "F.silu(w)", "F.relu(w)"])
def test_a_weight_that_is_computed(weight):
    assert assert_same(as_function(f"return {UNIT} * {weight}"), data(1))


def test_an_offset_after_the_weight():
    assert assert_same(as_module(f"return {UNIT} * (w + 1)"), data(1)) == {"rms_norm": 1}


def test_torchs_layer_norm_with_all_its_arguments():
    assert_same(as_module("return -torch.layer_norm(x, w.shape, w, b, eps, False)"), data(1))


def test_a_method_that_reads_a_private_attribute():
    source = f"""
        class Block(nn.Module):
            __eps = 0.1
            def norm(self, x):
                return {UNIT.replace("eps", "self.__eps")}
            def forward(self, x):
                return -self.norm(x)
    """
    assert_same(load(source).Block(), data(1))


GATED = [
    f"return w * ({UNIT}) * F.silu(gate)",
    f"return w * ({UNIT}) * torch.sigmoid(gate)",
    f"x = x * F.silu(gate)\nreturn w * ({UNIT})",
    f"dtype = x.dtype\nx = x.float() * F.silu(gate.float())\nreturn w * ({UNIT}).to(dtype)",
]
GROUPED = f"""
x = x * F.silu(gate)
*leading, width = x.shape
count = width // self.group_size
x = x.view(*leading, count, self.group_size)
x = {UNIT}
return w * x.view(*leading, count * self.group_size)
"""


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("body", GATED)
def test_a_gated_norm_is_one_op(body, dtype):
    module = as_module(body, "x, gate").to(dtype)
    assert assert_same(module, data(2, dtype)) == {"gated_rms_norm": 1}


@pytest.mark.parametrize(("size", "multiplications"), [(WIDTH, 0), (4, 1)])
def test_a_gated_norm_of_groups(size, multiplications):
    ops = assert_same(filled(as_module(GROUPED, "x, gate"), group_size=size))
    assert (ours(ops), ops["aten.mul"], ops["aten.mean"]) == (
        {"gated_rms_norm": 1},
        multiplications,
        0,
    )


@pytest.mark.parametrize("body", GATED)
def test_a_gate_that_broadcasts_goes_to_the_original(body):
    x, gate = data()
    assert not assert_same(as_module(body, "x, gate"), [x, gate[:, :1]])["gated_rms_norm"]


@pytest.mark.parametrize(
    "body",
    [
        f"return w * ({UNIT}) * F.gelu(gate)",
        f"return w * ({UNIT}) + F.silu(gate)",
        f"x = x * torch.sigmoid(gate)\nreturn w * ({UNIT})",
    ],
)
def test_a_near_miss_of_a_gated_norm_is_left(body):
    assert not assert_same(as_function(body, "x, gate"))["gated_rms_norm"]


def test_an_optional_gate():
    module = as_module(
        f"if gate is not None:\n    x = x * F.silu(gate)\nreturn w * ({UNIT})", "x, gate=None"
    )
    assert assert_same(module) == {"gated_rms_norm": 1}
    assert assert_same(module, data(1)) == {"rms_norm": 1}
