"""gated_mlp against float64, with its gate inside the matrix products and beside them."""

import copy
import functools
from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusewise
from support.bounds import assert_same_bits
from support.epilogue_checks import (
    each_narrow_dtype,
    epilogues_run,
    forced,
    needs_epilogue,
)
from support.model_checks import FusedCalls, assert_close, count_saved, randn, results_and_gradients

TOKENS, HIDDEN, INNER = 150, 72, 200  # A tile and a little more, each way.
GATES = {
    "swiglu": (False, {}),
    "swapped": (False, {"act": "gelu_tanh", "swap": True}),
    "rounded": (False, {"act": "gelu", "offset": 0.5, "round_steps": True}),
    "packed": (True, {"act": "relu2", "limit": 1.5, "limit_after": True}),
    "packed, swapped": (True, {"act": "sigmoid", "swap": True}),
    "gpt-oss": (
        True,
        {"offset": 1.0, "limit": 1.0, "interleaved": True, "act": "swish", "beta": 1.702},
    ),
    "interleaved, swapped": (True, {"interleaved": True, "swap": True}),
}


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.cuda),
        pytest.param("epilogue", marks=[pytest.mark.cuda, needs_epilogue]),
    ]
)
def device(request):
    """The GPU comes once for each route."""
    with forced(request.param == "epilogue"):
        yield "cpu" if request.param == "cpu" else "cuda"


def definition(x, gate_weight, up_weight, down_weight, **options):
    up = None if up_weight is None else F.linear(x, up_weight)
    product = fusewise.reference.gated_act(F.linear(x, gate_weight), up, **options)
    return F.linear(product, down_weight)


def make(
    device, dtype=torch.bfloat16, packed=False, rows=(TOKENS,), sizes=(HIDDEN, INNER), wanted=0b1111
):
    """The projections of these are exact in every dtype, so all routes gate the same numbers."""
    hidden, inner = sizes
    projection = (inner * (1 + packed), hidden)
    shapes = [(*rows, hidden), projection, None if packed else projection, (hidden, inner)]
    scales = [1, 1 / 8, 1 / 8, 1 / 8]
    return [
        shape
        and (randn(*shape, seed=i).round().clamp(-1, 1) * scale)
        .to(device, dtype)
        .requires_grad_(bool(wanted >> i & 1))
        for i, (shape, scale) in enumerate(zip(shapes, scales, strict=True))
    ]


def run(function, inputs, **options):
    y = function(*inputs, **options)
    leaves = [t for t in inputs if t is not None and t.requires_grad]
    grad = randn(*y.shape, seed=9).round().clamp(-1, 1).to(y)
    return [y, *(torch.autograd.grad(y, leaves, grad) if y.requires_grad else ())]


def assert_like_float64(inputs, function=fusewise.gated_mlp, dtype=None, **options):
    dtype = dtype or inputs[0].dtype
    wide = [t if t is None else t.detach().double().requires_grad_(t.requires_grad) for t in inputs]
    found = run(function, inputs, **options)
    assert found[0].dtype == dtype
    assert_close([t.double() for t in found], run(definition, wide, **options), precision=dtype)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("gate", GATES)
def test_values_and_gradients(device, gate, dtype, training):
    packed, options = GATES[gate]
    assert_like_float64(make(device, dtype, packed, wanted=0b1111 * training), **options)


@pytest.mark.cuda
@needs_epilogue
@each_narrow_dtype
@pytest.mark.parametrize(
    ("packed", "options"),
    [
        *GATES.values(),
        *[
            (False, {"act": act, "round_steps": rounds})
            for act in get_args(fusewise.Act)
            for rounds in (False, True)
        ],
    ],
    ids=str,
)
def test_the_routes_give_the_same_bits(packed, options, dtype):
    """With an identity after the gate, no sum stands between the two kernels and the test."""
    x, gate_weight, up_weight, _ = make("cuda", dtype, packed)
    inputs = [x.detach(), gate_weight, up_weight, torch.eye(INNER).to(x).requires_grad_()]
    found = []
    for in_epilogue in (True, False):
        with forced(in_epilogue):
            found.append(run(fusewise.gated_mlp, inputs, **options))
            with torch.no_grad():
                found[-1].append(fusewise.gated_mlp(*inputs, **options))
    for a, b in zip(*found, strict=True):
        assert_close(a, b)
    assert_same_bits(found[0][0], found[1][0])
    assert_same_bits(found[0][-1], found[1][-1])


