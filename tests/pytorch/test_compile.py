"""torch.compile and compiled autograd. A graph holds a whole family, since each costs seconds."""

import pytest
import torch
import torch._inductor.config
from harness import (
    F64,
    INFERENCE_ONLY,
    assert_close,
    assert_same,
    each_family,
    flat,
    gradients,
    like,
    naming,
    on_tensors,
    outcome,
    outs_for,
    together,
)
from torch._dynamo.testing import AotEagerAndRecordGraphs, CompileCounterWithBackend

import fusewise
from support.op_table import (
    CASES,
    DIFFERENTIABLE,
    ONE_PER_OP,
    WITH_OUT,
    as_tuple,
    each,
    float_tensors,
    has_rows,
)

# No other dimension has these sizes, or Dynamo would take the two to be always equal.
BATCHES = [(6, "default"), (7, "fail_on_recompile")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    """No graph comes from an earlier test, or from an earlier build's cache."""
    torch.compiler.reset()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
    torch.compiler.reset()


def make_all(cases, device, dtype=F64, batch=3, grad=True):
    return [
        case.make(device, dtype, (batch, 5, 24), grad=grad and case.differentiable)
        for case in cases
    ]


def assert_trains_like_eager(compiled, cases, inputs):
    results = compiled(inputs)
    incoming = flat(like([r for r in group if r.requires_grad]) for group in results)
    found = iter(gradients(flat(results), flat(inputs), incoming))
    for case, given, actual in zip(cases, inputs, results, strict=True):
        with naming(case.id):
            own = [next(found) for x in float_tensors(given) if x.requires_grad]
            assert_close((*actual, *own), outcome(case.eager, given))


def fused_ops(graph):
    targets = [node.target for node in graph.graph.nodes]
    return [op._opname for op in targets if getattr(op, "namespace", None) == "fusewise"]


@pytest.mark.compiles
@each_family(CASES)
def test_inductor_trains_every_batch_size_with_one_graph(cases, device):
    compiled = torch.compile(together(cases), fullgraph=True, dynamic=True)
    for batch, stance in BATCHES:
        with torch.compiler.set_stance(stance):
            assert_trains_like_eager(compiled, cases, make_all(cases, device, batch=batch))


@pytest.mark.compiles
def test_inductor_between_its_own_kernels_and_other_layouts(device):
    """Inductor must hand each op the strides for which its result's were predicted."""

    def run(inputs):
        results = []
        for case, given in zip(ONE_PER_OP, inputs, strict=True):
            given = on_tensors(lambda x: (x * 2).transpose(0, 1) if x.ndim == 3 else x, given)
            results += as_tuple(case.fused(*given))
        return results

    inputs = [case.make(device, torch.bfloat16, (5, 5, 24)) for case in ONE_PER_OP]
    actual, expected = torch.compile(run, fullgraph=True)(inputs), run(inputs)
    assert_same(actual, expected)
    assert [x.stride() for x in actual] == [x.stride() for x in expected]


@each_family(CASES)
def test_ops_stay_fused_in_both_graphs(cases, device):
    backend = AotEagerAndRecordGraphs()
    inputs = make_all(cases, device, torch.bfloat16)
    compiled = torch.compile(together(cases), backend=backend, fullgraph=True)

    def train(function):
        results = flat(function(inputs))
        return (*results, *gradients(results, flat(inputs)))

    assert_same(train(compiled), train(together(cases)))
    assert sorted(fused_ops(*backend.fw_graphs)) == sorted(case.name for case in cases)
    backward = flat(map(fused_ops, backend.bw_graphs))
    # The gradients of cos and sin need the rows as they were before the rotation.
    recomputed = ["rms_norm" for case in cases if case.name == "rms_norm_rope"]
    assert [name for name in backward if not name.endswith("_backward")] == recomputed
    sums = ("add", "sub", "multi_add")  # Their gradient may be the incoming one.
    assert len(backward) >= sum(c.differentiable and c.name not in sums for c in cases)


def one_of_each(cases):
    return [case for case in cases if case in ONE_PER_OP or case.variant.startswith("number")]


@pytest.mark.compiles
@each_family(one_of_each(WITH_OUT))
def test_inductor_writes_to_out(cases, device):
    def write(inputs, outs):
        return [case.fused(*x, **out) for case, x, out in zip(cases, inputs, outs, strict=True)]

    compiled = torch.compile(write, fullgraph=True, dynamic=True)
    for batch, stance in BATCHES:
        inputs = make_all(cases, device, batch=batch, grad=False)
        outs = [outs_for(results) for results in together(cases)(inputs)]
        with torch.compiler.set_stance(stance):
            returned = compiled(inputs, outs)
        for case, given, out, results in zip(cases, inputs, outs, returned, strict=True):
            with naming(case.id):
                assert all(r is o for r, o in zip(as_tuple(results), out.values(), strict=True))
                assert_close(results, case.eager(*given))


@pytest.mark.compiles
def test_inductor_writes_in_place_and_to_views(device):
    def write(x, packed, wide):
        fusewise.silu(x, out=x)
        fusewise.swiglu(packed[:, :8], packed[:, 8:], out=packed[:, :8])
        fusewise.mul(x, 2.0, out=wide[:, 1::2])

    def run(function):
        tensors = like([torch.empty(4, width, device=device) for width in (8, 16, 16)])
        function(*tensors)
        return tensors

    assert_same(run(torch.compile(write, fullgraph=True)), run(write))


def test_compiled_out_refuses_an_input_that_needs_a_gradient():
    compiled = torch.compile(fusewise.silu, backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="needs a gradient"):
        compiled(torch.ones(2, requires_grad=True), out=torch.ones(2))


def test_every_function_compiles_on_its_own():
    """They come from one piece of code, of which Dynamo would compile only the first eight uses."""
    for case in ONE_PER_OP:
        inputs = case.make(dtype=F64)
        compiled = torch.compile(getattr(fusewise, case.name), backend="eager", fullgraph=True)
        assert_close(compiled(*inputs, **case.options), case.eager(*inputs))


def test_numbers_and_options_may_change_between_calls(device):
    def run(x, number):
        return fusewise.swish(fusewise.mul(fusewise.div(x, x.shape[0]), number), number)

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    for rows, number in [(2, 0.5), (3, 1.5), (4, 2.5)]:
        x = torch.ones(rows, 4, device=device, requires_grad=True)
        assert_same(outcome(compiled, (x, number)), outcome(run, (x, number)))


@each_family(ONE_PER_OP)
def test_a_row_count_that_depends_on_data(cases, device):
    def run(inputs, keep):
        rows = keep.nonzero()[:, 0]
        chosen = [on_tensors(lambda x: x[rows] if has_rows(x) else x, given) for given in inputs]
        return flat(together(cases)(chosen))

    inputs = make_all(cases, device, batch=4)
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    for keep in ([1, 0, 1, 1], [0, 0, 0, 0]):
        keep = torch.tensor(keep, device=device)
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            actual = compiled(inputs, keep)
        expected = run(inputs, keep)
        assert_same(actual, expected)
        assert_same(gradients(actual, flat(inputs)), gradients(expected, flat(inputs)))


def test_unfused_around_and_inside_a_compiled_function():
    backend = AotEagerAndRecordGraphs()
    x = torch.linspace(-3, 3, 8)

    def inside(x):
        with fusewise.unfused():
            x = fusewise.silu(x)
        return fusewise.swiglu(x)

    compiled = torch.compile(inside, backend=backend, fullgraph=True)
    assert_close(compiled(x), inside(x))
    with fusewise.unfused():
        assert_close(compiled(x), inside(x))
    assert [fused_ops(graph) for graph in backend.fw_graphs] == [["swiglu"], []]


def test_a_graph_break_inside_unfused():
    def run(x):
        with fusewise.unfused():
            torch._dynamo.graph_break()
            inner = fusewise.silu(x)
        return inner, fusewise.silu(x)

    x = torch.ones(2, requires_grad=True)
    for function in (torch.compile(run, backend="eager"), run):
        assert ["fusewise" in y.grad_fn.name() for y in function(x)] == [False, True]


@each_family([case for case in ONE_PER_OP if case.differentiable])
def test_function_transforms_inside_a_compiled_function(cases, device):
    def loss(first, case, rest):
        return as_tuple(case.fused(first, *rest))[0].square().sum()

    def run(inputs):
        return [
            torch.vmap(torch.func.grad(loss), (0, None, None))(torch.stack([x, x + 1]), case, rest)
            for case, (x, *rest) in zip(cases, inputs, strict=True)
        ]

    cases = cases[-3:]
    inputs = make_all(cases, device, grad=False)
    assert_close(torch.compile(run, backend="aot_eager", fullgraph=True)(inputs), run(inputs))


def compiled_backward(backend):
    return torch._dynamo.compiled_autograd._enable(
        torch.compile(backend=backend, fullgraph=True, dynamic=True), dynamic=True
    )


@each_family(one_of_each(DIFFERENTIABLE))
def test_compiled_autograd(cases, device):
    counter = CompileCounterWithBackend("aot_eager")
    for batch, _ in BATCHES:
        inputs = make_all(cases, device, batch=batch)
        results = together(cases)(inputs)
        incoming = flat(like(float_tensors(group)) for group in results)
        with compiled_backward(counter):
            found = iter(gradients(flat(results), flat(inputs), incoming))
        for case, given in zip(cases, inputs, strict=True):
            with naming(case.id):
                own = [next(found) for _ in float_tensors(given)]
                assert_close(own, gradients(case.eager(*given), given))
    assert counter.frame_count == 1


def test_compiled_autograd_tells_calls_apart(device):
    """Each of these graphs has the same nodes and tensors as the one before it."""
    x, up = like([torch.empty(4, 8, device=device)] * 2)
    inputs = (x.requires_grad_(), up.requires_grad_())
    for function in (
        fusewise.swiglu,
        fusewise.reglu,
        lambda *x: fusewise.gated_act(*x, act="swish", beta=1.5),
        lambda *x: fusewise.gated_act(*x, act="swish", beta=1.5000001),
        lambda *x: fusewise.gated_act(*x, act="swish", beta=1.5000001, swap=True),
        lambda *x: fusewise.gated_act(*x, act="relu"),
        lambda *x: fusewise.gated_act(*x, act="gelu"),
    ):
        result = function(*inputs)
        with compiled_backward("eager"):
            found = gradients(result, inputs)
        assert_same(found, gradients(function(*inputs), inputs))


@each([case for case in INFERENCE_ONLY if "out_dtype" not in case.options])
def test_an_inference_op_compiles_beside_gradients_and_refuses_backward(case, device):
    inputs = case.make(device, grad=True)
    results = as_tuple(torch.compile(case.fused, backend="aot_eager", fullgraph=True)(*inputs))
    assert_same(results, case.fused(*inputs))
    with pytest.raises(RuntimeError, match=f"{case.name}.*inference"):
        sum(r.float().sum() for r in results).backward()


@pytest.mark.compiles
@pytest.mark.parametrize("module", [fusewise, torch.ops.fusewise], ids=["function", "op"])
def test_inductor_writes_to_a_view_at_an_offset(module, device):
    def write(x, buffer):
        module.exp(x, out=buffer[2])
        module.add_rms_norm(x, x, out=buffer[1], residual_out=buffer[3])

    compiled = torch.compile(write, fullgraph=True, dynamic=True)
    for width in (8, 24):
        x = torch.rand(width, device=device)
        found, expected = torch.zeros(2, 5, width, device=device).unbind()
        found = found.clone()
        compiled(x, found)
        write(x, expected)
        assert_same(found, expected)


def test_an_op_inside_the_backward_of_a_function(device):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return fusewise.mul(2 * grad, ctx.saved_tensors[0])

    x = torch.arange(4.0, device=device, requires_grad=True)
    y = torch.compile(lambda x: Square.apply(x), fullgraph=True, backend="aot_eager")(x)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [0, 2, 4, 6]
