"""`linear_act` against float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import fusewise
from support.model_checks import FusedCalls, assert_close, randn

WIDTH, OUTPUTS = 24, 40
ACTS = {
    "identity": lambda z: z,
    "relu": F.relu,
    "relu2": lambda z: F.relu(z).square(),
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "swish": lambda z: z * torch.sigmoid(1.3 * z),
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "quick_gelu": lambda z: z * torch.sigmoid(1.702 * z),
}
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def operands(device="cpu", dtype=torch.float32, leading=(2, 5), width=WIDTH, outputs=OUTPUTS):
    """On a grid, so that sums are exact in every dtype and none crosses ReLU's kink by rounding."""
    shapes = (*leading, width), (outputs, width), (outputs,)
    values = [(randn(*shape, seed=i) * 2).round() / 4 for i, shape in enumerate(shapes)]
    return [value.to(device, dtype).requires_grad_() for value in values]


def fused(act="gelu"):
    options = {"beta": 1.3} if act == "swish" else {}
    return lambda *tensors: fusewise.linear_act(*tensors, act=act, **options)


def reference(act="gelu"):
    return lambda *tensors: ACTS[act](F.linear(*(t.double() for t in tensors))).to(tensors[0].dtype)


def with_gradients(function, tensors):
    y = function(*tensors)
    grad = randn(*y.shape, seed=7, device=y.device, dtype=y.dtype)
    return [y, *torch.autograd.grad(y, [t for t in tensors if t.requires_grad], grad)]


def assert_right(tensors, act="gelu"):
    expected = with_gradients(reference(act), tensors)
    assert_close(with_gradients(fused(act), tensors), expected)
    before = [t.detach().clone() for t in tensors]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(fused(act)(*tensors), expected[0])
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("act", ACTS)
def test_values_and_gradients(device, act, dtype):
    tensors = operands(device, dtype)
    assert_right(tensors, act)
    assert_right(tensors[:2], act)


@pytest.mark.parametrize("trained", [(0,), (1,), (2,), (0, 1), (1, 2), (0, 2)], ids=str)
def test_frozen_operands(device, trained):
    assert_right([t.requires_grad_(i in trained) for i, t in enumerate(operands(device))])


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [
        *({"leading": shape} for shape in [(), (1,), (0,), (2, 0), (2, 1, 3)]),
        *({name: size} for name in ("width", "outputs") for size in (0, 1, 7)),
    ],
    ids=str,
)
def test_shapes(device, sizes, dtype):
    assert_right(operands(device, dtype, **sizes), "gelu_tanh")


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize(
    "layout",
    [
        lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
        lambda t: torch.stack((t, t), -1)[..., 1],
        lambda t: torch.cat((t[..., :1], t), -1)[..., 1:],
        lambda t: t[:1].expand_as(t),
    ],
    ids=["transposed", "every other", "unaligned", "expanded"],
)
def test_strided_operands(device, layout, which, dtype):
    tensors = operands(device, dtype)
    tensors[which] = layout(tensors[which].detach()).requires_grad_()
    assert_right(tensors, "gelu_tanh")


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=str)
@pytest.mark.parametrize("act", ["gelu", "gelu_tanh", "relu2"])
def test_autocast_acts_as_on_linear(device, act, dtype, count):
    tensors = operands(device)[:count]
    y, *gradients = with_gradients(reference(act), tensors)
    function = torch.autocast(device, dtype)(fused(act))
    assert_close(with_gradients(function, tensors), [y.to(dtype), *gradients], dtype)
    with torch.no_grad():
        assert_close(function(*tensors), y.to(dtype))
    assert function(*operands(device, torch.float64)).dtype is torch.float64


def test_the_biases_gradient_comes_from_the_activations_backward(device):
    y = fusewise.linear_act(*operands(device))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y.backward(torch.ones_like(y))
    names = {event.name for event in profile.events()}
    assert "aten::mm" in names and "aten::sum" not in names


@pytest.mark.parametrize("act", ["gelu", "gelu_tanh", "swish"])
def test_double_backward(device, act):
    tensors = operands(device, torch.float64, (2,), 3, 4)
    assert torch.autograd.gradgradcheck(fused(act), tensors)