@pytest.mark.cuda
@needs_epilogue
@each_narrow_dtype
@pytest.mark.parametrize("act", get_args(fusewise.Act))
def test_every_16_bit_value_through_the_backward_epilogue(act, dtype):
    gate = torch.arange(-(2**15), 2**15).to("cuda", torch.int16).view(dtype).view(-1, 256)
    up, grad = (randn(*gate.shape, seed=seed).to(gate) for seed in (1, 2))
    found = []
    for in_epilogue in (True, False):
        with forced(in_epilogue):
            identity = torch.eye(256).to(gate)
            backward = torch.ops.fusewise._gated_linear_backward
            found.append(backward(grad, identity, gate, up, True, act=act))
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)


@pytest.mark.cuda
@needs_epilogue
@pytest.mark.parametrize("gate", GATES)
def test_forcing_reaches_each_route(gate):
    packed, options = GATES[gate]
    step = functools.partial(run, fusewise.gated_mlp, make("cuda", packed=packed), **options)
    with forced(True):
        assert epilogues_run(step) == 2
    with forced(False):
        assert epilogues_run(step) == 0


@pytest.mark.cuda
@needs_epilogue
@pytest.mark.parametrize(("tokens", "count"), [(1, 0), (8192, 2)])
def test_the_rule_chooses_by_size(tokens, count):
    mlp = fusewise.nn.GatedMLP(1024, 3072, device="cuda", dtype=torch.bfloat16)
    x = randn(tokens, 1024, device="cuda", dtype=torch.bfloat16, grad=True)
    assert epilogues_run(lambda: results_and_gradients(mlp, x)) == count


@pytest.mark.parametrize("sizes", [(8, 8), (64, 192), (136, 584), (72, 204), (70, 200)], ids=str)
@pytest.mark.parametrize("rows", [(), (1,), (0,), (2, 0), (128,), (257,), (3, 5, 47)], ids=str)
def test_ragged_sizes(device, rows, sizes):
    assert_like_float64(make(device, rows=rows, sizes=sizes))
    assert_like_float64(make(device, packed=True, rows=rows, sizes=sizes, wanted=0))


@pytest.mark.cuda
@needs_epilogue
def test_more_tiles_than_the_gpu_takes_at_once():
    with forced(True):
        assert_like_float64(make("cuda", rows=(5001,), sizes=(72, 2696)))


def _shifted(t):
    return F.pad(t, (1, 7))[:, 1:-7]


@pytest.mark.parametrize("which", range(4))
@pytest.mark.parametrize(
    "layout",
    [
        lambda t: t.T.contiguous().T,
        lambda t: F.pad(t, (8, 8))[:, 8:-8],
        lambda t: F.pad(t, (0, 3))[:, :-3],
        _shifted,
        lambda t: t[:1].expand_as(t),
        lambda t: torch._neg_view(t),
    ],
    ids=["transposed", "padded", "odd stride", "shifted", "expanded", "negated"],
)
def test_layouts(device, layout, which):
    inputs = make(device)
    inputs[which] = layout(inputs[which].detach()).requires_grad_()
    assert_like_float64(inputs)


@pytest.mark.parametrize("wanted", range(16))
def test_any_input_may_be_frozen(device, wanted):
    assert_like_float64(make(device, wanted=wanted))


def test_the_gradient_of_a_sum(device):
    inputs = make(device)
    functions = fusewise.gated_mlp, definition
    assert_close(*(torch.autograd.grad(f(*inputs).sum(), inputs) for f in functions))


@pytest.mark.parametrize("packed", [False, True])
def test_keeps_two_tensors(device, packed):
    assert count_saved(fusewise.gated_mlp, *make(device, packed=packed), size=TOKENS * INNER) == 2


@pytest.mark.cuda
@needs_epilogue
def test_memory_in_inference_is_the_product_alone():
    inputs = make("cuda", rows=(4096,), sizes=(64, 2048), wanted=0)
    with forced(True):
        fusewise.gated_mlp(*inputs)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        fusewise.gated_mlp(*inputs)
    assert torch.cuda.max_memory_allocated() - before < 1.5 * (4096 * 2048 * 2)


def test_backward_twice_and_changes_in_place(device):
    inputs = make(device)
    y = fusewise.gated_mlp(*inputs).mul_(2)
    first = torch.autograd.grad(y.sum(), inputs, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(y.sum(), inputs, retain_graph=True)))
    inputs[3].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_out_dtype_is_the_gates(device):
    *inputs, down = make(device)
    inputs.append(down.detach().float().requires_grad_())
    assert_close(
        run(fusewise.gated_mlp, inputs, out_dtype=torch.float32),
        run(definition, inputs, out_dtype=torch.float32),
        precision=torch.bfloat16,
    )


