"""`fp8_linear`, and the `fp8` keyword of the other products."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusewise
from fusewise._products import fp8 as internals
from support.fp8 import E4M3, ONE_PRODUCT, error, recipe, require_fp8, same_bits
from support.model_checks import FusedCalls, randn

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
each_dtype = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
# The rounding of a bfloat16 result, and of the sums in a GPU's fast accumulation.
ROUNDING = 2**-8


@pytest.fixture
def device(device):
    require_fp8(device)
    return device


def leaves(device, *shapes, dtype=BF16):
    """All but the first are weights or biases, and so are smaller."""
    return [
        shape
        and (randn(*shape, seed=i, device=device) / (8 if i else 1)).to(dtype).requires_grad_()
        for i, shape in enumerate(shapes)
    ]


def outcome(function, inputs):
    y = function(*inputs)
    grad = randn(*y.shape, seed=9, device=y.device.type, dtype=BF16).to(y.dtype)
    trained = [t for t in inputs if t is not None and t.requires_grad]
    return [y, *torch.autograd.grad(y, trained, grad)], grad


def widened(inputs):
    return [t if t is None else t.detach().double().requires_grad_(t.requires_grad) for t in inputs]


def assert_follows_recipe(function, inputs):
    found, grad = outcome(function, inputs)
    x, weight, bias = inputs
    expected = recipe(x.reshape(-1, x.shape[-1]), weight, bias, grad.reshape(-1, len(weight)))
    for a, b in zip(found, expected, strict=True):
        assert error(a.reshape(b.shape), b) < ROUNDING
    return found


@each_dtype
@pytest.mark.parametrize("tokens", [(), (1,), (7,), (16,), (3, 43), (1000,)], ids=str)
def test_linear(device, dtype, tokens):
    inputs = leaves(device, (*tokens, 272), (144, 272), (144,), dtype=dtype)
    found = assert_follows_recipe(fusewise.fp8_linear, inputs)
    for a, b in zip(found, outcome(F.linear, widened(inputs))[0], strict=True):
        assert a.dtype is dtype
        assert error(a, b) < 1.2 * ONE_PRODUCT


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_the_size_of_the_values_has_no_say(device, size):
    x, weight, bias = leaves(device, (64, 32), (48, 32), (48,))
    scaled = [(t.detach() * size).requires_grad_() for t in (x, bias)]
    assert_follows_recipe(fusewise.fp8_linear, [scaled[0], weight, scaled[1]])


@pytest.mark.parametrize(
    "relaid",
    [
        lambda t: t.T.contiguous().T,
        lambda t: F.pad(t, (3, 2))[:, 3:-2],
        lambda t: F.pad(t, (16, 0))[:, 16:],
        lambda t: t.repeat_interleave(2, 1)[:, ::2],
        lambda t: t[:1].expand_as(t),
    ],
    ids=["transposed", "misaligned", "sliced", "strided", "expanded"],
)
def test_layouts(device, relaid):
    x, weight, bias = leaves(device, (40, 64), (48, 64), (96,))
    assert_follows_recipe(fusewise.fp8_linear, [relaid(x), relaid(weight), bias[::2]])
    (of_sum,) = torch.autograd.grad(fusewise.fp8_linear(x, weight).sum(), x)
    assert error(of_sum, weight.double().sum(0).expand_as(x)) < ONE_PRODUCT


def test_autocast_quantises_float32_at_once(device):
    inputs = leaves(device, (40, 64), (48, 64), (48,), dtype=F32)
    with torch.autocast(device, BF16):
        found = assert_follows_recipe(fusewise.fp8_linear, inputs)
    assert [t.dtype for t in found] == [BF16, F32, F32, F32]
    assert not torch.equal(found[2], found[2].bfloat16().float())


def test_no_tokens(device):
    found, _ = outcome(fusewise.fp8_linear, leaves(device, (0, 32), (16, 32), (16,)))
    assert [t.shape for t in found] == [(0, 16), (0, 32), (16, 32), (16,)]
    assert not found[2].any() and not found[3].any()


def test_rows_of_zeros_give_zeros(device):
    x, weight = leaves(device, (20, 32), (16, 32))
    x.data[3], weight.data[5] = 0, 0
    y = fusewise.fp8_linear(x, weight)
    assert not y[3].any() and not y[:, 5].any() and y.isfinite().all()
    assert not any(g.any() for g in torch.autograd.grad(y, [x, weight], torch.zeros_like(y)))


def test_a_change_of_the_weight_is_seen(device):
    x, weight = leaves(device, (20, 32), (16, 32))
    before = fusewise.fp8_linear(x, weight)
    weight.data.mul_(2)
    assert torch.equal(fusewise.fp8_linear(x, weight), 2 * before)


# The products with a gate: the function, the same in steps of `linear`, and the operands' shapes.

TOKENS, HIDDEN, INNER = (3, 25), 64, 176


def _gated_mlp(packed=False, **options):
    def steps(linear, x, gate, up, down):
        arguments = linear(x, gate), None if up is None else linear(x, up)
        return linear(fusewise.gated_act(*arguments, **options), down)

    first = [(2 * INNER, HIDDEN), None] if packed else [(INNER, HIDDEN)] * 2
    shapes = [(*TOKENS, HIDDEN), *first, (48, INNER)]
    return functools.partial(fusewise.gated_mlp, fp8=True, **options), steps, shapes


def _gated_linear(up=(*TOKENS, INNER), **options):
    def steps(linear, x, up, weight, bias):
        return linear(fusewise.gated_act(x, up, **options), weight, bias)

    shapes = [(*TOKENS, INNER * (1 if up else 2)), up, (48, INNER), (48,)]
    return functools.partial(fusewise.gated_linear, fp8=True, **options), steps, shapes


def _linear_act(**options):
    def steps(linear, x, weight, bias):
        return fusewise.bias_act(linear(x, weight), bias, **options)

    shapes = [(*TOKENS, HIDDEN), (INNER, HIDDEN), (INNER,)]
    return functools.partial(fusewise.linear_act, fp8=True, **options), steps, shapes


PRODUCTS = {
    "linear": (fusewise.fp8_linear, lambda linear, *t: linear(*t), [(50, 64), (32, 64), (32,)]),
    "gated_mlp": _gated_mlp(),
    "gated_mlp, packed": _gated_mlp(packed=True, act="gelu_tanh", swap=True),
    "gated_mlp, interleaved": _gated_mlp(packed=True, interleaved=True, offset=1.0),
    "gated_linear": _gated_linear(),
    "gated_linear, packed": _gated_linear(up=None, act="gelu"),
    "gated_linear, broadcast": _gated_linear(up=(INNER,)),
    "linear_act": _linear_act(act="gelu"),
    "linear_act, swish": _linear_act(act="swish", beta=1.5),
}
each_product = pytest.mark.parametrize("name", PRODUCTS)


@each_dtype
@each_product
def test_product(device, dtype, name):
    function, steps, shapes = PRODUCTS[name]
    inputs = leaves(device, *shapes, dtype=dtype)
    found, _ = outcome(function, inputs)
    in_steps, _ = outcome(functools.partial(steps, fusewise.fp8_linear), inputs)
    exact, _ = outcome(functools.partial(steps, F.linear), widened(inputs))
    assert same_bits(found[0], in_steps[0])
    for a, b, expected in zip(found, in_steps, exact, strict=True):
        assert a.dtype is dtype
        assert error(a, expected) < max(1.2 * error(b, expected), ONE_PRODUCT)


@each_product
def test_only_some_gradients(device, name):
    function, _, shapes = PRODUCTS[name]
    inputs = leaves(device, *shapes)
    expected = iter(outcome(function, inputs)[0][1:])
    for trained in (t for t in inputs if t is not None):
        others = [t if t is None or t is trained else t.detach() for t in inputs]
        assert same_bits(outcome(function, others)[0][1], next(expected))


@each_product
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_reaches_the_results(device, name, value):
    function, _, shapes = PRODUCTS[name]
    inputs = leaves(device, *shapes, dtype=F16)
    trained = [t for t in inputs if t is not None]
    grad = torch.ones_like(y := function(*inputs))
    grad.view(-1)[5] = value
    assert not any(g.isfinite().all() for g in torch.autograd.grad(y, trained, grad))
    for operand in (t for t in trained if t.ndim > 1):
        spoilt = operand.detach().clone()
        spoilt.view(-1)[5] = value
        assert not function(*(spoilt if t is operand else t for t in inputs)).isfinite().all()


@each_product
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(device, name, reentrant):
    function, _, shapes = PRODUCTS[name]
    inputs = leaves(device, *shapes)
    expected, grad = outcome(function, inputs)
    checkpoint(function, *inputs, use_reentrant=reentrant).backward(grad)
    assert all(map(same_bits, (t.grad for t in inputs if t is not None), expected[1:]))


@each_product
def test_inference(device, name):
    function, _, shapes = PRODUCTS[name]
    inputs = leaves(device, *shapes)
    expected = function(*inputs)
    with torch.inference_mode():
        assert same_bits(function(*inputs), expected)
    on_meta = function(*(t if t is None else t.to("meta") for t in inputs))
    assert (on_meta.shape, on_meta.dtype) == (expected.shape, expected.dtype)


@pytest.mark.parametrize("name", ["linear", "gated_mlp", "gated_linear", "linear_act"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("how", ["aot_eager", pytest.param("inductor", marks=pytest.mark.compiles)])
def test_compile(device, name, dynamic, how):
    function, _, shapes = PRODUCTS[name]
    torch.compiler.reset()
    compiled = torch.compile(lambda *t: function(*t), backend=how, fullgraph=True, dynamic=dynamic)
    inputs = leaves(device, *shapes)
    for a, b in zip(outcome(compiled, inputs)[0], outcome(function, inputs)[0], strict=True):
        assert error(a, b) < ROUNDING


def test_flops_are_counted(device):
    x, weight = leaves(device, (32, 64), (48, 64))
    with FlopCounterMode(display=False) as counter:
        fusewise.fp8_linear(x, weight).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 32 * 64 * 48


@each_product
def test_transforms_get_plain_ops(device, name):
    function, steps, shapes = PRODUCTS[name]
    inputs = leaves(device, *shapes)
    expected, grad = outcome(function, inputs)
    y, backward = torch.func.vjp(lambda x: function(x, *inputs[1:]), inputs[0])
    assert error(y, expected[0]) < ONE_PRODUCT / 2
    exact, _ = outcome(functools.partial(steps, F.linear), widened(inputs))
    assert error(backward(grad)[0], exact[1]) < 2 * ONE_PRODUCT


def test_export_and_tracing():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return fusewise.fp8_linear(x, self.weight, self.bias)

    layer, (x,) = Layer(32, 16, dtype=BF16), leaves("cpu", (5, 32))
    program = torch.export.export(layer, (x,)).run_decompositions()
    assert "fusewise._" not in str(program.graph)
    assert error(program.module()(x), layer(x)) < ROUNDING
    assert same_bits(torch.fx.symbolic_trace(layer)(x), layer(x))


def test_double_backward(device):
    x, weight = leaves(device, (20, 32), (16, 32))

    def penalty():
        y = fusewise.fp8_linear(x, weight)
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum()

    with pytest.raises(RuntimeError, match=r"no second derivative.*unfused"):
        penalty()
    with fusewise.unfused():
        (found,) = torch.autograd.grad(penalty(), weight)
    assert error(found, (40 * weight.double().sum(0)).expand_as(weight)) < ONE_PRODUCT


@pytest.mark.parametrize(("name", "expected"), [("linear", 0), ("gated_mlp", 2), ("linear_act", 1)])
def test_it_keeps_16_bits_only_of_what_a_gate_reads(device, name, expected):
    function, _, shapes = PRODUCTS[name]
    inputs, saved = leaves(device, *shapes), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda t: t):
        function(*inputs)
    others = [t for t in saved if not any(t is parameter for parameter in inputs[1:])]
    assert sum(t.dtype is BF16 for t in others) == expected
    assert sum(t.dtype is E4M3 for t in others) == 1


def test_a_gated_mlp_makes_each_operand_once(device):
    function, _, shapes = PRODUCTS["gated_mlp"]
    with FusedCalls() as calls:
        outcome(function, leaves(device, *shapes))
    # Of x, the three weights and the gradient; and of all those and the gate's two results.
    assert calls == {
        "_fp8_product": 5,
        "act_quant": 5,
        "_fp8_transposed": 6,
        "_fp8_gate": 1,
        "_fp8_gate_backward": 1,
    }


@pytest.mark.parametrize(
    ("shapes", "dtypes", "message"),
    [
        ([(4, 24), (16, 24)], [BF16] * 2, r"weight is \[16, 24\], but must be .* multiples of 16"),
        ([(4, 16), (8, 16)], [BF16] * 2, "multiples of 16"),
        ([(4, 0), (16, 0)], [BF16] * 2, "positive multiples"),
        ([(4, 16), (16, 32)], [BF16] * 2, r"weight is \[16, 32\], but must be \[outputs, 16\]"),
        ([(4, 16), (16, 16), (8,)], [BF16] * 3, "bias is"),
        ([(), (16, 16)], [BF16] * 2, "x is 0-d"),
        ([(4, 16), (16, 16)], [F32] * 2, "x is torch.float32, but must be bfloat16 or float16"),
        ([(4, 16), (16, 16)], [BF16, F16], "weight is torch.float16"),
        ([(4, 16), (16, 16)], [BF16, E4M3], "weight is torch.float8_e4m3fn"),
    ],
)
def test_errors(device, shapes, dtypes, message):
    inputs = [torch.zeros(s, dtype=d, device=device) for s, d in zip(shapes, dtypes, strict=True)]
    with pytest.raises(RuntimeError, match=f"fusewise.fp8_linear: .*{message}"):
        fusewise.fp8_linear(*inputs)


@pytest.mark.parametrize("name", ["gated_mlp", "gated_linear", "linear_act"])
def test_errors_of_the_keyword(device, name):
    function, _, shapes = PRODUCTS[name]
    odd = [shape and tuple(size - 8 * (size == INNER) for size in shape) for shape in shapes]
    with pytest.raises(RuntimeError, match=f"fusewise.{name}: .*multiples of 16"):
        function(*leaves(device, *odd))
    with pytest.raises(TypeError, match="fp8 is 'yes'"):
        function(*leaves(device, *shapes), fp8="yes")


@pytest.mark.cuda
def test_an_older_card(monkeypatch):
    monkeypatch.setattr(internals, "has_fp8", lambda _: False)
    with pytest.raises(RuntimeError, match="must be on sm_89 or newer"):
        fusewise.fp8_linear(*leaves("cuda", (4, 16), (16, 16)))
