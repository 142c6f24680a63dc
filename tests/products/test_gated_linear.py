"""gated_linear against its definition, and what it keeps for backward."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import fusewise
from support.model_checks import FusedCalls, assert_close, count_saved, randn, results_and_gradients

TOKENS, HIDDEN, INNER = 15, 8, 22
GATES = {
    "swiglu": (False, {}),
    "geglu": (False, {"act": "gelu_tanh", "swap": True}),
    "packed": (True, {"act": "relu2", "limit": 1.5, "limit_after": True}),
    "gpt-oss": (
        True,
        {"offset": 1.0, "limit": 1.0, "interleaved": True, "act": "swish", "beta": 1.702},
    ),
}


def definition(x, up, weight, bias=None, **options):
    return F.linear(fusewise.reference.gated_act(x, up, **options), weight, bias)


def make(device="cpu", dtype=torch.float32, packed=False, rows=(3, 5), wanted=0b1111):
    shapes = [
        (*rows, INNER * (1 + packed)),
        None if packed else (*rows, INNER),
        (HIDDEN, INNER),
        (HIDDEN,),
    ]
    return [
        None
        if shape is None
        else randn(*shape, seed=i, device=device, dtype=dtype, grad=bool(wanted >> i & 1))
        for i, shape in enumerate(shapes)
    ]


def backward(y, inputs):
    leaves = [t for t in inputs if t is not None and t.requires_grad]
    return [
        y,
        *torch.autograd.grad(y, leaves, randn(*y.shape, seed=9, device=y.device, dtype=y.dtype)),
    ]


def assert_like_definition(inputs, function=fusewise.gated_linear, **options):
    assert_close(
        backward(function(*inputs, **options), inputs),
        backward(definition(*inputs, **options), inputs),
    )


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str
)
@pytest.mark.parametrize("gate", GATES)
def test_values_and_gradients(device, gate, dtype):
    packed, options = GATES[gate]
    assert_like_definition(make(device, dtype, packed), **options)


@pytest.mark.parametrize("wanted", range(1, 16))
def test_any_input_may_be_frozen(device, wanted):
    inputs = make(device, wanted=wanted)
    assert_like_definition(inputs)
    assert count_saved(fusewise.gated_linear, *inputs, size=TOKENS * INNER) <= 2


@pytest.mark.parametrize("rows", [(), (1,), (0,), (2, 0), (2, 3, 4)], ids=str)
def test_any_number_of_rows(device, rows):
    assert_like_definition(make(device, rows=rows))


def test_unusual_shapes(device):
    x, up, weight, bias = make(device)
    assert_like_definition([x, up[:1, :, :1], weight, None])
    assert_like_definition([x.transpose(0, 1), up.transpose(0, 1), weight.T.contiguous().T, bias])
    assert_like_definition([x, up, weight[0], None])
    assert_like_definition([x[:2], None, weight, bias], dim=0)
    assert_like_definition([x, x, weight, bias])


def test_out_dtype_is_the_gates(device):
    x, up, weight, bias = make(device)
    assert_like_definition([x.bfloat16(), up.bfloat16(), weight, bias], out_dtype=torch.float32)


@pytest.mark.parametrize("packed", [False, True])
def test_keeps_two_tensors_where_eager_keeps_four(device, packed):
    def eager(x, up, weight, bias):
        a, b = x.chunk(2, -1) if up is None else (x, up)
        return F.linear(F.silu(a) * b, weight, bias)

    inputs = make(device, packed=packed)
    assert count_saved(eager, *inputs, size=TOKENS * INNER) == 4
    assert count_saved(fusewise.gated_linear, *inputs, size=TOKENS * INNER) == 2


def test_nothing_saved_is_overwritten(device):
    x, _, weight, _ = make(device)
    e = x.exp()
    before, version = e.detach().clone(), e._version
    y = fusewise.gated_linear(e, e, weight)
    grad = torch.ones_like(y)
    first = torch.autograd.grad(y, (x, weight), grad, retain_graph=True)
    second = torch.autograd.grad(y, (x, weight), grad, retain_graph=True)
    assert all(map(torch.equal, first, second))
    assert torch.equal(e, before) and e._version == version and (grad == 1).all()
    assert_close(first, torch.autograd.grad(definition(e, e, weight), (x, weight), grad))


def test_a_changed_input_is_noticed(device):
    x, up, weight, _ = make(device)
    gate = x.clone()
    y = fusewise.gated_linear(gate, up, weight)
    gate.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_the_result_may_be_changed_in_place(device):
    inputs = make(device)
    assert_close(
        backward(fusewise.gated_linear(*inputs).mul_(2), inputs),
        backward(definition(*inputs) * 2, inputs),
    )


@pytest.mark.parametrize("narrow_gate", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_follows_linear(device, dtype, narrow_gate):
    inputs = make(device)
    x, up, weight, bias = inputs
    found = []
    for function in (fusewise.gated_linear, definition):
        with torch.autocast(device, dtype):
            y = function(*([x.to(dtype), up.to(dtype)] if narrow_gate else [x, up]), weight, bias)
        assert y.dtype == dtype
        found.append(backward(y, inputs))
    assert_close(*found, precision=dtype)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(device, reentrant):
    def gradients(call):
        mlp.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            y = call(randn(TOKENS, HIDDEN, device=device, grad=True))
        y.float().square().sum().backward()
        return [p.grad for p in mlp.parameters()]

    mlp = make_mlp(device)
    assert all(
        map(
            torch.equal,
            gradients(mlp),
            gradients(functools.partial(checkpoint, mlp, use_reentrant=reentrant)),
        )
    )


@pytest.mark.parametrize("gate", ["swiglu", "gpt-oss"])
def test_first_and_second_derivatives(gate):
    packed, options = GATES[gate]
    function = functools.partial(fusewise.gated_linear, **options)
    inputs = make(dtype=torch.float64, packed=packed, rows=(2,))
    assert gradcheck(
        function, inputs, fast_mode=True, check_forward_ad=True, check_batched_grad=True
    )
    assert gradgradcheck(function, inputs, fast_mode=True, check_fwd_over_rev=True)


def test_a_dual_gradient_through_backward():
    inputs = make()
    tangents = []
    for function in (fusewise.gated_linear, definition):
        y = function(*inputs)
        with forward_ad.dual_level():
            grad = forward_ad.make_dual(randn(*y.shape), randn(*y.shape, seed=1))
            tangents.append(
                [forward_ad.unpack_dual(g).tangent for g in torch.autograd.grad(y, inputs, grad)]
            )
    assert_close(*tangents)


def test_torch_func(device):
    def transformed(function):
        def loss(x, up, weight):
            return function(x, up, weight, bias).square().sum()

        per_sample = torch.vmap(torch.func.grad(loss, (0, 1, 2)), (0, 0, None))
        return [
            per_sample(x, up, weight),
            torch.vmap(function, (0, 0, None))(x, up, weight),
            torch.func.jvp(function, (x, up, weight), (up, x, weight)),
            torch.func.hessian(loss)(x[0, 0], up[0, 0], weight),
        ]

    x, up, weight, bias = make(device)
    assert_close(transformed(fusewise.gated_linear), transformed(definition))


def test_unfused_runs_no_kernel(device):
    inputs = make(device)
    with fusewise.unfused():
        y = fusewise.gated_linear(*inputs)
    with FusedCalls() as calls:
        found = backward(y, inputs)
    assert not calls
    assert all(map(torch.equal, found, backward(definition(*inputs), inputs)))


def test_backward_ignores_a_later_switch(device):
    inputs = make(device)
    y = fusewise.gated_linear(*inputs)
    with fusewise.unfused():
        assert_close(backward(y, inputs), backward(definition(*inputs), inputs))


def make_mlp(device, **options):
    torch.manual_seed(0)
    return fusewise.nn.GatedMLP(HIDDEN, INNER, bias=True, **options).to(device)


@pytest.mark.parametrize(
    ("compiler", "case"),
    [
        *[
            ("aot_eager_decomp_partition", case)
            for case in ("plain", "packed", "frozen", "autocast", "dynamic")
        ],
        pytest.param("inductor", "plain", marks=pytest.mark.compiles),
    ],
)
def test_compiled_it_still_keeps_two(device, compiler, case):
    torch.compiler.reset()
    mlp = make_mlp(device, packed=case == "packed")
    mlp.down_proj.requires_grad_(case != "frozen")
    compiled = torch.compile(mlp, backend=compiler, fullgraph=True, dynamic=case == "dynamic")
    x = randn(TOKENS, HIDDEN, device=device, grad=True)
    autocast = torch.autocast(device, torch.bfloat16, enabled=case == "autocast")
    precision = torch.bfloat16 if case == "autocast" else None
    found = results_and_gradients(mlp, x, call=autocast(compiled.__call__))
    assert_close(found, results_and_gradients(mlp, x, call=autocast(mlp.__call__)), precision)
    assert count_saved(autocast(compiled.__call__), x, size=TOKENS * INNER) == 2


def test_compiled_inside_a_checkpoint():
    torch.compiler.reset()
    mlp, x = make_mlp("cpu"), randn(TOKENS, HIDDEN, grad=True)
    compiled = torch.compile(
        lambda x: checkpoint(mlp, x, use_reentrant=False), backend="aot_eager", fullgraph=True
    )
    assert_close(results_and_gradients(mlp, x, call=compiled), results_and_gradients(mlp, x))


def test_compiled_autograd():
    torch.compiler.reset()
    inputs = make()
    y = fusewise.gated_linear(*inputs)
    with torch._dynamo.compiled_autograd._enable(
        torch.compile(backend="aot_eager", fullgraph=True)
    ):
        found = backward(y, inputs)
    assert_close(found, backward(definition(*inputs), inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    mlp, x = make_mlp("cpu"), randn(TOKENS, HIDDEN)
    program = torch.export.export(mlp, (x,), strict=strict)
    assert torch.ops.fusewise.gated_act.default in [node.target for node in program.graph.nodes]
    assert_close(program.module()(x), mlp(x))


@pytest.mark.cuda
def test_graph_replay():
    mlp, x = make_mlp("cuda"), randn(TOKENS, HIDDEN, device="cuda", grad=True)
    graphed = torch.cuda.make_graphed_callables(
        copy.deepcopy(mlp), (torch.zeros_like(x, requires_grad=True),)
    )
    assert_close(results_and_gradients(graphed, x), results_and_gradients(mlp, x))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"weight": torch.ones(8, 5)},
            RuntimeError,
            r"weight is \[8, 5\], but must be \[outputs, 22\]",
        ),
        (
            {"weight": torch.ones(8, 22).double()},
            RuntimeError,
            "weight is torch.float64, but must be torch.float32",
        ),
        ({"weight": None}, TypeError, "weight is a NoneType, but must be a tensor"),
        ({"x": 1.0}, TypeError, "x is a float, but must be a tensor"),
        ({"bias": torch.ones(3)}, RuntimeError, r"bias is \[3\], but must be \[8\]"),
        ({"out": torch.ones(3)}, TypeError, "out is no gate option; the options are act, beta"),
    ],
)
def test_errors(change, error, message, grad):
    arguments = dict(zip(("x", "up", "weight", "bias"), make(), strict=True)) | change
    with (
        torch.set_grad_enabled(grad),
        pytest.raises(error, match=f"fusewise.gated_linear: {message}"),
    ):
        fusewise.gated_linear(**arguments)


@pytest.mark.cuda
def test_a_weight_on_another_device():
    x, up, weight, _ = make("cuda")
    with pytest.raises(RuntimeError, match="weight is on cpu, but must be on cuda:0 like x"):
        fusewise.gated_linear(x, up, weight.cpu())