@each_narrow_dtype
def test_autocast_follows_linear(device, dtype):
    function = torch.autocast(device, dtype)(fusewise.gated_mlp)
    assert_like_float64(make(device, torch.float32), function, dtype)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    def gradients(function):
        inputs = make(device)
        function(*inputs).float().square().sum().backward()
        return [t.grad for t in inputs]

    again = functools.partial(checkpoint, fusewise.gated_mlp, use_reentrant=reentrant)
    assert all(map(torch.equal, gradients(fusewise.gated_mlp), gradients(again)))


@pytest.mark.parametrize("gate", GATES)
def test_checkpointing_with_a_mode_in_forward_only(device, gate):
    packed, options = GATES[gate]

    def counted(*inputs, **options):
        with FlopCounterMode(display=False):
            return checkpoint(fusewise.gated_mlp, *inputs, use_reentrant=False, **options)

    assert_like_float64(make(device, packed=packed), counted, **options)


def test_a_tangent_of_the_incoming_gradient(device):
    inputs = make(device)
    y = fusewise.gated_mlp(*inputs)
    tangent = randn(*y.shape, seed=9).round().clamp(-1, 1).to(y)
    (expected,) = torch.autograd.grad(y, inputs[0], tangent, retain_graph=True)
    with forward_ad.dual_level():
        (found,) = torch.autograd.grad(y, inputs[0], forward_ad.make_dual(y.detach(), tangent))
        assert_close(forward_ad.unpack_dual(found).tangent, expected)


def test_a_weight_that_backward_does_not_need_may_change(device):
    def stepped(*inputs):
        y = fusewise.gated_mlp(*inputs)
        inputs[1].detach().zero_()
        return y

    found, expected = (run(f, make(device, wanted=0b1110)) for f in (stepped, fusewise.gated_mlp))
    assert all(map(torch.equal, found, expected))


def test_a_gradient_penalty(device):
    def penalty(function, x, *weights):
        (grad,) = torch.autograd.grad(function(x, *weights).sum(), x, create_graph=True)
        return grad.square()

    inputs = make(device)
    functions = fusewise.gated_mlp, definition
    assert_close(*(run(functools.partial(penalty, f), inputs) for f in functions))