def test_forward_mode(device):
    def tangent(function):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(t.detach(), torch.ones_like(t)) for t in operands(device)]
            return forward_ad.unpack_dual(function(*duals)).tangent

    assert_close(tangent(fused()), tangent(reference()))


@pytest.mark.parametrize("count", [2, 3])
def test_compile(device, count):
    torch.compiler.reset()
    tensors = operands(device)[:count]
    compiled = torch.compile(fused("gelu_tanh"), fullgraph=True, backend="aot_eager")
    expected = with_gradients(reference("gelu_tanh"), tensors)
    assert_close(with_gradients(compiled, tensors), expected)
    with torch.no_grad():
        assert_close(compiled(*tensors), expected[0])


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("which", range(3))
def test_vmap(device, which, grad):
    tensors = [t.requires_grad_(grad) for t in operands(device)]
    tensors[which] = torch.stack((tensors[which], -tensors[which]))
    dims = tuple(0 if i == which else None for i in range(3))
    assert_close(*(torch.vmap(f, dims)(*tensors) for f in (fused(), reference())))


@pytest.mark.parametrize("count", [2, 3])
def test_fx(device, count):
    def function(x, weight, bias):
        return fusewise.linear_act(*(x, weight, bias)[:count], act="silu")

    tensors = operands(device)
    traced = torch.fx.symbolic_trace(function)
    assert_close(traced(*tensors), reference("silu")(*tensors[:count]))


def test_meta_tensors():
    y = fusewise.linear_act(*operands("meta", torch.bfloat16))
    assert (y.shape, y.dtype, y.device.type) == ((2, 5, OUTPUTS), torch.bfloat16, "meta")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x is a list"),
        ({"weight": None}, TypeError, "weight is a NoneType"),
        ({"bias": 1.0}, TypeError, "bias is a float"),
        ({"x": torch.ones(())}, RuntimeError, "x is 0-d"),
        ({"x": torch.ones(WIDTH).long()}, RuntimeError, "x is torch.int64"),
        ({"weight": torch.ones(WIDTH)}, RuntimeError, r"weight is \[24\]"),
        ({"weight": torch.ones(OUTPUTS, 3)}, RuntimeError, r"weight is \[40, 3\]"),
        ({"bias": torch.ones(1)}, RuntimeError, r"bias is \[1\]"),
        ({"bias": torch.ones(OUTPUTS).half()}, RuntimeError, "bias is torch.float16"),
        ({"bias": torch.ones(OUTPUTS, device="meta")}, RuntimeError, "bias is on meta"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    arguments = dict(zip(("x", "weight", "bias"), operands(), strict=True)) | changes
    with pytest.raises(error, match=f"fusewise.linear_act: {message}"):
        fusewise.linear_act(**arguments)


@pytest.mark.parametrize(("name", "value"), [("act", "tanh"), ("beta", float("nan"))])
def test_a_bad_option_is_named(name, value):
    with pytest.raises((RuntimeError, ValueError), match=f"fusewise.linear_act: {name} is"):
        fusewise.linear_act(*operands(), **{"act": "swish", name: value})


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=str)
@pytest.mark.parametrize(("rows", "width", "outputs"), [(256, 64, 128), (1, 64, 128), (5, 7, 9)])
@pytest.mark.parametrize(("act", "other"), [("gelu_tanh", "gelu"), ("gelu", "gelu_tanh")])
def test_16_bit_inference_has_the_gelu_asked_for(act, other, rows, width, outputs, dtype):
    # Between -3.75 and -3 the two forms differ by more than 10%, far more than rounding.
    z = torch.linspace(-3.75, -3, outputs, device="cuda").to(dtype)
    x, weight = z.new_ones(rows, width), z.new_zeros(outputs, width)
    weight[:, 0] = z / 2
    with FusedCalls() as calls:
        y = fusewise.linear_act(x, weight, z / 2, act=act).double()
    assert (not calls) == (act == "gelu_tanh")
    asked, wrong = (ACTS[name](z.double()) for name in (act, other))
    assert ((y - asked).abs() < (wrong - asked).abs() / 2).all()