@pytest.mark.parametrize("packed", [False, True])
def test_first_and_second_derivatives(packed):
    inputs = make("cpu", torch.float64, packed, rows=(2,), sizes=(4, 6))
    assert gradcheck(fusewise.gated_mlp, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(fusewise.gated_mlp, inputs, fast_mode=True)


def test_vmap(device):
    x, *weights = make(device, rows=(3, 50))
    mapped = torch.vmap(fusewise.gated_mlp, (0, None, None, None))
    assert_like_float64([x, *weights], mapped)


def test_a_dispatch_mode_sees_the_gate(device):
    with FusedCalls() as calls:
        run(fusewise.gated_mlp, make(device))
    assert calls == {"gated_act": 2, "_gated_act_backward": 1}


def test_unfused_runs_no_kernel(device):
    with fusewise.unfused():
        assert_like_float64(make(device))
        y = fusewise.gated_mlp(*make(device))
    with FusedCalls() as calls:
        y.sum().backward()
    assert not calls


@pytest.mark.parametrize(
    ("compiler", "gate", "wanted", "dynamic"),
    [
        *[("aot_eager", gate, 0b1111, False) for gate in ("rounded", "packed", "gpt-oss")],
        *[("aot_eager", "swiglu", wanted, True) for wanted in (0, 0b0001, 0b0100, 0b1000, 0b1111)],
        pytest.param("inductor", "swapped", 0b1111, False, marks=pytest.mark.compiles),
    ],
)
def test_compiled(device, compiler, gate, wanted, dynamic, monkeypatch):
    # So that the ops, which otherwise serve a GPU alone, are traced and run on the CPU too.
    monkeypatch.setattr("fusewise._products.gated_mlp.may_have_epilogue", lambda x: True)
    torch.compiler.reset()
    packed, options = GATES[gate]
    function = functools.partial(fusewise.gated_mlp, **options)
    compiled = torch.compile(function, backend=compiler, fullgraph=True, dynamic=dynamic)
    inputs = make(device, packed=packed, rows=(3, 50), wanted=wanted)
    assert_close(run(compiled, inputs), run(function, inputs))
    if wanted & 0b0111:
        assert count_saved(compiled, *inputs, size=TOKENS * INNER) == 2


@pytest.mark.cuda
@needs_epilogue
@pytest.mark.compiles
def test_compiled_under_autocast_it_runs_the_epilogue():
    torch.compiler.reset()
    function = torch.autocast("cuda", torch.bfloat16)(torch.compile(fusewise.gated_mlp))
    inputs = make("cuda", torch.float32)
    with forced(True):
        assert_like_float64(inputs, function, torch.bfloat16)
        assert epilogues_run(lambda: run(function, inputs)) == 2


def test_an_exported_program_holds_public_ops(device):
    mlp = fusewise.nn.GatedMLP(HIDDEN, INNER, device=device, dtype=torch.bfloat16)
    x = make(device)[0].detach()
    program = torch.export.export(mlp, (x,))
    ours = {str(node.target) for node in program.graph.nodes if "fusewise" in str(node.target)}
    assert ours == {"fusewise.gated_act.default"}
    assert_close(program.module()(x), mlp(x))


@pytest.mark.cuda
@pytest.mark.parametrize("in_epilogue", [False, pytest.param(True, marks=needs_epilogue)])
def test_graph_replay(in_epilogue):
    mlp = fusewise.nn.GatedMLP(HIDDEN, INNER, device="cuda", dtype=torch.bfloat16)
    x = make("cuda")[0]
    with forced(in_epilogue):
        example = torch.zeros_like(x, requires_grad=True)
        graphed = torch.cuda.make_graphed_callables(copy.deepcopy(mlp), (example,))
        found, expected = results_and_gradients(graphed, x), results_and_gradients(mlp, x)
    assert all(map(torch.equal, found, expected))


@pytest.mark.huge
@pytest.mark.parametrize("in_epilogue", [False, pytest.param(True, marks=needs_epilogue)])
def test_more_than_2_to_the_31_elements(in_epilogue):
    period, inner = 7, 4096
    short, *weights = make("cuda", rows=(period,), sizes=(64, inner))
    times = (2**31 + 2**24) // (period * inner)
    expected = run(fusewise.gated_mlp, [short, *weights])
    # Only the last rows get a gradient, so a sum that misses them is zero.
    grad = short.new_zeros(times * period, 64)
    grad[-period:] = randn(period, 64, seed=9).round().clamp(-1, 1)
    long = short.detach().repeat(times, 1).requires_grad_()
    with forced(in_epilogue):
        y = fusewise.gated_mlp(long, *weights)
        of_x, *of_weights = torch.autograd.grad(y, [long, *weights], grad)
    assert_close(y, expected[0].repeat(times, 1))
    assert_close([of_x[-period:], *of_weights], expected[1:])
    assert not of_x[:-period].any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": 1.0}, TypeError, "x is a float, but must be a tensor"),
        ({"x": torch.ones(())}, RuntimeError, "x is 0-d"),
        ({"gate_weight": torch.ones(6, 5)}, RuntimeError, r"gate_weight is \[6, 5\], but must be"),
        ({"up_weight": torch.ones(1, 4)}, RuntimeError, r"up_weight is \[1, 4\], but must be \[6"),
        ({"up_weight": None}, RuntimeError, r"down_weight is \[4, 6\], but must be \[outputs, 3\]"),
        (
            {"gate_weight": torch.ones(5, 4), "up_weight": None},
            RuntimeError,
            "gate_weight is .* an even number of rows",
        ),
        ({"up_weight": torch.ones(6, 4).half()}, RuntimeError, "up_weight is torch.float16"),
        ({"down_weight": torch.ones(4, 6).half()}, RuntimeError, "down_weight is torch.float16"),
        ({"dim": 0}, TypeError, "dim is no gate option"),
    ],
)
def test_errors(change, error, message):
    inputs = make("cpu", torch.float32, sizes=(4, 6))
    names = "x", "gate_weight", "up_weight", "down_weight"
    with pytest.raises(error, match=f"fusewise.gated_mlp: {message}"):
        fusewise.gated_mlp(**dict(zip(names, inputs, strict=True)) | change)


@pytest.mark.parametrize(
    "options", [{"act": "nope"}, {"limit": -1.0}, {"beta": 2.0}, {"interleaved": True}], ids=str
)
def test_the_gate_checks_its_options(device, options):
    with pytest.raises(RuntimeError, match=next(iter(options))):
        fusewise.gated_mlp(*make(device), **options)
